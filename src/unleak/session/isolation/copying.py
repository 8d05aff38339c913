"""Copies one of the user's files, so that the job can change the copy."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable

from unleak.session.isolation.threads import failure
from unleak.sizes import size

_CLONE = 0x40049409  # FICLONE
_BLOCK_BYTES = 512  # the unit of `st_blocks`


def copy_file(
    source: bytes, target: bytes, status: os.stat_result, with_content: bool, note: Callable[[str], None]
) -> None:
    """Copy `source` to `target`. For a folder, `target` must exist, and only the owner, mode and times are copied."""
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)
    elif stat.S_ISREG(status.st_mode):
        try:
            with open(target, "xb") as copy:
                if with_content:
                    _copy_content(source, copy.fileno(), status, note)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target)
            raise
    with contextlib.suppress(OSError):  # only root can change the owner
        os.lchown(target, status.st_uid, status.st_gid)
    shutil.copystat(source, target, follow_symlinks=False)


def _copy_content(source: bytes, copy: int, status: os.stat_result, note: Callable[[str], None]) -> None:
    """Share blocks where the file system can, and keep holes, since a database's file may be mostly empty."""
    with open(source, "rb", buffering=0) as original:
        with contextlib.suppress(OSError):
            fcntl.ioctl(copy, _CLONE, original.fileno())
            return
        disk, needed = os.fstatvfs(copy), status.st_blocks * _BLOCK_BYTES
        if 2 * needed > disk.f_bavail * disk.f_frsize:  # other jobs need that disk too
            note(
                f"The job opened {os.fsdecode(source)} ({size(needed)}) for writing. Isolation has to copy the file "
                "first, and the disk has no room for that. Open it read-only, or set TMPDIR to a larger disk."
            )
            raise failure(errno.ENOSPC)
        os.ftruncate(copy, status.st_size)
        position = 0
        while (start := _next_data(original.fileno(), position)) is not None:
            length = original.seek(start, os.SEEK_HOLE) - start
            os.lseek(copy, start, os.SEEK_SET)
            if not (sent := os.sendfile(copy, original.fileno(), start, length)):
                break
            position = start + sent


def _next_data(descriptor: int, position: int) -> int | None:
    try:
        return os.lseek(descriptor, position, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None
