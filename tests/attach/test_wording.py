"""The verdict and the advice for a job that was watched for only a while."""

from dataclasses import replace

import pytest
from support.reports import CLEAN, GROWTH, LOOP

from unleak.attach import wording
from unleak.findings import Report, Verdict

FACTS = wording.Facts(["python", "train.py"], 5.0, False, False, {}, True, lambda file: False)
UNDECIDED = Report(Verdict.INCONCLUSIVE, reason="It is too soon to tell.", loop=LOOP)


def completed(report, **facts):
    return wording.completed(report, replace(FACTS, **facts), {}, [])


def test_a_flat_loop_is_clean_for_the_time_that_was_watched():
    report = completed(CLEAN)
    assert report.verdict == "clean" and "may still leak" in report.ending


@pytest.mark.parametrize("seen", [None, Report(Verdict.CLEAN, seconds=5)], ids=["nothing", "flat memory"])
def test_an_idle_job_is_not_clean(seen):
    report = completed(seen)
    assert report.verdict == "inconclusive" and "the job is idle" in report.reason


def test_a_job_that_ended_unseen_is_not_clean():
    report = completed(None, has_ended=True)
    assert (report.verdict, report.reason) == ("inconclusive", "unleak saw no step of the job.")


@pytest.mark.parametrize(("seen", "verdict"), [(CLEAN, "inconclusive"), (GROWTH, "growth")])
def test_a_large_child_that_was_not_watched_rules_out_only_clean(seen, verdict):
    report = completed(seen, is_whole=False, refusals={7: "it belongs to another user"})
    assert report.verdict == verdict and "process 7: it belongs to another user" in report.limits[-1]


@pytest.mark.parametrize(
    ("steps", "cause", "seconds"), [(0, "Too few steps", 70), (3, "Too few steps", 30), (60, "It is too soon", 10)]
)
def test_the_suggested_time_fits_enough_steps(steps, cause, seconds):
    reason = completed(replace(UNDECIDED, loop=replace(LOOP, steps=steps))).reason
    assert reason.startswith(cause) and reason.endswith(f"Watch for longer: --seconds {seconds}.")


def test_a_longer_watch_is_not_suggested_where_it_cannot_help():
    failed = replace(UNDECIDED, limits=("A snapshot failed.",))
    assert completed(failed).reason == completed(UNDECIDED, is_under_run=True).reason == UNDECIDED.reason
