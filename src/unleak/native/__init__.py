"""Records a compiled program with heaptrack, and turns the recording into findings."""


class CannotRecord(Exception):
    """The message gives the cause, and what to do about it."""
