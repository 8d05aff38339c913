"""The time as the agent's decisions read it: the module `time`, or a recording."""

from typing import Protocol


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def thread_time(self) -> float: ...
