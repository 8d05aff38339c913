"""`refusing.py CALL,... COMMAND...` runs the command with those system calls refused, as a container's profile does."""

import ctypes
import errno
import os
import struct
import sys

NUMBERS = {  # on x86-64, and on 64-bit Arm
    "unshare": (272, 97),
    "mount": (165, 40),
    "setns": (308, 268),
    "clone": (56, 220),
    "clone3": (435, 435),
    "seccomp": (317, 277),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "landlock": (444, 444),
}
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x45, 0x06, 0x7FFF0000, 0x50000
NEW_NAMESPACES = 0x7E020000

code = []
for name in sys.argv[1].split(","):
    body = [(RETURN, 0, 0, FAIL | (errno.ENOSYS if name in ("clone3", "landlock") else errno.EPERM))]
    if name == "clone":
        body = [(LOAD, 0, 0, 16), (IF_ANY_BIT, 0, 1, NEW_NAMESPACES), *body]
    code += [(LOAD, 0, 0, 0), (IF_EQUAL, 0, len(body), NUMBERS[name][os.uname().machine == "aarch64"]), *body]
code.append((RETURN, 0, 0, ALLOW))
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in code))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0 and prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(program)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
