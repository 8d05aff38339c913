"""`watch` and `check`, with which a program tells unleak what its steps are."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from types import FrameType, MethodType
from typing import Generic, TypeVar, cast

from unleak import accepted
from unleak.agent import questions
from unleak.agent.loop_agent import LoopAgent
from unleak.agent.step_agent import StepAgent
from unleak.api.results import ShownReport
from unleak.api.starting import start
from unleak.findings import Report
from unleak.frameworks import AUTHORS
from unleak.heap import frames, passive
from unleak.heap.authors import Author
from unleak.heap.roots import Anchor, Root
from unleak.journal.lines import Journal
from unleak.judge.exhaustion import with_cause
from unleak.report import terminal
from unleak.thresholds.pacing import FEWEST_STEPS

T = TypeVar("T")

STEPS = 50


class Watched(Generic[T]):
    """The iterable that `watch` returns. After a loop over it has ended, `report` holds that loop's report."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self.report: ShownReport | None = None
        self._iterable = iterable
        self._accepted = accepted.fingerprints(Path.cwd())

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))

    def __iter__(self) -> Iterator[T]:
        iterator = iter(self._iterable)
        return iterator if LoopAgent.at_work else self._steps(iterator)  # `unleak run` finds the loop itself

    def _steps(self, iterator: Iterator[T]) -> Iterator[T]:
        subjects = [
            Root(Anchor.LOCAL, "watch", [("iterable", self._iterable), ("iterator", iterator)], kept_by="the loop")
        ]
        place = callers_line()
        started = start(lambda descriptor: StepAgent(descriptor, *place, subjects), self._accepted, announces=True)
        if isinstance(started, ShownReport):
            self._deliver(started)
            yield from iterator
            return
        agent = started.agent
        _latest.journal, _latest.report = agent.journal, Report()
        atexit.unregister(_latest.explain_exhaustion)
        atexit.register(_latest.explain_exhaustion)
        try:
            while True:
                agent.begin_step(sys._getframe().f_back)
                try:
                    yield next(iterator)  # a local variable would keep the item alive
                except StopIteration:
                    return
                agent.end_step()
        finally:
            # At exit the supervisor reports by itself, and a forked child has nothing to report.
            if not sys.is_finalizing() and os.getpid() == agent.pid:
                self._deliver(started.finish(None))

    def _deliver(self, report: ShownReport) -> None:
        self.report = _latest.report = report
        show(report)


class _LatestLoop:
    def __init__(self) -> None:
        self.journal, self.report = Journal(), Report()

    def explain_exhaustion(self) -> None:
        """At exit, say why the program ran out of memory, if it did, and what filled it.

        An iterator is not told which exception ended its loop. At exit that is known, and its frames are alive.
        """
        with contextlib.suppress(Exception):  # an error here would bury the program's own traceback
            error = vars(sys).get("last_value")
            if error is not None and (figures := questions.out_of_memory(error)):
                holders, figures = questions.at_exhaustion(error, figures, self.journal)
                report = with_cause(replace(self.report, largest_holders=holders), figures)
                new = tuple(finding for finding in report.findings if finding not in self.report.findings)
                terminal.print_exhaustion(replace(report, findings=new), sys.stderr)


_latest = _LatestLoop()


def watch(iterable: Iterable[T]) -> Watched[T]:
    """Watch a loop for leaks by wrapping its iterable, as with tqdm. Each item is one step.

        for batch in unleak.watch(loader):
            ...

    The report goes to stderr when the loop ends, breaks or raises. A verdict needs at least 12 steps.
    """
    return Watched(iterable)


def check(step: Callable[[], object], *, steps: int = STEPS) -> ShownReport:
    """Call `step` repeatedly, and return a report of the memory that grows.

    `step` takes no arguments. It is called once as a warm-up, and then `steps` times, which must be 12 or more. Print
    the result, or read its `verdict` and `findings`. An exception from `step` is passed on, after anything found so far
    has been printed to stderr.
    """
    refuse_bad_arguments(step, steps)
    fingerprints = accepted.fingerprints(Path.cwd())
    step()
    return repeat(step, steps, callers_line(), [_subject(step)], fingerprints)


def _subject(step: object) -> Root:
    if type(step) is MethodType and (name := passive.function_name(step.__func__)):
        return Root(Anchor.LOCAL, name, [("self", step.__self__)])
    return Root(Anchor.LOCAL, "check", [("step", step)], kept_by="unleak.check")


def refuse_bad_arguments(step: object, steps: object) -> None:
    if not callable(step):
        raise TypeError("step must be a function of no arguments. Pass `step`, not `step()`")
    if type(steps) is not int or steps < FEWEST_STEPS:
        raise ValueError(f"steps must be a whole number, {FEWEST_STEPS} or more")


def repeat(
    step: Callable[[], object],
    steps: int,
    place: tuple[str, int],
    subjects: Sequence[Root],
    fingerprints: Collection[str],
) -> ShownReport:
    started = start(lambda descriptor: StepAgent(descriptor, *place, subjects), fingerprints, announces=False)
    if isinstance(started, ShownReport):
        return started
    agent = started.agent
    try:
        for _ in range(steps):
            agent.begin_step(None)
            step()
            agent.end_step()
    except BaseException as error:
        report = started.finish(error)
        if report.findings or report.out_of_memory:
            show(report)
        raise
    return started.finish(None)


def callers_line() -> tuple[str, int]:
    """The nearest line of the user's code on the stack, or else the nearest line of a library."""

    def rank(frame: FrameType) -> int:
        author = AUTHORS.of_frame(frame)
        is_typed = frame.f_globals.get("__name__") == "__main__" and author is Author.PLATFORM
        return 0 if author is Author.USER or is_typed else 2 if author is Author.UNLEAK else 1

    caller = min(frames.stack(sys._getframe(1)), key=rank)
    return caller.f_code.co_filename, caller.f_lineno or 0


def show(report: Report) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is gone, closed or None
        terminal.print_report(report, sys.stderr)
