"""A second copy of the process, made before the walk and so free of its references, in which cuts are tried.

Each trial is a throw-away copy of that one.
"""

import functools
import gc
import os
import sys
from types import FrameType
from typing import NoReturn

from unleak.diagnosis.proof import Trial
from unleak.watcher import copies, fork
from unleak.watcher.channel import Stream, stream_pair
from unleak.watcher.copies import FailedCopy, LostCopy
from unleak.watcher.laboratory import sandbox
from unleak.watcher.laboratory.cutting import Cutter
from unleak.watcher.laboratory.scales import Scales

NO_PROOF = "the copy of the process hung or died"
_TRIAL_SECONDS = 30.0


class Laboratory:
    """Make it in a copy. `threads` has the innermost frame of each of the program's threads."""

    def __init__(self, threads: dict[int, FrameType]) -> None:
        ours, theirs = stream_pair()
        self._stream = Stream(ours)
        with theirs:
            copy = fork.fork(sibling=False)
            if copy and copy.pid == 0:
                _serve(Stream(theirs), threads)
        self._pid = copy and copy.pid

    def run(self, trial: Trial) -> list[int]:
        if self._pid is None:
            raise FailedCopy("the process could not be forked")
        self._stream.send(trial)
        try:
            freed: list[int] = copies.receive(self._stream, self._pid, 2 * _TRIAL_SECONDS, may_sleep=True)
        except LostCopy:
            raise FailedCopy(NO_PROOF) from None
        return freed

    def close(self) -> None:
        if self._pid:
            copies.end(self._pid)


def _serve(stream: Stream, threads: dict[int, FrameType]) -> NoReturn:
    try:
        fork.isolate(keep=stream.connection.fileno())
        while True:
            trial = stream.receive()
            try:
                stream.send(copies.compute(functools.partial(_with_tracing, trial, threads), _TRIAL_SECONDS))
            except (LostCopy, FailedCopy) as error:
                stream.send(FailedCopy(str(error) or NO_PROOF))
    finally:
        os._exit(0)


def _with_tracing(trial: Trial, threads: dict[int, FrameType], _: object) -> list[int]:
    """Snapshots are taken inside a trace function, where the sandbox's own would never be called."""
    return sys.call_tracing(_try, (trial, threads))


def _try(trial: Trial, threads: dict[int, FrameType]) -> list[int]:
    scales = Scales()
    cutters = [Cutter(cut, threads) for cut in trial.cuts]
    sandbox.enter()
    if trial.collects and not trial.counts_garbage:
        gc.collect()
    before, freed = scales.read(), []
    for cutter in cutters:
        cutter.cut()
        if trial.collects:
            gc.collect()
        freed.append(before - scales.read())
    return freed
