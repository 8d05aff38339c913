"""The report as text."""

import io
from dataclasses import replace

from support.reports import text

from unleak.findings import Finding, Kind, Link, Location, Loop, Report, Severity, Verdict

LOOP = Loop(Location("train.py", 3), 60)


def report(source="losses.append(loss)", via="losses", cycle=False):
    chain = (Link(via, "list", "+1 item per step"), Link("[*]", "Tensor float32[]", made_at=Location("train.py", 4)))
    words = ("keeps each step's graph.", "Store `loss.item()`.")
    finding = Finding(
        Severity.LEAK, Kind.KEPT_GRAPH, *words, Location("train.py", 5, source), chain, cycle, None, 765_234, loop=LOOP
    )
    return Report(Verdict.LEAK, (finding,), loop=LOOP, steps_left=31_234)


def test_the_whole_report(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert (
        text(report())
        == """
unleak: LEAK, 765.2 kB per step (loop at train.py:3). At this rate memory runs
out in about 31,000 steps.

  train.py:5   losses.append(loss)
  keeps each step's graph.

  losses   list, +1 item per step
  └ [*]    Tensor float32[], made at train.py:4

  Fix: Store `loss.item()`.
"""
    )


def test_the_programs_text_stays_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    printed = text(report(source="x[bold] = ':smile:' \x1b[2J [/red]", via="k" * 200))
    assert "x[bold] = ':smile:' ?[2J [/red]" in printed
    assert max(map(len, printed.splitlines())) <= 80
    assert printed.count("k") >= 200


def test_no_color(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "31m" in text(report())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "31m" not in text(report())


def test_a_cycle_is_drawn_as_a_loop_in_ascii_too():
    printed = text(report(via="", cycle=True), io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert "+->" in printed and "+-- [*]   back to the start" in printed


def test_no_name_or_short_piece_of_code_is_broken_across_lines(monkeypatch):
    name, code = "trainer.callback_connector.logged_metrics_by_epoch", "`out.logits[:, -1].detach().clone()`"
    leak = report(via=name)
    for width in range(60, 111, 3):
        monkeypatch.setenv("COLUMNS", str(width))
        fix = f"In this case it would be best to store {code} there."
        printed = text(replace(leak, findings=(replace(leak.findings[0], fix=fix),)))
        assert name in printed and code in printed, printed
