"""Explains growth in the rows of the host's account that no object holds: free blocks, mappings and segments."""

from collections.abc import Sequence

from unleak.edits import Action, Edit
from unleak.findings import Advice
from unleak.host_memory import LEAST_MAPPED
from unleak.snapshot.spelling import Case, listed

_SETTING = (
    f"`MALLOC_MMAP_THRESHOLD_={LEAST_MAPPED}` in the environment needs no edit: it takes large blocks out of the heap, "
    "at the cost of some speed."
)
_MALLOPT = Edit(Action.BEFORE, f"ctypes.CDLL(None).mallopt(-3, {LEAST_MAPPED})  # M_MMAP_THRESHOLD")
_HOLES = "malloc can neither reuse the free pieces between them nor give those back, so resident memory keeps rising."

UNPINNED = Advice(
    f"Free memory piles up in malloc's heap, between long-lived blocks whose holder was not found. {_HOLES}",
    "If the shapes of your inputs keep changing, pad them to a few fixed shapes, since libraries keep a small record "
    f"for each. {_SETTING}",
)


def fragmentation(case: Case, others: Sequence[str]) -> Advice:
    """`case` is about the holder whose items pin the most, and `others` names those that do so too."""
    also = f", as do those of {listed([f'`{name}`' for name in others])}" if others else ""
    number = f"{case.verb.capitalize()} {case.spelled(case.wording.number, 'a plain number')}, or fill"
    return Advice(
        f"{case.keeps} small, long-lived blocks among large, short-lived ones. The items of `{case.holder}` fragment "
        f"the heap{also}: {_HOLES}",
        f"{number if case.as_number else 'Fill'} one array that is made before the loop. {_SETTING}",
        (*case.as_number, _MALLOPT),
    )


def outside(has_line: bool) -> Advice:
    what = "maps memory and never unmaps it" if has_line else "The program's private mappings keep growing"
    return Advice(
        f"{what}. It does not come from malloc, so it belongs to native code with an allocator of its own, to code "
        "that a compiler has generated, or to the stacks of threads.",
        f"Release what {'this call' if has_line else 'that code'} allocates, or allocate it once, before the loop.",
    )


def segments(has_line: bool) -> Advice:
    return Advice(
        f"{'leaves' if has_line else 'Each step leaves'} shared memory behind. The system charges it to the job until "
        "it is removed, although `top` does not show it for any process.",
        "Remove each segment once it has been read: `unlink()` a `SharedMemory` after `close()`, delete a file in "
        "/dev/shm, or close a memfd. Or reuse one segment.",
    )
