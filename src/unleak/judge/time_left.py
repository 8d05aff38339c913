"""How long the memory lasts at the rate of the findings."""

import math
from collections import Counter

from unleak.device_memory import Portion, row, split_row
from unleak.findings import Finding, Kind
from unleak.heap.shape import HOST


def steps_left(findings: list[Finding], free_memory: dict[str, int]) -> tuple[float, str]:
    """The steps until the first device is full, and that device."""
    rates = Counter[str]()
    for finding in findings:
        rates.update({row(device, Portion.OUTSIDE): rate for device, rate in finding.devices.items()})
        rates.update({} if finding.kind is Kind.DRIVER_GROWTH else finding.devices)  # no allocator's limit applies
    left = [(free / rates[name], split_row(name)[0]) for name, free in free_memory.items() if rates[name]]
    return min(left, default=(math.inf, HOST))
