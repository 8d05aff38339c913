"""Whether a process is in the middle of writing files. What it prints does not count, even into a log."""

import contextlib
import os
import stat
from collections.abc import Iterator

from unleak.process.copies import stat_fields


def has_unfinished_file(pid: int) -> bool:
    """Whether the process has a file open for writing. A file opened for appending is taken for a log."""
    return any(not flags & os.O_APPEND for _, flags in _open_files(pid))


def awaits_disk(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return any(stat_fields(int(thread))[0] == b"D" for thread in os.listdir(f"/proc/{pid}/task"))
    return False


def progress(pid: int) -> tuple[object, ...]:
    """A value that changes whenever the process writes to a file. It is empty for a process that has not."""
    found: list[object] = [(file.st_ino, file.st_size, file.st_mtime_ns) for file, _ in _open_files(pid)]
    # Files that were opened and closed between two looks show only in this count, but so does a log of its output.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/io", "rb") as counts:
        if not any(stat.S_ISREG(stream.st_mode) for stream in _streams(pid)):
            found += [line for line in counts if line.startswith(b"write_bytes") and int(line.split()[1])]
    return tuple(found)


def _streams(pid: int) -> Iterator[os.stat_result]:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            yield os.stat(f"/proc/{pid}/fd/{descriptor}")


def _open_files(pid: int) -> Iterator[tuple[os.stat_result, int]]:
    """With the flags that each was opened by. Shared memory, and files without a name, are left out."""
    streams = {(stream.st_dev, stream.st_ino) for stream in _streams(pid)}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                file = os.stat(link := f"/proc/{pid}/fd/{descriptor}")
                if not (stat.S_ISREG(file.st_mode) and file.st_nlink) or (file.st_dev, file.st_ino) in streams:
                    continue
                with open(f"/proc/{pid}/fdinfo/{descriptor}", "rb") as details:
                    flags = int(details.read().partition(b"flags:")[2].split()[0], 8)
                if flags & os.O_ACCMODE != os.O_RDONLY and not os.readlink(link).startswith(("/dev/", "/proc/")):
                    yield file, flags
