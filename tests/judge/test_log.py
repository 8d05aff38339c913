"""`--log` saves all that the verdict depends on, and none of the program's data."""

import gzip
import json

import pytest
from conftest import TORCH, WITHOUT_TORCH
from judge import recordings
from support.packages import needs

from unleak.cli.main import main
from unleak.cli.replay import replay
from unleak.plain_data import from_plain, to_plain

PROGRAM = """
    import multiprocessing, sys
    records = {sys.argv[1]: [], "other": 0}
    def store():
        for step in range(40):
            records[sys.argv[1]].append(sys.argv[2] * 10_000 + str(step))
    if __name__ == "__main__":
        worker = multiprocessing.get_context("fork").Process(target=store)
        worker.start()
        worker.join()
        store()
"""


def test_a_log_replays_to_the_same_report_without_the_programs_data(workspace):
    script = workspace.write(PROGRAM, prelude=WITHOUT_TORCH)
    live = workspace.run("--log", "run.log.gz", script, "O'Brien", "diagnosis")
    assert (live.verdict, len(live.report["processes"])) == ("growth", 2) and "O'Brien" in live.path, live.stderr
    text = gzip.decompress((workspace.folder / "run.log.gz").read_bytes()).decode()
    assert "Brien" not in text and "diagnosisdiag" not in text
    replayed = replay(workspace.folder / "run.log.gz", "run").to_json().replace("'key1'", r"\"O'Brien\"")
    assert json.loads(replayed) == live.report | {"command": []}


@pytest.mark.parametrize(
    ("name", "status", "words"), [("kept graph", 3, "kept.append(loss)"), ("sawtooth", 0, "clean")]
)
def test_unleak_report_shows_a_log(name, status, words, capsys):
    assert main(["report", str(recordings.path(name))]) == status
    assert words in capsys.readouterr().out


def test_every_recorded_event_survives_being_saved():
    for _, event in recordings.events("growing graph"):
        assert from_plain(json.loads(json.dumps(to_plain(event))), type(event)) == event


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: gzip.compress(text)[:-200], "truncated or damaged"),
        (lambda text: gzip.compress(text.replace(b'"Summary"', b'"Later"')), "another version"),
        (lambda text: gzip.compress(text.replace(b'"run"', b'"fly"')), "another version"),
        (lambda text: gzip.compress(text.replace(b'"pacer":', b'"racer":')), "Summary.moment.pacer is missing"),
        (
            lambda text: gzip.compress(text.replace(b'[1,"ProcessStarted"', b'[2,"ProcessStarted"')),
            "events are missing",
        ),
    ],
)
def test_a_damaged_log_is_refused_with_the_cause(damage, cause, tmp_path, capsys):
    (log := tmp_path / "log").write_bytes(damage(gzip.decompress(recordings.path("kept graph").read_bytes())))
    assert main(["report", str(log)]) == 2
    assert cause in capsys.readouterr().err


def test_the_log_overwrites_only_a_log(workspace):
    script, log = workspace.write("print('ran')"), workspace.folder / "train.log"
    log.write_text("epoch 1")
    refused = workspace.run("--log", "train.log", script)
    assert (refused.status, refused.stdout, log.read_text()) == (2, "", "epoch 1")
    log.write_bytes(recordings.path("kept graph").read_bytes())
    assert workspace.run("--log", "train.log", script).stdout == "ran\n"
    assert replay(log, "run").verdict == "inconclusive"


def test_a_log_of_peak_replays_to_the_same_peak(workspace):
    source = "for step in range(9):\n    hidden = model[0](batch())\n    model(batch()).sum().backward()"
    live = workspace.unleak("peak", "--json", "report.json", "--log", "log", workspace.write(source, prelude=TORCH))
    replayed = json.loads(replay(workspace.folder / "log", "peak").to_json())
    assert live.report["peak"]["bytes"] > 100_000, live.stderr
    assert (replayed["peak"], replayed["findings"]) == (live.report["peak"], live.report["findings"])


@needs("gdb")
def test_a_log_of_attach_replays_to_the_same_finding(workspace, start_job):
    job = start_job("kept = []\nready()\nwhile goes_on():\n    kept.append(model(batch()).sum())", prelude=TORCH)
    live = job.attach("--log", "log")
    (finding,) = replay(workspace.folder / "log", "attach").findings
    assert (finding.kind, finding.bytes_per_step) == ("kept-graph", live.finding["bytes_per_step"]), live.stderr
