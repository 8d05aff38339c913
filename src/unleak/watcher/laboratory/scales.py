"""Weighs all the memory that is in use: malloc's, that of Python's own allocator, and the frameworks' pools."""

import os
import re
import sys

from unleak import frameworks
from unleak.watcher import meters

_SMALL_OBJECTS = re.compile(rb"bytes in allocated blocks\s*=\s*([\d,]+)")
_STDERR = 2


class Scales:
    """For a copy only: it takes over stderr, where alone Python will say what its small objects weigh."""

    def __init__(self) -> None:
        self._statistics, sink = os.pipe()
        os.dup2(sink, _STDERR)

    def read(self) -> int:
        in_pools = frameworks.pooled_bytes() + sum(frameworks.device_bytes().values())
        sys._debugmallocstats()
        small = _SMALL_OBJECTS.search(os.read(self._statistics, 1 << 16))
        return meters.allocated() + (int(small[1].replace(b",", b"")) if small else 0) + in_pools
