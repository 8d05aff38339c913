"""How long the memory lasts at the rate of the findings."""

import math
from collections import Counter

from unleak.findings import Finding
from unleak.heap.shape import HOST


def steps_left(findings: list[Finding], free_memory: dict[str, int]) -> tuple[float, str]:
    """The steps until the first device is full, and that device."""
    rates = sum((Counter(finding.devices) for finding in findings), Counter[str]())
    left = [(free / rates[device], device) for device, free in free_memory.items() if rates[device]]
    return min(left, default=(math.inf, HOST))
