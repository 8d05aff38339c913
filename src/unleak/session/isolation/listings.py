"""Answers `getdents` for a folder in which the job has created or removed something."""

import errno
import os
import stat
import struct
from collections import deque
from collections.abc import Iterator

from unleak.session.isolation.overlay import FilePlace, Overlay
from unleak.session.isolation.paths import Resolver
from unleak.session.isolation.threads import ChangedCall, SystemCall, answer, failure, int32
from unleak.session.tracing import WORD

# A listing's progress is kept as the position of the open folder, which so follows `dup`, `fork` and `rewinddir`.
_FINISHED = 0x7E57_0000  # higher ones stand for listings that are under way
_TYPE_SHIFT = 12  # from `st_mode` to `d_type`


class Listings:
    def __init__(self, overlay: Overlay, resolver: Resolver) -> None:
        self.has_listed = False
        self._overlay, self._resolver = overlay, resolver
        self._unread: dict[int, deque[bytes]] = {}  # by position
        self._latest = _FINISHED

    def read(self, call: SystemCall) -> ChangedCall | None:
        descriptor, address, room = int32(call.arguments[0]), call.arguments[1], call.arguments[2] & 0xFFFFFFFF
        folder = self._resolver.open_folder(call.thread, descriptor)
        with open(f"/proc/{call.thread.id}/fdinfo/{descriptor}", "rb") as details:
            position = int(details.readline().split()[1])
        if position == _FINISHED:
            return answer(0)
        if position == 0 and (folder.is_diverted or folder.seen in self._overlay.bound):
            if not os.path.isdir(folder.real or b"/"):
                return None
            self.has_listed, self._latest = True, self._latest + 1
            position = self._latest
            self._unread[position] = deque(_record(call.name, *entry) for entry in self._entries(folder))
        if (unread := self._unread.get(position)) is None:
            return None
        data = bytearray()
        while unread and len(data) + len(unread[0]) <= room:
            data += unread.popleft()
        if not data:
            raise failure(errno.EINVAL)
        call.thread.write(address, bytes(data))
        if not unread:
            del self._unread[position]
        position = position if unread else _FINISHED
        return ChangedCall("lseek", (descriptor, position, os.SEEK_SET), lambda done: min(done, len(data)))

    def _entries(self, folder: FilePlace) -> Iterator[tuple[bytes, int, int]]:
        """The name, inode and type of each."""
        yield from ((name, os.stat(folder.real + b"/" + name).st_ino, stat.S_IFDIR) for name in (b".", b".."))
        for entry in self._overlay.entries(folder):
            if isinstance(entry, tuple):
                yield entry[0], entry[1].st_ino, stat.S_IFMT(entry[1].st_mode)
            elif entry.is_symlink():
                yield entry.name, entry.inode(), stat.S_IFLNK
            else:  # a reader asks `stat` for a type that is not given
                yield entry.name, entry.inode(), stat.S_IFREG if entry.is_file() else stat.S_IFDIR * entry.is_dir()


def _record(call: str, name: bytes, inode: int, kind: int) -> bytes:
    """The older call has the type as the record's last byte."""
    head, kind_byte = struct.Struct("=QqH"), bytes([kind >> _TYPE_SHIFT])
    padding = bytes(WORD - (head.size + len(name) + 1) % WORD)
    body = kind_byte + name + padding if call == "getdents64" else name + padding + kind_byte
    return head.pack(inode, _FINISHED, head.size + len(body)) + body
