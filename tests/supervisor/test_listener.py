"""The report that the agent's status alone leads to."""

import os
from dataclasses import replace

import pytest
from support.reports import LOOP, text

from unleak.judge.assessment import Assessment
from unleak.process import channel
from unleak.protocol import LoopState, Status
from unleak.supervisor.listener import Listener

STATE = LoopState(LOOP.location, None, 60, 60, levels=((1, 10**8), (30, 10**8), (60, 10**8)))


def report_after(status, judged=0):
    sockets = channel.datagram_pair()
    listener = Listener(sockets, os.getpid(), Assessment(()), print)
    listener._judged = judged
    listener.start()
    channel.send_datagram(sockets[1], status)
    return listener.finish()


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
