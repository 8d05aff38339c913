"""The temporary folders that receive an isolated job's writes. If unleak is killed, the next run removes them."""

import contextlib
import fcntl
import glob
import os
import shutil
import stat
import tempfile
import zlib

SHARED_MEMORY = b"/dev/shm"
_LAYER = b"/files"
# With a dot, so that a job's `rm -r /tmp/*` spares it. With the host, since a lock on a folder is not seen over NFS.
_PREFIX = b".unleak-%04x-" % (zlib.crc32(os.fsencode(os.uname().nodename)) & 0xFFFF)


class Scratch:
    """One folder on disk, and one in /dev/shm so that the job's shared memory stays in memory."""

    def __init__(self) -> None:
        self.roots: list[bytes] = []
        self.locks: list[int] = []
        try:
            self._add(os.path.realpath(tempfile.gettempdirb()))
            if os.access(SHARED_MEMORY, os.W_OK):
                self._add(os.path.realpath(SHARED_MEMORY))
        except OSError:
            self.remove()
            raise
        self._layers = [root + _LAYER for root in self.roots]
        self._inside = tuple(root + b"/" for root in self.roots)

    def holds(self, path: bytes) -> bool:
        return path.startswith(self._inside)

    def layer_for(self, seen: bytes) -> bytes:
        return self._layers[-1 if seen.startswith(SHARED_MEMORY + b"/") else 0]

    def layer_of(self, real: bytes) -> bytes:
        """The layer that contains a real path, or b"" if none does."""
        if not real.startswith(self._inside):
            return b""
        return next((layer for layer in self._layers if (real + b"/").startswith(layer + b"/")), b"")

    def remove(self) -> None:
        while self.roots:
            remove_tree(self.roots.pop())
        while self.locks:
            os.close(self.locks.pop())

    def _add(self, parent: bytes) -> None:
        _remove_abandoned(parent)
        self.roots.append(root := tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self.locks.append(lock := os.open(root, os.O_RDONLY))
        with contextlib.suppress(OSError):  # where there are no locks, nothing is taken for abandoned either
            fcntl.flock(lock, fcntl.LOCK_EX)
        os.mkdir(root + _LAYER)  # only now, so that one with a layer and no lock is abandoned


def remove_tree(root: bytes) -> None:
    """Remove a tree, including folders that the job made read-only. No link is followed."""
    pending = [root]
    while pending:
        with contextlib.suppress(OSError):
            os.chmod(folder := pending.pop(), stat.S_IRWXU)
            with os.scandir(folder) as entries:
                pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    shutil.rmtree(root, ignore_errors=True)


def _remove_abandoned(parent: bytes) -> None:
    for layer in glob.glob(glob.escape(parent) + b"/" + _PREFIX + b"*" + _LAYER):
        with contextlib.suppress(OSError):
            lock = os.open(root := os.path.dirname(layer), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.geteuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(root)
            finally:
                os.close(lock)
