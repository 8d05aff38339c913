"""The system calls that reach files or the network, and the seccomp filters that stop a thread at them."""

import errno
import os
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # among the flags of `open`

# Each is the name, the number on x86-64, and the number on 64-bit Arm if it has the call.
_CHANGES = """
    creat:85 truncate:76:45 mkdir:83 mkdirat:258:34 mknod:133 mknodat:259:33 symlink:88 symlinkat:266:36 link:86
    linkat:265:37 unlink:87 unlinkat:263:35 rmdir:84 rename:82 renameat:264:38 renameat2:316:276 chmod:90 fchmod:91:52
    fchmodat:268:53 fchmodat2:452:452 chown:92 fchown:93:55 lchown:94 fchownat:260:54 utime:132 utimes:235
    futimesat:261 utimensat:280:88 setxattr:188:5 lsetxattr:189:6 fsetxattr:190:7 removexattr:197:14
    lremovexattr:198:15 fremovexattr:199:16 socket:41:198 bind:49:200 connect:42:203 sendmsg:46:211
"""
_LOOKUPS = """
    open:2 openat:257:56 stat:4 lstat:6 newfstatat:262:79 statx:332:291 statfs:137:43 access:21 faccessat:269:48
    faccessat2:439:439 readlink:89 readlinkat:267:78 getxattr:191:8 lgetxattr:192:9 listxattr:194:11 llistxattr:195:12
    inotify_add_watch:254:27 chdir:80:49 getcwd:79:17 getdents:78 getdents64:217:61 execve:59:221 execveat:322:281
"""
# They would get past the tracer. Programs have a fallback for kernels that lack them, and are told that this one does.
_MISSING = "io_uring_setup:425:425 openat2:437:437 sendmmsg:307:269"
_FORBIDDEN = """
    mount:165:40 umount2:166:39 pivot_root:155:41 chroot:161:51 setns:308:268 open_tree:428:428 move_mount:429:429
    fsopen:430:430 fspick:433:433 mount_setattr:442:442 open_by_handle_at:304:265 swapon:167:224 acct:163:89
"""
_OTHERS = """
    sendto:44:206 setsockopt:54:208 ioctl:16:29 prctl:157:167 seccomp:317:277 mmap:9:222 lseek:8:62 getpid:39:172
"""
_NEWEST = 462  # `mseal`. Later calls are unknown here, and some of them take paths

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column of numbers, and AUDIT_ARCH_*
IS_SUPPORTED = os.uname().machine in _MACHINES
_COLUMN, _ARCHITECTURE = _MACHINES.get(os.uname().machine, (0, 0))

_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06  # classic BPF
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000  # SECCOMP_RET_*
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16  # in `struct seccomp_data`
_INSTRUCTION = struct.Struct("HBBI")
_SET_ATTRIBUTES = 0x40086602, 0x401C5820  # FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which work on a file that is read
_SET_DUMPABLE = 4
# For `seccomp`. `prctl` would do the same, but on Arm a filter sees the first argument of the call that it replaces.
ADD_FILTER = 1


def numbers(table: str, column: int = _COLUMN) -> dict[str, int]:
    rows = (row.split(":") for row in table.split())
    return {name: int(found[column]) for name, *found in rows if column < len(found)}


TABLE = " ".join((_CHANGES, _LOOKUPS, _MISSING, _FORBIDDEN, _OTHERS))
NUMBERS = numbers(TABLE)
NAMES = {number: name for name, number in NUMBERS.items()}
LOOKUPS = frozenset(numbers(_LOOKUPS))


class _Rule(NamedTuple):
    """What to do at a system call. The first rule that matches decides."""

    name: str
    action: int
    test: tuple[int, int, int] | None = None  # the argument's offset, the comparison and the value


def change_filter() -> bytes:
    """The filter that stops at calls that change something. Every thread of the job has it from the start."""
    everything = 0xFFFFFFFF
    return _compile(
        [
            _Rule("open", _TRACE, (8, _IF_ANY_BIT, WRITING)),
            _Rule("openat", _TRACE, (16, _IF_ANY_BIT, WRITING)),
            *(_Rule("sendto", _TRACE, (half, _IF_ANY_BIT, everything)) for half in (32, 36)),  # with an address
            _Rule("setsockopt", _TRACE, (8, _IF_EQUAL, socket.IPPROTO_IPV6)),
            *(_Rule("ioctl", _FAIL | errno.ENOTTY, (8, _IF_EQUAL, request)) for request in _SET_ATTRIBUTES),
            _Rule("prctl", _FAIL | 0, (0, _IF_EQUAL, _SET_DUMPABLE)),  # or the tracer could no longer read its paths
            *(_Rule(name, _TRACE) for name in numbers(_CHANGES)),
            *(_Rule(name, _FAIL | errno.ENOSYS) for name in numbers(_MISSING)),
            *(_Rule(name, _FAIL | errno.EPERM) for name in numbers(_FORBIDDEN)),
        ]
    )


def lookup_filter() -> bytes:
    """The filter that also stops at lookups, added once the job has changed a file. The first rules let `fstat` by."""
    return _compile(
        [
            _Rule("newfstatat", _ALLOW, (24, _IF_ANY_BIT, AT_EMPTY_PATH)),
            _Rule("statx", _ALLOW, (16, _IF_ANY_BIT, AT_EMPTY_PATH)),
            *(_Rule(name, _TRACE) for name in numbers(_LOOKUPS)),
        ]
    )


def filter_header(program: bytes, address: int) -> bytes:
    """`struct sock_fprog`, for a program that lies at `address`."""
    return struct.pack("HP", len(program) // _INSTRUCTION.size, address)


def _compile(rules: Iterable[_Rule]) -> bytes:
    unknown = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    load_number = (_LOAD, 0, 0, _NUMBER_OFFSET)
    code = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_IF_EQUAL, 1, 0, _ARCHITECTURE), unknown]
    code += [load_number, (_IF_ABOVE, 0, 1, _NEWEST), unknown]
    for name, action, test in (rule for rule in rules if rule.name in NUMBERS):
        body = [(_RETURN, 0, 0, action)]
        if test:
            offset, comparison, value = test
            body = [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + offset), (comparison, 0, 1, value), *body, load_number]
        code += [(_IF_EQUAL, 0, len(body), NUMBERS[name]), *body]
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in (*code, (_RETURN, 0, 0, _ALLOW)))
