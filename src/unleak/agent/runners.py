"""The threads that run one nest of loops. Their steps add up, so these are counted only while all are followed."""

import _thread
import itertools
from typing import Protocol

stretches = itertools.count(1)  # a stretch is a run of steps of which none was missed


class Runner(Protocol):
    stretch: int

    @property
    def is_open(self) -> bool: ...

    @property
    def is_alive(self) -> bool: ...


class Runners:
    def __init__(self) -> None:
        self.lock = _thread.allocate_lock()  # for ending a step. A thread that does not get it only adds to the count
        self.stretch = next(stretches)
        self._stretches: dict[Runner, int] = {}  # each one's own, at its latest step
        self._returning: set[Runner] = set()  # those with several steps, unlike a thread that lives for one step
        self._unfollowed = 0

    @property
    def are_several(self) -> bool:
        return len(self._stretches) > 1

    def admit(self, runner: Runner, unfollowed: int) -> bool:
        """False if another thread's tracer is closed. `unfollowed` counts the threads that were never traced."""
        if runner in self._stretches:
            self._returning.add(runner)
        else:
            for ended in [other for other in list(self._stretches) if not other.is_alive]:
                self.leave(ended)
            if unfollowed != self._unfollowed:
                self.stretch, self._unfollowed = next(stretches), unfollowed
            self._stretches[runner] = runner.stretch
        others = [other for other in list(self._returning) if other.is_alive]
        if not all(other.is_open for other in others):
            return False
        if any(self._stretches.get(other) != other.stretch for other in others):
            self.stretch = next(stretches)
            self._stretches.update({other: other.stretch for other in others})
        return True

    def leave(self, runner: Runner) -> None:
        if self.are_several or not runner.is_alive:
            self._stretches.pop(runner, None)
            self._returning.discard(runner)
