"""Judges a run again from the event log that `--log` saved."""

from collections.abc import Callable
from typing import TYPE_CHECKING, get_args

from unleak import event_log
from unleak.findings import Report
from unleak.plain_data import InvalidData

if TYPE_CHECKING:
    from unleak.peak.results import PeakReport


def replay(path: str, command: str) -> "Report | PeakReport":
    """`command` is the one that wrote the log. Raises `InvalidData`."""
    if command not in _REPLAYS:
        raise InvalidData("another version of unleak wrote this log")
    try:
        return _REPLAYS[command](path)
    except LookupError:  # an event refers to a process, loop or path that no earlier one has brought
        raise InvalidData("it is damaged: events are missing") from None


def _run(path: str) -> Report:
    # The judges are imported late, since `unleak run` loads this module too, before it starts the program.
    from unleak.judge import events, job

    return job.replay(event_log.read(path, get_args(events.Event)))


def _peak(path: str) -> "PeakReport":
    from unleak.peak import reporting
    from unleak.peak_data import Measured

    events = dict(event_log.read(path, [Measured]))
    return reporting.report(*events[event_log.JOB])


def _native(path: str) -> Report:
    from unleak.native.events import NativeRun
    from unleak.native.judge.assessment import judge

    runs = [run for _, run in event_log.read(path, [NativeRun])]
    try:
        return judge(runs[0])
    except (ValueError, ArithmeticError):
        raise InvalidData("it is damaged: its figures do not fit together") from None


_REPLAYS: dict[str, Callable[[str], "Report | PeakReport"]] = {
    "run": _run,
    "attach": _run,
    "peak": _peak,
    "native": _native,
}
