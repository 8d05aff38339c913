"""Decides what becomes of each system call on a path. Most run in the job as they are, or with another path."""

import errno
import functools
import os
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from unleak.session.isolation.listings import Listings
from unleak.session.isolation.overlay import FilePlace, Overlay, check_access, status_of
from unleak.session.isolation.paths import Resolver
from unleak.session.isolation.syscalls import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    WRITING,
)
from unleak.session.isolation.threads import Argument, ChangedCall, SystemCall, answer, failure, int32
from unleak.session.tracing import WORD

Handler = Callable[[SystemCall], ChangedCall | None]  # None lets the call go on

_NO_REPLACE = 1  # of `renameat2`
# The offsets of the mode and of the time of the last change, in the results of `stat` and of `statx`.
_IN_STAT, _IN_STATX = (16 if os.uname().machine == "aarch64" else 24, 88), (28, 112)
_FIRST_LINE_BYTES = 256  # that the kernel reads of a script


class PathArgument(NamedTuple):
    """Where a call has a path, by the positions of its arguments."""

    at: int
    is_relative: bool = False  # to the descriptor before it
    follows: bool = True  # a link at its end
    flags: int = 0  # the AT_* flags, if it has any


class NamedPath(NamedTuple):
    place: FilePlace
    given: bytes

    @property
    def last_name(self) -> bytes:
        return self.given.rstrip(b"/").rpartition(b"/")[2]

    def at(self, real: bytes) -> bytes:
        """With a final slash, if it was given with one."""
        return real + b"/" if self.given.endswith((b"/", b"/.")) or not real else real


class FileCalls:
    def __init__(self, overlay: Overlay, resolver: Resolver, listings: Listings) -> None:
        self._overlay, self._resolver = overlay, resolver
        first, second = PathArgument(0), PathArgument(1)
        link, second_link = PathArgument(0, follows=False), PathArgument(1, follows=False)
        relative, relative_link = PathArgument(1, True), PathArgument(1, True, follows=False)
        relative_target = PathArgument(3, True, follows=False)

        def with_flags(position: int) -> PathArgument:
            return relative._replace(flags=position)

        rows: list[tuple[str, Callable[..., ChangedCall | None], *tuple[object, ...]]] = [
            ("open creat", self._open, first),
            ("openat", self._open, relative),
            ("access statfs getxattr listxattr chdir", self._look_up, first),
            ("lgetxattr llistxattr", self._look_up, link),
            ("inotify_add_watch", self._look_up, second),
            ("faccessat", self._look_up, relative),
            ("faccessat2", self._look_up, with_flags(3)),
            ("stat", self._stat, first, 1, _IN_STAT),
            ("lstat", self._stat, link, 1, _IN_STAT),
            ("newfstatat", self._stat, with_flags(3), 2, _IN_STAT),
            ("statx", self._stat, with_flags(2), 4, _IN_STATX),
            ("readlink", self._read_link, link),
            ("readlinkat", self._read_link, relative_link),
            ("getcwd", self._working_folder),
            ("getdents getdents64", listings.read),
            ("execve", self._execute, first),
            ("execveat", self._execute, with_flags(4)),
            ("mkdir mknod", self._create, link),
            ("mkdirat mknodat", self._create, relative_link),
            ("symlink", self._create, second_link),
            ("symlinkat", self._create, PathArgument(2, True, follows=False)),
            ("link", self._link, link, second_link),
            ("linkat", self._link, relative_link._replace(flags=4), relative_target),
            ("unlink rmdir", self._remove, link),
            ("unlinkat", self._remove, relative_link),
            ("rename", self._rename, link, second_link),
            ("renameat renameat2", self._rename, relative_link, relative_target),
            ("truncate chmod chown utime utimes setxattr removexattr", self._modify, first),
            ("lchown lsetxattr lremovexattr", self._modify, link),
            ("fchmodat futimesat", self._modify, relative),
            ("fchmodat2 utimensat", self._modify, with_flags(3)),
            ("fchownat", self._modify, with_flags(4)),
            ("fchmod fchown fsetxattr fremovexattr", self._modify_open_file),
        ]
        self.handlers: dict[str, Handler] = {
            name: functools.partial(handler, *details) for names, handler, *details in rows for name in names.split()
        }

    def _find(self, where: PathArgument, call: SystemCall, is_entry: bool = False) -> NamedPath:
        """With `is_entry` the call is about the name itself, so not even a final slash leads through a link."""
        arguments, thread, follows = call.arguments, call.thread, where.follows
        flags = arguments[where.flags] if where.flags else 0
        folder = arguments[where.at - 1] if where.is_relative else AT_FDCWD
        is_absent = not arguments[where.at] and int32(folder) != AT_FDCWD  # as in `futimens`
        given = b"" if is_absent else thread.read_text(arguments[where.at])
        if not given and (is_absent or flags & AT_EMPTY_PATH):
            path = b"." if int32(folder) == AT_FDCWD else thread.descriptor(folder)
            return NamedPath(self._resolver.find(thread, path, follows=True), b"")
        follows = not flags & AT_SYMLINK_NOFOLLOW if follows else bool(flags & AT_SYMLINK_FOLLOW)
        follows = not is_entry and (follows or given.endswith(b"/"))
        return NamedPath(self._resolver.find(thread, given, follows, folder), given)

    def _look_up(self, where: PathArgument, call: SystemCall) -> ChangedCall | None:
        return _diverted(where, call, self._find(where, call))

    def _stat(self, where: PathArgument, result: int, offsets: tuple[int, int], call: SystemCall) -> ChangedCall | None:
        """A folder's time must show the job's changes, since Python's importer lists it again only then."""
        path = self._find(where, call)
        if not (stand_in := self._overlay.stand_ins.get(path.place.real)):
            return _diverted(where, call, path)

        def finish(done: int) -> int:
            status = os.stat(stand_in)
            fields = struct.pack("H", status.st_mode), struct.pack("qq", *divmod(status.st_mtime_ns, 10**9))
            for offset, field in zip(offsets, fields, strict=True) if done == 0 else ():
                call.thread.write(call.arguments[result] + offset, field)
            return done

        return call.changed({where.at: path.at(path.place.real)}, finish)

    def _read_link(self, where: PathArgument, call: SystemCall) -> ChangedCall | None:
        path = self._find(where._replace(flags=0), call)
        if not (path.place.is_passed and os.path.islink(path.place.real)):
            return _diverted(where, call, path)
        target = self._resolver.link_target(path.place)[: int32(call.arguments[where.at + 2])]
        call.thread.write(call.arguments[where.at + 1], target)
        return answer(len(target))

    def _working_folder(self, call: SystemCall) -> ChangedCall | None:
        folder = self._resolver.open_folder(call.thread, AT_FDCWD)
        if not folder.is_diverted:
            return None
        os.lstat(folder.real or b"/")  # it may have been removed
        if len(text := (folder.seen or b"/") + b"\0") > call.arguments[1]:
            raise failure(errno.ERANGE)
        call.thread.write(call.arguments[0], text)
        return answer(len(text))

    def _execute(self, where: PathArgument, call: SystemCall) -> ChangedCall | None:
        """The kernel would look for a script's interpreter among the real files, and give it the real path."""
        path = self._find(where, call)
        if not path.given or not (words := _interpreter(path.place.real)):
            return _diverted(where, call, path)
        interpreter = self._resolver.find(call.thread, words[0], follows=True)
        if not (path.place.is_diverted or interpreter.is_diverted):
            return None
        given: list[Argument] = []
        while not given or given[-1]:
            given.append(call.thread.read_word(call.arguments[where.at + 1] + WORD * len(given)))
        return call.changed({where.at: interpreter.real, where.at + 1: [*words, path.given, *(given[1:] or given)]})

    def _open(self, where: PathArgument, call: SystemCall) -> ChangedCall | None:
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC if call.name == "creat" else call.arguments[where.at + 1]
        is_new = flags & os.O_CREAT and flags & os.O_EXCL
        is_entry = is_new or (flags & os.O_CREAT and call.thread.read_text(call.arguments[where.at]).endswith(b"/"))
        path = self._find(where._replace(follows=not flags & os.O_NOFOLLOW), call, bool(is_entry))
        place, overlay = path.place, self._overlay
        if not flags & WRITING or flags & os.O_PATH:
            return _diverted(where, call, path)
        if flags & os.O_CREAT and path.given.endswith(b"/"):
            raise failure(errno.EISDIR)
        mode = status.st_mode if (status := status_of(place.real)) else 0
        if not mode:
            if not flags & os.O_CREAT:
                raise failure(errno.ENOENT)
            real = overlay.reserve(place)
        elif is_new:
            raise failure(errno.EEXIST)
        elif stat.S_ISDIR(mode) and flags & os.O_TMPFILE == os.O_TMPFILE:
            real = overlay.room_in(place)
        elif stat.S_ISBLK(mode) or (stat.S_ISFIFO(mode) and not overlay.is_own(place)):
            raise failure(errno.EACCES)  # what is written there could not be taken back
        elif stat.S_ISREG(mode) and not overlay.is_own(place) and flags & WRITING != os.O_CREAT:
            check_access(path.at(place.real), os.W_OK)
            real = overlay.claim(place, with_content=not flags & os.O_TRUNC)
        else:  # the job's own, a device such as a GPU, or something that the kernel will not open for writing
            real = place.real
        return call.changed({where.at: path.at(real)})

    def _create(self, where: PathArgument, call: SystemCall) -> ChangedCall:
        path = self._find(where, call, is_entry=True)
        return call.changed({where.at: path.at(self._overlay.reserve(path.place))})

    def _link(self, old: PathArgument, new: PathArgument, call: SystemCall) -> ChangedCall:
        source, target = self._find(old, call), self._find(new, call, is_entry=True)
        os.lstat(source.at(source.place.real))
        if self._overlay.is_own(source.place):
            slot = target.at(self._overlay.reserve(target.place))
            return call.changed({old.at: source.place.real, new.at: slot} if source.given else {new.at: slot})
        self._overlay.link(source.place, target.place)
        return answer(0)

    def _remove(self, where: PathArgument, call: SystemCall) -> ChangedCall:
        path = self._find(where, call, is_entry=True)
        is_folder = call.name == "rmdir" or (call.name == "unlinkat" and bool(call.arguments[2] & AT_REMOVEDIR))
        if path.last_name in (b".", b".."):
            raise failure(
                errno.EISDIR if not is_folder else errno.EINVAL if path.last_name == b"." else errno.ENOTEMPTY
            )
        if path.place.is_passed:
            return call.changed({where.at: path.at(path.place.real)})
        _check_slash(path, path)
        self._overlay.remove(path.place, is_folder)
        return answer(0)

    def _rename(self, old: PathArgument, new: PathArgument, call: SystemCall) -> ChangedCall:
        source, target = self._find(old, call, is_entry=True), self._find(new, call, is_entry=True)
        flags = int32(call.arguments[4]) if call.name == "renameat2" else 0
        if {source.last_name, target.last_name} & {b".", b".."}:
            raise failure(errno.EBUSY)
        if source.place.is_passed and target.place.is_passed:
            return call.changed({old.at: source.place.real, new.at: target.place.real})
        if source.place.is_passed or target.place.is_passed:
            raise failure(errno.EXDEV)
        if flags & ~_NO_REPLACE:
            raise failure(errno.EINVAL)  # as on NFS, which cannot exchange two names either
        os.lstat(source.place.real)
        if flags and status_of(target.place.real):
            raise failure(errno.EEXIST)
        _check_slash(source, source)
        _check_slash(target, source)
        self._overlay.rename(source.place, target.place)
        return answer(0)

    def _modify(self, where: PathArgument, call: SystemCall) -> ChangedCall | None:
        path = self._find(where, call)
        if not path.given and self._overlay.is_own(path.place):
            return None
        real = self._claimed(path, call.name)
        return call.changed({where.at: path.at(real)}) if real else answer(0)

    def _modify_open_file(self, call: SystemCall) -> ChangedCall | None:
        """The descriptor may be of the user's file, opened for reading. The call is then made on the copy's path."""
        descriptor, first, second, *rest = call.arguments
        place = self._resolver.find(call.thread, call.thread.descriptor(descriptor), follows=True)
        if place.is_passed:
            return None
        if not (real := self._claimed(NamedPath(place, b""), call.name)):
            return answer(0)
        if call.name.endswith("xattr"):
            return ChangedCall(call.name.removeprefix("f"), (real, first, second, *rest))
        return ChangedCall(f"{call.name}at", (AT_FDCWD, real, first, second, 0))

    def _claimed(self, path: NamedPath, name: str) -> bytes:
        """The job's own version, to be changed by that call. Empty for a device or a pipe, which stays as it is."""
        place = path.place
        if not self._overlay.is_own(place):
            status = os.lstat(path.at(place.real))
            is_owner = os.geteuid() in (0, status.st_uid)
            if not is_owner and ("chmod" in name or "chown" in name):
                raise failure(errno.EPERM)
            if not is_owner or name == "truncate":
                check_access(place.real, os.W_OK)
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                return b""
        return self._overlay.claim(place)


def _diverted(where: PathArgument, call: SystemCall, path: NamedPath) -> ChangedCall | None:
    return call.changed({where.at: path.at(path.place.real)}) if path.given and path.place.is_diverted else None


def _check_slash(path: NamedPath, subject: NamedPath) -> None:
    if path.given.endswith(b"/") and not stat.S_ISDIR(os.lstat(subject.place.real).st_mode):
        raise failure(errno.ENOTDIR)


def _interpreter(real: bytes) -> list[bytes]:
    """The words of a script's first line, split as the kernel splits them."""
    if not (os.path.isfile(real) and os.access(real, os.R_OK | os.X_OK)):
        return []
    with open(real, "rb") as file:
        line = file.readline(_FIRST_LINE_BYTES)
    return line[2:].strip().split(maxsplit=1) if line.startswith(b"#!") else []
