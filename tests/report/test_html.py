"""The report as a page."""

import os
import re
import subprocess
from dataclasses import replace

import pytest
from support.packages import require
from support.reports import CLEAN, FINDING, FORMAT_1, INCONCLUSIVE, LOOP, MARKUP, Document, leak

from unleak.cli.main import main
from unleak.findings import Link, Location, Loop, Report, Verdict, WatchedLoop
from unleak.report import chart, saved
from unleak.report.html import page


def document(report):
    return Document(page({"": report}))


@pytest.fixture
def browse(tmp_path):
    """The document that Chromium makes of a file."""
    chromium = require("chromium")

    def load(path):
        command = [
            chromium,
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            f"--user-data-dir={tmp_path / 'profile'}",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            "--dump-dom",
            path.as_uri(),
        ]
        return Document(subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout)

    return load


def test_a_finding_has_its_lines_its_chain_and_its_fix():
    shown = document(leak())
    assert shown.texts("h1") == ["unleak: LEAK"]
    assert shown.texts("tr") == [
        "train.py:3 for step in range(60): the loop",
        "train.py:4 creates the kept value",
        "train.py:5 losses.append(loss) the line to change",
    ]
    assert shown.texts(".object") == ["losses list +1 item per step", "Tensor 4.1 kB, made at train.py:4"]
    assert shown.texts(".via") == ["[*]"]
    assert shown.texts(".fix") == ["Fix: Store loss.item()."] and "loss.item()" in shown.texts("code")
    assert not shown.find(".cycle")


def test_a_cycle_leads_back_to_its_start():
    shown = document(saved.load(FORMAT_1))
    assert len(shown.find(".cycle")) == 1 and len(shown.find(".object")) == 3
    assert shown.texts(".via") == [".y", "._tensor", ".grad_fn back to the start"]


def test_each_holder_has_a_curve_on_shared_axes():
    first = replace(FINDING, history=((0, 0), (60, 6_000_000)))
    second = replace(FINDING, chain=(Link("cache", "dict"),), history=((30, 0), (60, 3_000_000)))
    shown = document(Report(Verdict.LEAK, (first, second), loop=LOOP))
    assert shown.curves() == [
        [(chart.LEFT, chart.BOTTOM), (chart.RIGHT, chart.TOP)],
        [((chart.LEFT + chart.RIGHT) / 2, chart.BOTTOM), (chart.RIGHT, (chart.TOP + chart.BOTTOM) / 2)],
    ]
    assert shown.texts(".legend") == ["1 losses 2 cache"]
    assert {"6.0 MB", "60"} <= set(shown.texts("text"))


def test_two_loops_do_not_share_a_chart():
    outer = replace(FINDING, loop=Loop(Location("train.py", 1), 12))
    assert len(document(Report(Verdict.LEAK, (FINDING, outer), loop=LOOP)).find("svg")) == 2


@pytest.mark.parametrize("history", [((0, 0),), ((1, 5), (2, 5)), ((2, -4096), (9, 70_001)), ((10**9, 2**64),)])
def test_any_history_stays_inside_the_chart(history):
    (curve,) = document(leak(history=history)).curves()
    assert len(curve) == len(history)
    assert all(chart.LEFT <= x <= chart.RIGHT and chart.TOP <= y <= chart.BOTTOM for x, y in curve)


@pytest.mark.parametrize(("report", "words"), [(CLEAN, "Nothing grew steadily in 60"), (INCONCLUSIVE, "No loop ran.")])
def test_a_report_without_findings_says_why(report, words):
    shown = document(replace(report, limits=("A limit.",), ending="It was killed."))
    assert shown.texts("p")[0].startswith(words) and not shown.find("svg")
    assert shown.texts("footer") == ["A limit. It was killed."]


def test_several_reports_open_with_a_table_and_share_a_finding():
    shown = Document(page({"rank0": leak(), "rank1": leak(bytes_per_step=2_000_000), "fixed": CLEAN}))
    assert shown.texts("tr")[1:4] == ["rank0 LEAK 765.2 kB 60", "rank1 LEAK 2.0 MB 60", "fixed clean - 60"]
    assert shown.texts("h2")[1:] == ["1 Leak in 2 of 3 reports kept-graph"]
    assert len(shown.curves()) == 2 and shown.texts(".legend") == ["1 losses"]


def test_the_page_refers_to_nothing_outside_itself():
    source = page({"a": leak(), "b": saved.load(FORMAT_1)})
    assert not re.search(r"<script|<link|src=|url\(|@import|https?:|href=\"[^#]", source)


def test_a_name_that_is_not_utf8_can_be_written():
    assert b"caf?.py:5" in page({"": leak(blame=Location("caf\udce9.py", 5))}).encode()


def test_markup_stays_text_in_chromium(tmp_path, browse):
    def shown(text, name):
        at = Location(text, 5, text)
        link = Link(text, text, text, made_at=at)
        fields = {"explanation": text, "fix": f"`{text}`", "library": text, "devices": {text: 1}, "loop": Loop(at, 9)}
        report = replace(leak(blame=at, chain=(link, link), **fields), limits=(text,), command=(text,), ending=text)
        (tmp_path / name).write_text(report.to_json())
        (tmp_path / "cycle.json").write_text(leak(chain=(link, link), cycle=True).to_json())
        main(["report", str(tmp_path / name), str(tmp_path / "cycle.json"), "--html", str(tmp_path / "page.html")])
        return document(report), Document((tmp_path / "page.html").read_text(encoding="utf-8"))

    def tags(document):
        return [element.tag for element in document.elements if element.tag != "tbody"]  # which a browser adds

    plain_alone, plain = shown("plain", "plain.json")
    marked_alone, _ = shown(MARKUP, "<img src=x>.json")
    marked = browse(tmp_path / "page.html")
    assert tags(marked) == tags(plain) and tags(marked_alone) == tags(plain_alone)
    assert marked.texts(".blamed")[0] == f"{MARKUP}:5 {MARKUP} the line to change"
    assert marked.texts(".via")[0] == MARKUP and marked.texts("td")[0].endswith("<img src=x>.json")


def test_a_run_writes_the_page(workspace):
    source = """
        kept = {"<b>losses</b>": []}
        for step in range(20):
            kept["<b>losses</b>"].append(model(batch()).sum())
    """
    outcome = workspace.diagnose(source, "--html", "page.html")
    shown = Document((workspace.folder / "page.html").read_text(encoding="utf-8"))
    assert outcome.status == 3 and shown.texts("h1") == ["unleak: LEAK"]
    assert 'kept["<b>losses</b>"].append(' in shown.texts(".blamed")[0]
    assert "<b>losses</b>" in shown.texts(".legend")[0]
    assert [len(curve) for curve in shown.curves()] == [len(outcome.finding["history"])]


def test_a_clean_page_has_its_evidence_and_a_chart_of_all_the_memory():
    watched = WatchedLoop(LOOP, ((1, 100_000_000), (30, 140_000_000), (60, 101_000_000)), bound=40)
    report = replace(CLEAN, watched=(watched,))
    shown = document(report)
    assert shown.texts("td") == ["train.py:3", "60", "100.0 MB", "140.0 MB", "101.0 MB", "< 40 B"]
    assert "under 40 B per step over 60 steps" in shown.texts("p")[0] and len(shown.curves()[0]) == 3
    assert not shown.find("li")
