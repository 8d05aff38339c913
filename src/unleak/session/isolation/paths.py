"""Follows a path as the kernel would if the overlay's files were the real ones."""

import errno
import os
import re
import stat

from unleak.session.isolation.overlay import FilePlace, Overlay
from unleak.session.isolation.syscalls import AT_FDCWD
from unleak.session.isolation.threads import JobThread, failure, int32

_ROOT = FilePlace(b"", b"")
_MOST_LINKS = 40  # as in the kernel
_MOST_REMEMBERED = 100_000
_OF_A_PROCESS = re.compile(rb"/proc/\d+/")


class Resolver:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._folders: dict[bytes, FilePlace] = {}  # by absolute path
        self._version = overlay.version
        self._links = 0  # that the current path has led through
        self._is_personal = False  # it has led through /proc, and so means something else for each thread

    def find(self, thread: JobThread, path: bytes, follows: bool, folder: int = AT_FDCWD) -> FilePlace:
        """The last name need not exist. `folder` is the descriptor at which a relative path starts."""
        if not path:
            raise failure(errno.ENOENT)
        self._links, is_diverted = 0, False
        if not path.startswith(b"/"):
            start = self.open_folder(thread, folder)
            path, is_diverted = start.seen + b"/" + path, start.is_diverted
        parent, _, name = path.rstrip(b"/").rpartition(b"/")
        place = self._step(thread, self._folder(thread, parent), name, follows)
        return place._replace(is_diverted=True) if is_diverted else place

    def open_folder(self, thread: JobThread, descriptor: int) -> FilePlace:
        """It `is_diverted` if the kernel's folder is not the one that the job now sees there."""
        is_working = int32(descriptor) == AT_FDCWD
        try:
            real = os.readlink(b"/proc/%d/cwd" % thread.id if is_working else thread.descriptor(descriptor))
        except FileNotFoundError:
            raise failure(errno.EBADF) from None
        if not real.startswith(b"/"):
            raise failure(errno.ENOTDIR)
        seen = self._overlay.seen_of(real)
        now = self._overlay.real_of(seen)
        return FilePlace(seen, now, not seen == now == real.rstrip(b"/"))

    def link_target(self, link: FilePlace) -> bytes:
        """The target of a link. Links in /proc hold real paths, which are translated to the job's names."""
        target = os.readlink(link.real)
        is_open_file = _OF_A_PROCESS.match(link.seen) and target.startswith(b"/")
        return (self._overlay.seen_of(target) or b"/") if is_open_file else target

    def _folder(self, thread: JobThread, path: bytes) -> FilePlace:
        if self._version != self._overlay.version or len(self._folders) > _MOST_REMEMBERED:
            self._folders, self._version = {}, self._overlay.version
        if (place := self._folders.get(path)) is None:
            self._is_personal = False
            place = self._walk(thread, _ROOT, path + b"/.")
            if not self._is_personal:
                self._folders[path] = place
        return place

    def _walk(self, thread: JobThread, place: FilePlace, path: bytes) -> FilePlace:
        *folders, last = path.split(b"/")
        for name in folders:
            place = self._step(thread, place, name, follows=True)
            if not stat.S_ISDIR(os.stat(place.real or b"/").st_mode):
                raise failure(errno.ENOTDIR)
        return self._step(thread, place, last, follows=True)

    def _step(self, thread: JobThread, folder: FilePlace, name: bytes, follows: bool) -> FilePlace:
        overlay = self._overlay
        if name in (b"", b"."):
            return folder
        if name == b"..":
            seen = folder.seen.rpartition(b"/")[0]
            real = overlay.real_of(seen)
        else:
            seen, real = folder.seen + b"/" + name, overlay.real_in(folder.seen, folder.real, name)
        is_in_process = seen.startswith(b"/proc/") and _OF_A_PROCESS.match(seen) is not None
        is_passed = is_in_process or overlay.scratch.holds(seen)
        place = FilePlace(seen, real, folder.is_diverted or real != seen, is_passed)
        if not follows or (target := self._followed(thread, place, is_in_process)) is None:
            return place
        self._links += 1
        if self._links > _MOST_LINKS:
            raise failure(errno.ELOOP)
        start = _ROOT if target.startswith(b"/") else folder
        return self._walk(thread, start._replace(is_diverted=place.is_diverted), target)

    def _followed(self, thread: JobThread, place: FilePlace, is_in_process: bool) -> bytes | None:
        """Where it leads, if it is a link to a path."""
        if place.seen in (b"/proc/self", b"/proc/thread-self"):
            self._is_personal = True
            return b"%d" % thread.process + (b"" if place.seen == b"/proc/self" else b"/task/%d" % thread.id)
        try:
            target = self.link_target(place)
        except OSError:
            return None
        if is_in_process:
            self._is_personal = True
            # A pipe or a deleted file has no path. One that is open for writing is the job's own, or its stdout.
            is_writable = b"/fd/" in place.seen and os.lstat(place.real).st_mode & stat.S_IWUSR
            if is_writable or not (target.startswith(b"/") and os.stat(place.real).st_nlink):
                return None
        return target
