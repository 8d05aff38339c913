"""The source of time for the agent's decisions: the module `time`, or a stand-in that a test replays."""

from typing import Protocol


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def thread_time(self) -> float: ...
