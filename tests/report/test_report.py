"""`unleak report`, and the saved reports that it reads."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import UNLEAK
from support.reports import CLEAN, FORMAT_1, GROWTH, INCONCLUSIVE, leak

from unleak.cli.main import main
from unleak.findings import Collected, Finding, Kind, Link, Location, Report, Severity, Verdict
from unleak.report import saved
from unleak.report.grouping import group_findings
from unleak.report.terminal import print_report


def save(**reports):
    for name, report in reports.items():
        Path(f"{name}.json").write_text(report.to_json())
    return [f"{name}.json" for name in reports]


def with_finding(**fields):
    document = json.loads(leak().to_json())
    document["findings"][0].update(fields)
    return json.dumps(document).encode()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def test_a_saved_report_comes_back_whole():
    report = replace(
        leak(cycle=True, library="warp", known_leak="warp-tape-reset", blame=Location("\udcff→.py", 1, "x")),
        reason="Why.",
        steps_left=9,
        limits=("A limit.",),
        command=("train.py", "--fast"),
        ending="It ended.",
        collected=Collected(1, 2, 3),
    )
    loaded = saved.load(*save(report=report))
    assert loaded == report
    assert loaded.verdict is Verdict.LEAK and loaded.findings[0].kind is Kind.KEPT_GRAPH


def test_format_1_stays_readable(capsys):
    assert main(["report", str(FORMAT_1)]) == 3
    printed = capsys.readouterr().out
    assert "LEAK, 2.1 MB per step" in printed and "activation.py:24" in printed and "back to the start" in printed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_are_fine(encoding):
    Path("report.json").write_text(leak().to_json(), encoding=encoding, newline="\r\n")
    assert saved.load("report.json") == leak()


def test_unknown_fields_are_ignored_and_missing_ones_take_their_defaults():
    finding = {"severity": "leak", "kind": "kept-graph", "explanation": "e", "fix": "f", "later": [1]}
    Path("report.json").write_text(json.dumps({"format": 1, "verdict": "leak", "findings": [finding], "later": {}}))
    assert saved.load("report.json") == Report(Verdict.LEAK, (Finding(Severity.LEAK, Kind.KEPT_GRAPH, "e", "f"),))


BAD_FILES = [
    (b"", "it is empty"),
    (leak().to_json().encode()[:200], "truncated"),
    (b'\xef\xbb\xbf{\r\n "form', "truncated"),
    (leak().to_json().replace("leak", "d\xe9j\xe0").encode("latin-1"), "another encoding"),
    (b"PK\x03\x04\xff\xfe", "not an unleak report (not JSON)"),
    (b"[" * 100_000, "not an unleak report"),
    (b"[1]", "not an unleak report"),
    (b'{"format": "png", "verdict": "leak"}', "not an unleak report"),
    (b'{"format": 1}', "not an unleak report"),
    (b'{"format": 2}', "format 2, and this unleak reads format 1"),
    (b'{"format": 1, "verdict": "leak", "findings": [{}]}', "findings[0].severity is missing"),
    (with_finding(kind="new-kind"), "findings[0].kind is 'new-kind'"),
    (with_finding(bytes_per_step=True), "findings[0].bytes_per_step should be a whole number"),
    (with_finding(bytes_per_step=10**400), "out of range"),
    (with_finding(history=[[1]]), "findings[0].history[0] should have 2 items"),
    (with_finding(chain=None), "findings[0].chain should be a list"),
    (with_finding(devices={"a\nb": "1"}), "findings[0].devices.a?b should be a whole number"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_is_one_line_and_nothing_else(capsys, content, cause):
    Path("bad.json").write_bytes(content)
    assert main(["report", *save(good=leak()), "bad.json", "--html", "page.html"]) == 2
    printed, error = capsys.readouterr()
    assert (printed, error.count("\n"), os.path.exists("page.html")) == ("", 1, False)
    assert error.startswith("unleak: cannot read bad.json: ") and cause in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report"], "FILE"),
        (["report", "missing.json"], "cannot read missing.json: No such file"),
        (["report", "/proc/sys"], "no report in that folder"),
        (["report", "/dev/zero"], "far too large"),
        (["report", "good.json", "--html", "good.json"], "would overwrite good.json"),
        (["report", "good.json", "--html", "missing/page.html"], "cannot write the report to missing/page.html"),
        (["run", "--html", "missing/page.html", "program.py"], "cannot write the report to missing/page.html"),
        (["run", "--html", "program.py", "program.py"], "would overwrite program.py"),
        (["run", "--html", "out", "--json", "./out", "program.py"], "both name out"),
    ],
)
def test_wrong_usage(capfd, arguments, message):
    save(good=CLEAN)
    Path("program.py").write_text("print('started')")
    assert main(arguments) == 2
    printed, error = capfd.readouterr()
    assert (printed, error.count("\n")) == ("", 1) and message in error


def test_one_report_reads_as_it_did_after_the_run(capsys):
    print_report(leak(), sys.stdout)
    after_the_run = capsys.readouterr()
    main(["report", *save(report=leak())])
    assert capsys.readouterr() == after_the_run


def test_several_reports(capsys):
    killed = replace(leak(bytes_per_step=2_000_000), ending="It was killed.")
    main(["report", *save(rank0=leak(), rank1=killed, rank2=GROWTH, fixed=CLEAN, short=INCONCLUSIVE)])
    assert (
        capsys.readouterr().out
        == """\
unleak: 5 reports (2 leak, 1 growth, 1 clean, 1 inconclusive)

  Report       Verdict        Per step   Steps
  rank0.json   LEAK           765.2 kB      60
  rank1.json   LEAK             2.0 MB      60
  rank2.json   GROWTH         765.2 kB      60
  fixed.json   clean                 -      60
  short.json   inconclusive          -       -

  Leak in 3 of 5 reports:
    rank0.json   765.2 kB per step
    rank1.json   2.0 MB per step
    rank2.json   765.2 kB per step, growth
  train.py:5   losses.append(loss)
  keeps each step's graph.

  losses   list, +1 item per step
  └ [*]    Tensor, 4.1 kB, made at train.py:4

  Fix: Store `loss.item()`.

  rank1.json: It was killed.
  short.json: No loop ran.
"""
    )


@pytest.mark.parametrize(
    ("changes", "groups"),
    [
        ({"blame": Location("/elsewhere/train.py", 5), "bytes_per_step": 1, "fix": "Other words."}, 1),
        ({"kind": Kind.STORED_DATA}, 2),
        ({"blame": Location("train.py", 6)}, 2),
        ({"blame": Location("other.py", 5)}, 2),
        ({"blame": None}, 2),
        ({"chain": (Link("scores", "list"),)}, 2),
        ({"library": "warp"}, 2),
    ],
)
def test_findings_are_equal_by_kind_line_and_holder(changes, groups):
    assert len(group_findings({"a": leak(), "b": leak(**changes)})) == groups


def test_a_cycle_is_the_same_whatever_the_shapes_in_it():
    def cycle(shape, via):
        return leak(cycle=True, chain=(Link("", f"Tensor float32[{shape}]"), Link(via, "Tensor")))

    groups = group_findings({"a": cycle(8, ".owner"), "b": cycle(9, ".owner"), "c": cycle(8, ".twin")})
    assert [group.report_count for group in groups] == [2, 1]


@pytest.mark.parametrize(
    ("other", "plain", "strict"), [(CLEAN, 0, 0), (GROWTH, 0, 3), (INCONCLUSIVE, 0, 3), (leak(), 3, 3)]
)
def test_the_status_follows_the_gravest_verdict(other, plain, strict):
    files = save(first=CLEAN, second=other, third=CLEAN)
    assert (main(["report", *files]), main(["report", "--strict", *files])) == (plain, strict)


def test_a_full_disk_still_gives_the_text(capsys):
    assert main(["report", *save(report=CLEAN), "--html", "/dev/full"]) == 2
    printed, error = capsys.readouterr()
    assert "clean" in printed and "No space left" in error


def test_a_reader_that_has_left_is_no_error(workspace):
    reader, writer = os.pipe()
    os.close(reader)
    outcome = workspace.finish(workspace.start(*UNLEAK, "report", FORMAT_1, stdout=writer))
    os.close(writer)
    assert (outcome.status, outcome.stderr) == (3, "")


def test_a_closed_stdout_still_gives_the_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["report", *save(report=CLEAN), "--html", "page.html"]) == 0
    assert "Nothing grew" in Path("page.html").read_text()


def test_an_ascii_stdout_takes_any_text(workspace):
    workspace.environment["PYTHONIOENCODING"] = "ascii"
    outcome = workspace.unleak("report", *save(report=leak(fix="Drop `λ`.")))
    assert outcome.status == 3 and r"Drop `\u03bb`." in outcome.stdout


@pytest.mark.parametrize(("environment", "rank"), [({}, "0"), ({"RANK": "7"}, "7")])
def test_the_rank_goes_into_the_paths(workspace, environment, rank):
    workspace.environment.pop("RANK", None)
    workspace.environment |= environment
    workspace.unleak("run", "--json", "rank{rank}.json", "--html", "{other}{rank}.html", workspace.write("pass"))
    assert sorted(os.listdir()) == ["program.py", f"rank{rank}.json", f"{{other}}{rank}.html"]


def test_the_renderers_are_not_imported_before_the_program_starts(workspace):
    program = workspace.write("""
        import sys
        from unleak.cli import main
        from unleak.supervisor import job
        job.Supervisor.run = lambda *_: sys.exit(str({"jinja2", "rich"} & set(sys.modules)))
        main.main(["run", "--html", "page.html", "program.py"])
    """)
    assert workspace.python(program).stderr == "set()\n"
