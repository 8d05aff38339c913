"""The files as the job sees them: the user's files with the job's changes on top. Nothing here writes to the former.

Each name that the job has created, changed, moved or removed is "bound" to its real path. What the job writes is kept
in a "layer", a scratch folder that mirrors the paths that the job uses. A removed name is bound to its missing path in
the layer. A moved name is bound to the user's file, so moving copies nothing.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from unleak.findings import FileChange
from unleak.session.isolation.copying import copy_file
from unleak.session.isolation.scratch import SHARED_MEMORY, Scratch, remove_tree
from unleak.session.isolation.threads import failure


class FilePlace(NamedTuple):
    seen: bytes  # its absolute path for the job, without links. The root's is empty
    real: bytes
    is_diverted: bool = False  # the kernel would get elsewhere by the path that the job gave
    is_passed: bool = False  # calls on it need no redirecting: a pipe, /proc/PID, or the scratch folder


class Overlay:
    def __init__(self, scratch: Scratch, note: Callable[[str], None]) -> None:
        self.scratch = scratch
        self.bound: dict[bytes, dict[bytes, bytes]] = {}  # by the folder as seen, and then by name: the real path
        # A folder of the user's keeps its inode, by which programs check their way back up a tree. If the job changes
        # its mode or its time, an empty stand-in has those. These go by the folder's real path.
        self.stand_ins: dict[bytes, bytes] = {}
        self.version = 0  # it rises whenever a path to a folder may have come to mean another
        self._moved: dict[bytes, bytes] = {}  # the user's files and folders, by real path: where they are seen
        self._has_changed_folder = False
        self._note = note

    @property
    def has_changes(self) -> bool:
        """Whether the job has changed something that a lookup of the real path would miss."""
        return bool(self.bound) or self._has_changed_folder

    def real_of(self, seen: bytes) -> bytes:
        folder = real = b""
        for name in seen.split(b"/")[1:]:
            real = self.real_in(folder, real, name)
            folder += b"/" + name
        return real

    def real_in(self, folder: bytes, real_folder: bytes, name: bytes) -> bytes:
        names = self.bound.get(folder)
        return (names and names.get(name)) or real_folder + b"/" + name

    def seen_of(self, real: bytes) -> bytes:
        """The job's name for a real path that the kernel reports, such as its working folder or an open file."""
        if layer := self.scratch.layer_of(real):
            return real.removeprefix(layer)
        start = real if self._moved else b""
        while start and start not in self._moved:
            start = start.rpartition(b"/")[0]
        return self._moved[start] + real.removeprefix(start) if start else real.rstrip(b"/")

    def is_own(self, place: FilePlace) -> bool:
        return place.is_passed or bool(self.scratch.layer_of(place.real))

    def entries(self, folder: FilePlace) -> Iterator["os.DirEntry[bytes] | tuple[bytes, os.stat_result]"]:
        """The folder's real entries that the job has left alone, followed by the bound ones."""
        names = self.bound.get(folder.seen, {})
        with os.scandir(folder.real or b"/") as found:
            yield from (entry for entry in found if entry.name not in names)
        yield from ((name, status) for name, real in names.items() if (status := status_of(real)))

    def reserve(self, place: FilePlace) -> bytes:
        """Bind a new name, and return the real path at which the kernel should create it."""
        if place.is_passed:
            return place.real
        if status_of(place.real):
            raise failure(errno.EEXIST)
        self._check_folder(place)
        self._bind(place.seen, slot := self._slot_with_folder(place.seen))
        self._touch_folder(place)
        return slot

    def room_in(self, folder: FilePlace) -> bytes:
        """The real folder in which the kernel should create an unnamed file."""
        if self.is_own(folder):
            return folder.real
        self._check_writable(folder.real)
        return os.path.dirname(self._slot_with_folder(folder.seen + b"/"))

    def claim(self, place: FilePlace, with_content: bool = True) -> bytes:
        """The real path of the job's own copy of an existing file. The copy is made now if necessary."""
        if self.is_own(place):
            return place.real
        status = os.lstat(place.real or b"/")
        if stat.S_ISDIR(status.st_mode):
            self._has_changed_folder = True
            return self._stand_in(place.real)
        copy_file(place.real, slot := self._slot_with_folder(place.seen), status, with_content, self._note)
        self._bind(place.seen, slot)
        return slot

    def link(self, source: FilePlace, target: FilePlace) -> None:
        """Make `target` a hard link to one of the user's files."""
        if stat.S_ISDIR(os.lstat(source.real).st_mode):
            raise failure(errno.EPERM)
        if target.is_passed:
            raise failure(errno.EXDEV)
        self.reserve(target)
        self._bind(target.seen, source.real)

    def remove(self, place: FilePlace, is_folder: bool) -> None:
        self._check_replaceable(place, is_folder)
        self._empty_slot(place.seen)
        self._unbind(place)

    def rename(self, source: FilePlace, target: FilePlace) -> None:
        is_folder = stat.S_ISDIR(os.lstat(source.real).st_mode)
        if source.seen == target.seen:
            return
        if self.scratch.layer_for(source.seen) != self.scratch.layer_for(target.seen):
            raise failure(errno.EXDEV)
        if target.seen.startswith(source.seen + b"/"):
            raise failure(errno.EINVAL)
        if source.seen.startswith(target.seen + b"/"):
            raise failure(errno.ENOTEMPTY)
        self._check_folder(source)
        if status_of(target.real):
            self._check_replaceable(target, is_folder)
        self._check_folder(target)
        is_own, old, new = self.is_own(source), self._slot(source.seen), self._slot_with_folder(target.seen)
        if is_folder or not is_own:  # otherwise the job's other threads must never find the name missing
            self._empty_slot(target.seen)
        if os.path.lexists(old):
            os.rename(old, new)
        if is_folder:
            self._move_contents(source.seen, target.seen)
        if not is_own:
            self._moved[source.real] = target.seen
        self._bind(target.seen, new if is_own else source.real)
        self._touch_folder(target)
        self._unbind(source)

    def changes(self) -> Iterator[FileChange]:
        """How the files differ from the user's. A folder that is gone or moved counts once."""
        for folder, names in self.bound.items():
            for name, real in names.items():
                seen = folder + b"/" + name
                with contextlib.suppress(OSError):  # the job has made it unreadable
                    yield from self._changes_at(seen, real) if real != seen else ()

    def _changes_at(self, seen: bytes, real: bytes) -> Iterator[FileChange]:
        before, after = os.lstat(seen) if os.path.lexists(seen) else None, status_of(real)
        if after is None:
            yield from [FileChange(os.fsdecode(seen), "removed")] if before else []
        elif stat.S_ISDIR(after.st_mode) and self.scratch.layer_of(real):
            names, present = self.bound.get(seen, {}), set(os.listdir(real))
            was_folder = before and stat.S_ISDIR(before.st_mode)
            for name in (present | set(os.listdir(seen) if was_folder else ())) - names.keys():
                yield from self._changes_at(seen + b"/" + name, real + b"/" + name)
        elif not stat.S_ISSOCK(after.st_mode) and (before is None or _version(before) != _version(after)):
            size = after.st_size if stat.S_ISREG(after.st_mode) else 0
            yield FileChange(os.fsdecode(seen), "changed" if before else "created", size)

    def _slot(self, seen: bytes) -> bytes:
        return self.scratch.layer_for(seen) + seen

    def _slot_with_folder(self, seen: bytes) -> bytes:
        os.makedirs(os.path.dirname(slot := self._slot(seen)), exist_ok=True)
        return slot

    def _empty_slot(self, seen: bytes) -> None:
        if status := status_of(slot := self._slot(seen)):
            (remove_tree if stat.S_ISDIR(status.st_mode) else os.unlink)(slot)
        self.bound.pop(seen, None)

    def _bind(self, seen: bytes, real: bytes) -> None:
        folder, _, name = seen.rpartition(b"/")
        if real == self.real_of(folder) + b"/" + name:
            self._forget(folder, name)
        else:
            self.bound.setdefault(folder, {})[name] = real

    def _unbind(self, place: FilePlace) -> None:
        """Record that a name is gone. One that the user's files never had, such as a temporary, is forgotten."""
        folder, _, name = place.seen.rpartition(b"/")
        if os.path.lexists(self.real_of(folder) + b"/" + name):
            self._bind(place.seen, self._slot(place.seen))
        else:
            self._forget(folder, name)
        self._touch_folder(place)
        self.version += 1

    def _forget(self, folder: bytes, name: bytes) -> None:
        names = self.bound.get(folder, {})
        names.pop(name, None)
        if not names:
            self.bound.pop(folder, None)

    def _move_contents(self, source: bytes, target: bytes) -> None:
        def moved(path: bytes, old: bytes = source, new: bytes = target) -> bytes:
            return new + path.removeprefix(old) if (path + b"/").startswith(old + b"/") else path

        slots = self._slot(source), self._slot(target)
        for folder in [folder for folder in self.bound if moved(folder) != folder]:
            self.bound[moved(folder)] = {name: moved(real, *slots) for name, real in self.bound.pop(folder).items()}
        self._moved = {real: moved(seen) for real, seen in self._moved.items()}

    def _touch_folder(self, place: FilePlace) -> None:
        if not self.scratch.layer_of(folder := self.real_of(place.seen.rpartition(b"/")[0])):
            os.utime(self._stand_in(folder))

    def _stand_in(self, folder: bytes) -> bytes:
        if folder not in self.stand_ins:
            os.mkdir(stand_in := b"%s/folder-%d" % (self.scratch.roots[0], len(self.stand_ins)))
            self.stand_ins[folder] = stand_in
            copy_file(folder or b"/", stand_in, os.stat(folder or b"/"), False, self._note)
        return self.stand_ins[folder]

    def _check_writable(self, folder: bytes) -> os.stat_result:
        """Raise unless the user may write in the folder. The stand-in's mode counts only for the folder's owner."""
        status = os.stat(folder or b"/")
        check_access(self.stand_ins.get(folder, folder) if status.st_uid == os.geteuid() else folder, os.W_OK | os.X_OK)
        return status

    def _check_folder(self, place: FilePlace) -> None:
        """The job may do only what the user may."""
        around, present = self._check_writable(self.real_of(place.seen.rpartition(b"/")[0])), status_of(place.real)
        if around.st_mode & stat.S_ISVTX and present and os.geteuid() not in (0, around.st_uid, present.st_uid):
            raise failure(errno.EPERM)

    def _check_replaceable(self, place: FilePlace, by_folder: bool) -> None:
        is_folder = stat.S_ISDIR(os.lstat(place.real).st_mode)
        self._check_folder(place)
        if is_folder != by_folder:
            raise failure(errno.EISDIR if is_folder else errno.ENOTDIR)
        if place.seen in (b"", SHARED_MEMORY):
            raise failure(errno.EBUSY)
        if is_folder and next(self.entries(place), None):
            raise failure(errno.ENOTEMPTY)


def status_of(real: bytes) -> os.stat_result | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.lstat(real or b"/")
    return None


def check_access(real: bytes, mode: int) -> None:
    if not os.access(real or b"/", mode):
        raise failure(errno.EROFS if os.statvfs(real or b"/").f_flag & os.ST_RDONLY else errno.EACCES)


def _version(status: os.stat_result) -> tuple[int, ...]:
    """The fields of a file's status that a copy shares with the original until the copy is changed."""
    return status.st_mode, status.st_size, status.st_mtime_ns
