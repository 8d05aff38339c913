"""A run is clean only if unleak has seen enough of it."""

from dataclasses import replace

import pytest
from judge import recordings
from support.reports import LOOP, text

from unleak.judge import job
from unleak.judge.events import Criteria, Outcome, ProcessEnded, ProcessStarted, SeenFromOutside, SnapshotEnded
from unleak.judge.process import ProcessJudge
from unleak.protocol import Counted, LoopState, Status

STATE = LoopState(LOOP.location, None, 60, 60, levels=((1, 10**8), (30, 10**8), (60, 10**8)))


def report_after(status, judged=0):
    judge = ProcessJudge(ProcessStarted(1, "node", Criteria()))
    for event in [SnapshotEnded(Outcome.JUDGED)] * judged + [status]:
        judge.take(event)
    return judge.report(has_finished=True)


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (Status(), "No loop was found"),
        (Status(LoopState(LOOP.location, None, 11, 11)), "Too few steps"),
        (Status(STATE), "Too few snapshots"),
        (Status(STATE, is_idle=True, has_failed=True), "the rest of the run was not seen"),
    ],
)
def test_without_snapshots_it_says_why_there_is_no_verdict(status, reason):
    report = report_after(status)
    assert report.verdict == "inconclusive" and reason in report.reason


def test_a_clean_report_accounts_for_the_time_in_which_no_step_was_counted():
    report = report_after(Status(STATE, is_idle=True, flat_seconds=8))
    assert report.verdict == "clean" and "memory stayed flat for another 8 s" in " ".join(text(report).split())


@pytest.mark.parametrize(("rate", "verdict"), [(100, "clean"), (100_000, "inconclusive")])
def test_a_light_loop_whose_snapshots_began_too_late_is_judged_by_its_meter(rate, verdict):
    state = replace(STATE, levels=tuple((step, 10**8 + rate * step) for step in range(1, 61)))
    assert report_after(Status(state), judged=1).verdict == verdict


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (Status(STATE, has_failed=True), "the rest of the run was not seen"),
        (SeenFromOutside(has_lost_agent=True), "the rest of the run was not seen"),
        (Status(STATE, has_long_step=True), "too few steps"),
    ],
)
@pytest.mark.parametrize(("name", "verdict"), [("kept number", "inconclusive"), ("kept graph", "leak")])
def test_a_gap_in_watching_undoes_clean_but_not_a_leak(name, verdict, event, reason):
    events = list(recordings.events(name))
    events.insert(events.index((1, ProcessEnded(is_main=True))), (1, event))
    report = job.replay(events)
    assert report.verdict == verdict and (reason in report.reason) == (verdict == "inconclusive")


@pytest.mark.parametrize(("rate", "verdict"), [(2_000, "clean"), (20_000, "inconclusive")])
def test_dropped_snapshots_undo_clean_only_if_more_grew_than_unleaks_own_notes(rate, verdict):
    events, moment = list(recordings.events("kept number")), recordings.summaries("kept number")[-1].moment
    levels = tuple((step, 10**8 + rate * step) for step in range(1, 72))
    state = replace(moment.loops[moment.pacer], iterations=71, levels=levels)
    at = events.index((1, ProcessEnded(is_main=True)))
    events[at:at] = (1, Counted(moment.nest, moment.pacer, state)), (1, SnapshotEnded(Outcome.DROPPED))
    assert job.replay(events).verdict == verdict
