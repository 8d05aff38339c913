"""`unleak native`: finds leaks in a compiled program, by recording its allocations with heaptrack.

`supervisor.py` runs the command, and `recorded.py` turns what heaptrack wrote into the plain data of `events.py`.
`judge/` makes the report from that data alone.
"""


class CannotRecord(Exception):
    """The program cannot be recorded. The message gives the cause, and what to do about it."""
