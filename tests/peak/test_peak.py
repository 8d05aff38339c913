"""`unleak peak` on whole programs."""

import json
import sys

from support.peaks import KEPT_SCORES, MIB, PARAMETER_BYTES, SETUP, found, measure

from unleak.cli.main import main


def test_the_report_of_a_plain_loop(workspace, monkeypatch, capsys):
    outcome = measure(workspace, KEPT_SCORES, "--html", "peak.html")
    peak, (finding,) = outcome.report["peak"], outcome.report["findings"]
    assert (peak["device"], peak["phase"], peak["location"]["source"]) == ("cpu", "backward", "loss.backward()")
    assert peak["parts"]["parameters"] == peak["parts"]["optimizer"] == PARAMETER_BYTES
    assert peak["variables"]["scores"] == finding["bytes"] == 4 * MIB
    assert [link["via"] for link in finding["chain"]] == ["scores"]
    assert finding["fix"] == "Add `del scores` after line 13."
    assert [sum(point["parts"]) for point in peak["timeline"] if point["is_peak"]] == [peak["bytes"]]
    assert max(sum(point["parts"]) for point in peak["timeline"]) == peak["bytes"]
    assert outcome.report["limits"] == []
    unwatched = workspace.python(workspace.write(KEPT_SCORES.replace("range(50)", "range(3)"), "plain.py", SETUP))
    assert outcome.stdout == unwatched.stdout

    (workspace.folder / "saved.json").write_text(json.dumps(outcome.report))
    monkeypatch.chdir(workspace.folder)
    monkeypatch.setenv("COLUMNS", workspace.environment["COLUMNS"])
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert main(["report", "--html", "again.html", "saved.json"]) == 0
    assert "".join(capsys.readouterr()).strip() == outcome.stderr.strip()
    assert (workspace.folder / "again.html").read_text() == (workspace.folder / "peak.html").read_text()


def test_the_peak_counts_what_lives_only_inside_a_line(workspace):
    source = """
    import torch
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step in range(50):
        torch.ones(1 << 22).neg().sum()
        weight.sum().backward()
        optimizer.step()
    """
    peak = measure(workspace, source, prelude="").report["peak"]
    assert peak["location"]["line"] == 5 and peak["parts"]["temporaries"] == 32 * MIB
    assert peak["bytes"] == 32 * MIB + 8


def test_a_closure_is_a_forward_pass_and_its_modules_have_the_programs_names(workspace):
    source = """
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Sequential(nn.Tanh()), nn.Sequential(nn.Tanh())
        def closure(self):
            hidden = self.right(self.left(model(inputs)) * 2)
            loss = error(hidden) + torch.ones(1 << 23).mean()
            loss.backward()
    pair = Pair()
    for step in range(50):
        optimizer.step(pair.closure)
    """
    peak = measure(workspace, source).report["peak"]
    assert peak["phase"] == "forward"
    assert peak["saved_by"]["self.left[0]"] == peak["saved_by"]["self.right[0]"] == 4 * MIB
    assert "model[1]" in peak["saved_by"]


EXHAUSTING = """
for step in range(50):
    scores = model(inputs)
    loss = error(scores)
    mask = torch.empty(1 << 60, dtype=torch.uint8)
    loss.backward()
    optimizer.step()
"""


def test_running_out_of_memory_in_the_first_step_reports_that_moment(workspace):
    outcome = measure(workspace, EXHAUSTING, status=1)
    assert "OUT OF MEMORY" in outcome.stderr and "allocate" in outcome.report["failure"]
    assert outcome.report["peak"]["location"]["source"].startswith("mask =")
    assert found(outcome) == [("dead-variable", "loss = error(scores)")]
    assert "unleak peak" in workspace.run("program.py").stderr


def test_a_chosen_loop_and_number_of_steps(workspace):
    source = """
    for epoch in range(9):
        for _ in range(2):
            optimizer.zero_grad()
            error(model(inputs)).backward()
            optimizer.step()
        print(torch.ones(1 << 24).sum().item())
    """
    outcome = measure(workspace, source, "--loop", "program.py:10", "--steps", "3")
    assert outcome.report["peak"]["location"]["source"].startswith("print(")
    assert outcome.report["measured"].startswith("Steps 3 to 5") and len(outcome.stdout.splitlines()) == 5


def test_a_module_with_workers(workspace):
    source = """
    data = torch.utils.data.TensorDataset(inputs.repeat(20, 1))
    for (batch,) in torch.utils.data.DataLoader(data, 256, num_workers=2, multiprocessing_context='fork'):
        optimizer.zero_grad()
        scores = model(batch)
        loss = error(scores)
        loss.backward()
        optimizer.step()
    """
    workspace.write(source, "train.py", SETUP)
    outcome = workspace.unleak("peak", "--json", "report.json", "-m", "train")
    assert outcome.status == 0 and "Traceback" not in outcome.stderr, outcome.stderr
    assert found(outcome) == [("dead-variable", "loss = error(scores)")]


def test_two_ranks_under_torchrun(workspace):
    setup = "torch.distributed.init_process_group('gloo')\nmodel = nn.parallel.DistributedDataParallel(model)"
    workspace.environment["GLOO_SOCKET_IFNAME"] = "lo"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    outcome = measure(workspace, setup + KEPT_SCORES, "--", *launcher, "--nproc-per-node", "2")
    assert list(outcome.report["processes"]) == ["rank 0", "rank 1"], outcome.stderr
    assert ("dead-variable", "loss = error(scores)") in found(outcome)


def test_the_programs_own_profiler_is_left_to_work(workspace):
    source = """
    with torch.profiler.profile() as profile:
        for step in range(6):
            error(model(inputs)).backward()
            optimizer.step()
    print(any(event.name == "aten::tanh" for event in profile.events()))
    """
    outcome = measure(workspace, source)
    assert outcome.stdout == "True\n" and "own profiler" in outcome.report["reason"]


def test_a_program_without_steps_is_told_so(workspace):
    outcome = measure(workspace, "print('hello'); raise SystemExit(7)", prelude="", status=7)
    assert outcome.stdout == "hello\n" and outcome.report["peak"] is None and "No step" in outcome.stderr
