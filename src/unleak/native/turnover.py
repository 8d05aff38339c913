"""Tells a pool that is filling from a leak, where chance hides that its growth slows: a pool frees its old blocks."""

from collections.abc import Container, Iterable

from unleak.thresholds import native as thresholds

_ALLOCATE, _FREE, _CLOCK = b"+-c"


def replaces_old_blocks(lines: Iterable[bytes], stacks: Container[int], start: int, end: int) -> bool:
    """Of the blocks from the first third of those milliseconds that outlive the second, the last third frees many.

    So does a backlog that grows without end. That is served in order, though, and has none of its oldest blocks left.
    """
    births: dict[bytes, int] = {}
    now, third, aged = 0, (end - start) / 3, None
    for line in lines:
        if (letter := line[0]) == _FREE:
            births.pop(line[2:], None)
        elif letter == _ALLOCATE and start <= now < start + third:
            _, _, stack, address = line.split()
            if int(stack, 16) in stacks:
                births[address] = now
        elif letter == _CLOCK:
            now = int(line[2:], 16)
            if aged is None and now >= end - third:
                aged = len(births)
            if now >= end:
                break
    has_oldest = min(births.values(), default=end) < start + thresholds.OLDEST_SHARE * (end - start)
    freed = (aged or 0) - len(births)
    return has_oldest and freed >= max(thresholds.FEWEST_ITEMS, thresholds.REPLACED_SHARE * (aged or 0))
