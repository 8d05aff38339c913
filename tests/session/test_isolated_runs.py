"""`peak` and `fix` cost the user no file, however the job treats its files and however unleak ends."""

import json
import os
import signal
import sys

import numpy as np
import psutil
import pytest
from conftest import TORCH, UNLEAK
from support.jobs import running, wait_until
from support.users import User, contents, refusing, said

SAVES_IN_FINALLY = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
try:
    for step in range(1, 301):
        optimizer.zero_grad(), model(batch()).square().mean().backward(), optimizer.step()
finally:
    torch.save({"step": step}, "model.pt")
"""
NIGHTLY_BATCH = """
import glob, os, numpy as np
heads = []
for path in sorted(glob.glob("inbox/*.npy")):
    heads.append(np.load(path)[:2])
    os.remove(path)
with open("results.csv", "w") as results:
    results.writelines(f"{head[0]}\\n" for head in heads)
print("processed", len(heads))
"""
HURRIED = "from unleak.thresholds import peak; peak.PATIENCE_SECONDS = 0.5\nfrom unleak.__main__ import main; main()"


def fill_inbox(folder, count, size):
    (folder / "inbox").mkdir()
    for number in range(count):
        np.save(folder / "inbox" / f"{number:03}.npy", np.full(size, number))


@pytest.fixture
def user(workspace):
    """The harder case. `test_overlay.py` shows that files are isolated in the same way for every user."""
    return User(workspace, is_confined=True)


def test_peak_keeps_the_checkpoint_that_a_finally_block_would_replace_and_the_script_ends(user, tmp_path_factory):
    user.workspace.write("trained", "model.pt"), user.workspace.write("shard", "staged/0")
    user.workspace.write(SAVES_IN_FINALLY, prelude=TORCH)
    user.own(reports := tmp_path_factory.mktemp("reports"))
    saved = "--json", reports / "peak.json", "--html", reports / "peak.html"
    outcome = user.isolated("peak", *saved, "--", "bash", "-ec", "python program.py; echo went on; rm -r staged")
    assert (outcome.status, outcome.stdout) == (0, "") and "PEAK" in outcome.stderr, outcome.stderr
    files = json.loads((reports / "peak.json").read_text())["withheld"]["files"]
    assert [(file["path"], file["change"]) for file in files] == [(str(user.folder / "model.pt"), "changed")]
    shown = " ".join(user.unleak("report", reports / "peak.json").stdout.split())
    for text in (said(outcome), shown, (reports / "peak.html").read_text()):
        assert "would have overwritten model.pt" in text and "--allow-network" not in text


def test_peak_consumes_no_input(user):
    source = """
    import os, time
    with open("results.csv", "a") as results, torch.no_grad():
        for name in sorted(os.listdir("inbox")):
            results.write(f"{name},{model(batch()).sum()}\\n")
            os.remove(f"inbox/{name}")
            time.sleep(0.1)
    """
    fill_inbox(user.folder, 600, 1), user.workspace.write(source, prelude=TORCH)
    before = user.own(user.folder) or contents(user.folder)
    outcome = user.call(sys.executable, "-c", HURRIED, "peak", "program.py")
    assert outcome.status == 0 and contents(user.folder) == before, outcome.stderr
    assert "then stopped" in said(outcome) and "files in inbox/; created results.csv" in said(outcome)


def test_fix_consumes_no_input_and_every_trial_has_all_of_them(user):
    fill_inbox(user.folder, 40, 50_000), user.workspace.write("yesterday's", "results.csv")
    outcome = user.isolated("fix", user.workspace.write(NIGHTLY_BATCH))
    assert outcome.status == 0 and "[:2].copy()" in outcome.stdout, outcome.stderr
    assert "overwritten results.csv" in said(outcome) and "removed 40 files in inbox/" in said(outcome)


def test_a_rejected_edit_leaves_no_model_behind(user):
    source = """
    import numpy as np
    views = []
    for step in range(40):
        state = np.zeros(50_000)
        views.append(state[:2])
        state += step
    open("model.txt", "w").write(str(sum(views)))
    print(sum(views))
    """
    user.workspace.write("trained", "model.txt")
    outcome = user.isolated("fix", user.workspace.write(source))
    assert outcome.status == 3 and "NOT FIXED" in outcome.stderr and "stdout changed" in said(outcome), outcome.stderr


def test_no_trial_resumes_from_the_checkpoint_of_another(user):
    source = """
    import os, numpy as np
    start, history = np.load("resume.npy") if os.path.exists("resume.npy") else 0, []
    for step in range(start, 40):
        history.append(np.full(50_000, step)[:2])
        np.save("resume.npy", step + 1)
    print(history[-1])
    """
    outcome = user.isolated("fix", user.workspace.write(source))
    assert outcome.status == 0 and "FIXED, from" in outcome.stderr, outcome.stderr


def test_ranks_and_their_workers_share_memory_and_a_loopback(user):
    source = """
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for inputs in torch.utils.data.DataLoader(torch.randn(4000, 64), batch_size=100, num_workers=1):
        optimizer.zero_grad(), model(inputs).square().mean().backward(), optimizer.step()
    """
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    outcome = user.isolated("peak", "--", *torchrun, user.workspace.write(source, prelude=TORCH))
    assert outcome.status == 0 and "the highest of 2" in said(outcome), outcome.stderr


def test_in_place_runs_on_the_real_files(workspace):
    outcome = workspace.unleak("peak", "--in-place", "--", "sh", "-c", "echo real > made")
    assert (workspace.folder / "made").read_text() == "real\n" and "isolated" not in outcome.stderr


@pytest.mark.parametrize("command", ["peak", "fix"])
@pytest.mark.parametrize("refused", ["ptrace", "seccomp", "process_vm_writev"])
def test_a_job_that_cannot_be_isolated_is_not_run(workspace, command, refused):
    program = workspace.write("open('ran', 'w')")
    outcome = workspace.finish(workspace.start(*refusing(refused), *UNLEAK, command, program))
    assert outcome.status == 2 and "--in-place" in outcome.stderr and os.listdir(workspace.folder) == [program]
    outcome = workspace.finish(workspace.start(*refusing(refused), *UNLEAK, command, "--in-place", program))
    assert outcome.status == 0 and (workspace.folder / "ran").exists(), outcome.stderr


@pytest.mark.parametrize("victims", ["supervisor", "tracer", "both"])
def test_a_kill_ends_the_job_and_leaves_every_file_whole(workspace, tmp_path_factory, victims):
    workspace.environment["TMPDIR"] = str(temporary := tmp_path_factory.mktemp("temporary"))
    workspace.write("trained", "model.txt")
    before = contents(workspace.folder)
    script = "echo half > model.txt; setsid sleep 200 & while :; do echo more >> model.txt; done"
    process = workspace.start(*UNLEAK, "peak", "--", "sh", "-c", script)
    wait_until(lambda: running(process, "sleep"))
    job = *running(process, "sh"), *running(process, "sleep")
    with open(f"/proc/{job[0].pid}/status") as status:
        tracer = int(status.read().partition("TracerPid:")[2].split()[0])
    for pid in {"supervisor": [process.pid], "tracer": [tracer], "both": [tracer, process.pid]}[victims]:
        os.kill(pid, signal.SIGKILL)
    workspace.finish(process)
    wait_until(lambda: not any(map(is_alive, job)))
    assert contents(workspace.folder) == before
    if victims == "both":  # so the next job removes what this one wrote
        workspace.unleak("peak", "--", "true")
    wait_until(lambda: not os.listdir(temporary))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_signals_and_job_control_reach_an_isolated_job(workspace):
    script = "trap 'echo got; exit 5' USR1; echo > file; while :; do sleep 0.1; done"
    process = workspace.start(*UNLEAK, "peak", "--", "sh", "-c", script)
    wait_until(lambda: running(process, "sleep"))
    shell = running(process, "sh")[0]
    shell.suspend(), process.send_signal(signal.SIGUSR1), shell.resume()
    outcome = workspace.finish(process)
    assert (outcome.status, outcome.stdout) == (5, "got\n"), outcome.stderr
