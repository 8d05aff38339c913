"""One report of many processes'."""

import random
from dataclasses import replace

import pytest
from support.reports import LOOP, text

from unleak.findings import Finding, Kind, Location, Process, Report, Severity, Verdict
from unleak.judge.merging import merge, of_process
from unleak.report.process_names import folded


def process(name, verdict="clean", rate=0, work=3, is_brief=False, host="a"):
    finding = Finding(Severity.LEAK, Kind.KEPT_GRAPH, "keeps it.", "Stop.", Location(f"/{host}/train.py", 5), loop=LOOP)
    findings = (replace(finding, bytes_per_step=rate),) if verdict == "leak" else ()
    report = Report(Verdict(verdict), findings, loop=LOOP, steps_left=1_200 if rate else None)
    return of_process(report, Process(name, 1, host, Verdict(verdict), work=work, is_brief=is_brief))


def test_one_finding_lists_the_ranks_and_those_that_differ():
    rates = [1_000, 1_000, 0, 1_000, 9_000]
    report = merge(
        [process(f"rank {n}", "leak" if rate else "clean", rate, host=f"h{n // 2}") for n, rate in enumerate(rates)]
    )
    (finding,) = report.findings
    assert (report.verdict, finding.bytes_per_step, len(finding.shares)) == ("leak", 1_000, 4)
    said = "In rank 0-1, 3-4, but not in rank 2. The usual rate is 1.0 kB, against 9.0 kB in rank 4."
    assert said in " ".join(text(report).split())


def test_the_time_left_counts_the_processes_of_one_machine():
    assert merge([process(f"rank {n}", "leak", 1_000, host=f"h{n // 4}") for n in range(8)]).steps_left == 300


@pytest.mark.parametrize(
    ("work", "is_brief", "verdict"),
    [(0, True, "clean"), (1, True, "clean"), (3, True, "inconclusive"), (0, False, "inconclusive")],
)
def test_a_process_without_a_verdict_counts_if_it_grew_or_did_the_work(work, is_brief, verdict):
    assert merge([process("worker", work=1), process("other", "inconclusive", 0, work, is_brief)]).verdict == verdict


@pytest.mark.parametrize("seed", range(20))
def test_merging_in_parts_loses_no_leak_and_no_process(seed):
    choose = random.Random(seed)
    verdicts = choose.choices(["clean", "leak", "inconclusive"], [6, 1, 1], k=6)
    reports = [process(f"rank {n}", verdict, 1_000 * (verdict == "leak")) for n, verdict in enumerate(verdicts)]
    cut = choose.randrange(1, 6)
    whole, in_parts = merge(reports), merge([merge(reports[:cut]), merge(reports[cut:])])
    assert whole.verdict == in_parts.verdict == min(verdicts, key=["leak", "inconclusive", "clean"].index)
    assert whole.processes == in_parts.processes
    assert sum(len(finding.shares) for finding in in_parts.findings) == verdicts.count("leak")


def test_scattered_numbers_still_fit_a_line():
    assert folded(f"rank {n}" for n in range(0, 1_024, 2)) == "rank 0, 2, 4, 6, 8, 10, ... (512 in all)"
