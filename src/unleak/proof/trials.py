"""Runs the experiments of a proof.

The walk itself refers to every object, so nothing could be freed in the snapshot. A second copy of the process is
therefore forked before the walk. Each experiment, or trial, runs in a throw-away fork of that one.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NoReturn

from unleak.process import copies, fork
from unleak.process.channel import FailedCopy, Stream, stream_pair
from unleak.process.copies import LostCopy, describe_failure
from unleak.proof import sandbox
from unleak.proof.cutter import Cutter
from unleak.proof.meter import ExactMeter
from unleak.proof.spared import Spared, forbid_driver, has_driver
from unleak.protocol import Failure, Freed, Trial

NOT_FORKED = "the process could not be forked"
NEEDS_DRIVER = "freeing this memory may need the GPU's driver, which a forked copy of the process must not call"
_TRIAL_SECONDS = 30.0


class Trials:
    """Create it in a snapshot, before the walk. `threads` has the innermost frame of each of the program's threads."""

    def __init__(self, threads: dict[int, FrameType], collect: Callable[[], object]) -> None:
        ours, theirs = stream_pair()
        self._stream = Stream(ours)
        with theirs:
            copy = fork.fork(sibling=False)
            if copy and copy.pid == 0:
                _serve(Stream(theirs), threads, collect)
        self._pid = copy and copy.pid

    def run(self, trial: Trial) -> Sequence[int]:
        if self._pid is None:
            raise FailedCopy(NOT_FORKED)
        self._stream.send(trial)
        return copies.receive(self._stream, Freed, self._pid, 2 * _TRIAL_SECONDS, may_sleep=True).amounts

    def close(self) -> None:
        if self._pid:
            copies.end(self._pid)


def _serve(stream: Stream, threads: dict[int, FrameType], collect: Callable[[], object]) -> NoReturn:
    try:
        fork.isolate(keep=stream.connection.fileno())
        while True:
            trial = stream.receive(Trial)
            try:
                stream.send(copies.compute(functools.partial(_with_tracing, trial, threads, collect), _TRIAL_SECONDS))
            except (LostCopy, FailedCopy) as error:
                is_drivers = isinstance(error, LostCopy) and has_driver()
                stream.send(Failure(NEEDS_DRIVER if is_drivers else describe_failure(error)))
    finally:
        os._exit(0)


def _with_tracing(trial: Trial, threads: dict[int, FrameType], collect: Callable[[], object], _: object) -> Freed:
    """Snapshots are taken inside a trace function, where the sandbox's own would never be called."""
    sandbox.end_tracing()
    return sys.call_tracing(_try, (trial, threads, collect))


def _try(trial: Trial, threads: dict[int, FrameType], collect: Callable[[], object]) -> Freed:
    meter, spared = ExactMeter(), Spared(trial)
    cutters = [Cutter(cut, threads) for cut in trial.cuts]
    forbid_driver()
    sandbox.enter()
    if trial.collects and not trial.counts_garbage:
        collect()
    before, freed = meter.read() + spared.referenced_bytes(), []
    for cutter in cutters:
        cutter.cut()
        if trial.collects:
            collect()
        freed.append(before - meter.read() - spared.referenced_bytes())
    return Freed(freed)
