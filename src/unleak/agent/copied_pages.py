"""A forked worker that reads its parent's objects changes their reference counts, and so copies their pages."""

import itertools
import mmap
import os
import re
import resource
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from unleak.agent.snapshots import Snapshots
from unleak.frameworks import AUTHORS
from unleak.heap import frames, passive
from unleak.heap.authors import Author
from unleak.protocol import Copied
from unleak.thresholds import children as thresholds

_FIELDS = re.compile(rb"^(Anonymous|Private_Dirty): *(\d+) kB", re.MULTILINE)
_FAULTS_FACTOR = 1.25  # between two readings, each of which goes through all the page tables
_MOST_VISITED, _DEEPEST, _SHORT = 5_000, 5, 16
_PROBES = 64
_EXCLUSIVE_BIT = 56  # of an entry in /proc/self/pagemap: no other process maps the page


class CopiedPages:
    def __init__(self) -> None:
        self._thread = threading.main_thread().ident or 0
        self._shared_at_first = _shared()
        self._next_faults = thresholds.LEAST_COPIED // mmap.PAGESIZE

    def look(self, snapshots: Snapshots) -> Copied | None:
        """None unless there is news. A page that is shared with a snapshot looks like one that was never copied."""
        if snapshots.shares_pages or (faults := resource.getrusage(resource.RUSAGE_SELF).ru_minflt) < self._next_faults:
            return None
        copied = self._shared_at_first - _shared()
        containers = _large_containers(self._thread) if copied >= thresholds.LEAST_COPIED else ()
        found = [(len(items) * _copied_share(items), name, items) for name, items in containers]
        if not snapshots.shares_pages:  # or one was taken meanwhile
            self._next_faults = int(faults * _FAULTS_FACTOR)
        count, name, items = max(found, key=lambda entry: entry[0], default=(0, "", ()))
        return Copied(name, type(items).__name__, len(items), copied) if count >= thresholds.LARGE_ITEMS / 2 else None


def _shared() -> int:
    """Bytes of the pages that the process still shares, or 0 if the system does not say."""
    with AUTHORS.suppress(OSError, KeyError):
        found = dict(_FIELDS.findall(Path("/proc/self/smaps_rollup").read_bytes()))
        return 1024 * (int(found[b"Anonymous"]) - int(found[b"Private_Dirty"]))
    return 0


def _large_containers(thread: int) -> Iterator[tuple[str, list[object] | tuple[object, ...] | dict[object, object]]]:
    """Near the variables. A whole walk would itself copy the pages."""
    queue = deque((name, value, 0) for name, value in _variables(sys._current_frames().get(thread)))
    seen: set[int] = set()
    while queue and len(seen) < _MOST_VISITED:
        name, obj, depth = queue.popleft()
        if id(obj) in seen or depth > _DEEPEST:
            continue
        seen.add(id(obj))
        below: Iterable[tuple[str, object]] = ()
        if type(obj) is list or type(obj) is tuple or type(obj) is dict:
            if len(obj) >= thresholds.LARGE_ITEMS:
                yield name, obj
            elif len(obj) <= _SHORT:
                below = [("[*]", item) for item in list(obj.values() if type(obj) is dict else obj)]
        elif type(obj) is not type(sys):
            below = [(f".{key}", value) for key, value in passive.attributes(obj).copy().items() if type(key) is str]
        queue += ((name + label, value, depth + 1) for label, value in below)


def _variables(top: FrameType | None) -> Iterator[tuple[str, object]]:
    for frame in frames.stack(top):
        author = AUTHORS.of_frame(frame)
        if author is Author.UNLEAK:
            continue
        yield from frames.variables(frame)
        if author is Author.USER:
            yield from ((name, value) for name, value in frame.f_globals.copy().items() if name[:2] != "__")


def _copied_share(items: list[object] | tuple[object, ...] | dict[object, object]) -> float:
    """By the page next to each of some items, since to look at an item copies its own."""
    if isinstance(items, dict):  # to skip along it would touch every item
        probes = [*itertools.islice(items.values(), 1), *itertools.islice(reversed(items.values()), 1)]
    else:
        probes = list(items[:: len(items) // _PROBES + 1])
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        entries = [os.pread(pages.fileno(), 8, 8 * (id(item) // mmap.PAGESIZE + 1)) for item in probes]
    return sum(int.from_bytes(entry, sys.byteorder) >> _EXCLUSIVE_BIT & 1 for entry in entries) / max(len(entries), 1)
