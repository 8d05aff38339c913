"""Reports that unleak 0.1.0 saved, in saved/, must always open whole."""

import json

import pytest
from support.reports import FORMAT_1, Document

from unleak.cli.main import main
from unleak.peak.results import PeakReport
from unleak.report import saved

SAVED = FORMAT_1.parent


def contains(new, old):
    """Whether `new` has every field of `old` with the same value. Later releases may add fields."""
    if isinstance(old, dict):
        return all(name in new and contains(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


@pytest.mark.parametrize("path", sorted(SAVED.rglob("*.json")), ids=lambda path: path.name)
def test_reading_and_writing_keeps_every_field(path):
    written = saved.load(path, with_peak=PeakReport).to_json()
    assert contains(json.loads(written), json.loads(path.read_text()))


def test_each_command_writes_only_its_own_fields_of_a_finding():
    run, peak = (json.loads(saved.load(path, PeakReport).to_json()) for path in (FORMAT_1, SAVED / "peak.json"))
    assert list(peak["findings"][0]) == ["kind", "bytes", "saving", "blame", "explanation", "fix", "chain", "changes"]
    assert run["findings"][0].keys().isdisjoint({"bytes", "dead_bytes", "saving", "changes"})


@pytest.mark.parametrize("name", ["peak.json", "peak-out-of-memory.json"])
def test_a_peak_report_shows_every_finding(name, capsys, tmp_path):
    assert main(["report", str(SAVED / name), "--html", str(tmp_path / "page.html")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    page = Document((tmp_path / "page.html").read_text(encoding="utf-8"))
    findings = json.loads((SAVED / name).read_text())["findings"]
    assert page.texts(".fix") == [f"Fix: {finding['fix'].replace('`', '')}" for finding in findings]
    for finding in findings:
        assert f"{finding['blame']['source']} {finding['explanation']} {finding['chain'][0]['via']}" in printed


def test_a_job_folder_reads_as_one_job(capsys):
    assert main(["report", str(SAVED / "job")]) == 3
    printed = capsys.readouterr().out
    assert "LEAK, 320.2 kB per step" in printed and "In rank 0, 2, but not in rank 1." in printed
