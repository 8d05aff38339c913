"""`unleak run -- COMMAND`: shells, launchers and servers, and the folder that machines share."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import TORCH, UNLEAK

BIN = Path(sys.executable).parent
PLAIN = """
def train():
    kept = []
    for step in range(30):
        kept.append({stored})
        sum(range(20_000))
    print("trained")
"""
TWINS = pytest.mark.parametrize(("stored", "verdict"), [("bytes(100_000)", "growth"), ("step", "clean")])
GRAPH_TWINS = pytest.mark.parametrize(("cure", "verdict"), [("", "leak"), (".item()", "clean")])
# Only rank 1 keeps its result. Ranks that a launcher starts import PyTorch cold, so most tests do without it.
RANKS = """
    import os
    rank, kept = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]), []
    for step in range(30):
        result = {result}
        kept.append({stored} if rank == 1 else step)
        sum(range(20_000))
    print("rank", rank)
"""


def ranks(workspace, verdict, with_torch):
    result = "model(batch()).sum()" if with_torch else "bytes(100_000)"
    source = RANKS.format(result=result, stored="step" if verdict == "clean" else "result")
    return workspace.write(source, prelude=TORCH * with_torch)


@pytest.fixture(autouse=True)
def this_environment(workspace):
    workspace.environment["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"


def executable(workspace, name, source):
    (workspace.folder / workspace.write(source, name)).chmod(0o755)
    return f"./{name}"


@pytest.fixture
def port():
    """It stays bound, so that the system gives it to no other test. A server can still listen on it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def wait_until(condition):
    """pytest's time limit ends a wait that is in vain."""
    while not condition():
        time.sleep(0.05)


def assert_found(outcome, verdict, source="kept.append"):
    assert (outcome.verdict, outcome.status) == (verdict, 3 * (verdict == "leak")), outcome.stderr
    assert verdict == "clean" or source in outcome.finding["blame"]["source"], outcome.stderr


@TWINS
@pytest.mark.parametrize("before", ["", "PYTHONPATH=. ", "exec "])
def test_a_shell_script(workspace, before, stored, verdict):
    workspace.write(PLAIN.format(stored=stored) + "train()")
    outcome = workspace.run(
        "--", executable(workspace, "train.sh", f"#!/bin/bash\necho start\n{before}python program.py\n")
    )
    assert_found(outcome, verdict)
    assert outcome.stdout == "start\ntrained\n"


@TWINS
def test_a_console_script_in_an_environment_without_unleak(workspace, stored, verdict):
    venv.create(workspace.folder / "other")
    (packages,) = workspace.folder.glob("other/lib/*/site-packages")
    (packages / "trainer.py").write_text(PLAIN.format(stored=stored))
    (packages / "sitecustomize.py").write_text("print('customised')")
    script = f"#!{workspace.folder}/other/bin/python\nimport sys\nfrom trainer import train\nif __name__ == '__main__':\n    sys.exit(train())\n"
    outcome = workspace.run("--", executable(workspace, "other/bin/train", script))
    assert_found(outcome, verdict)
    assert outcome.stdout == "customised\ntrained\n"


def test_every_python_sees_the_plain_environment_and_path(workspace):
    workspace.environment["PYTHONPATH"] = "first::second"
    source = """
        import os, subprocess, sys
        print(sorted(os.environ.items()), sys.path, flush=True)
        if not sys.argv[1:]:
            subprocess.run([sys.executable, __file__, "child"])
            subprocess.run([sys.executable, __file__, "child"], env={"A": "b=c"})
            os.environ["PYTHONPATH"] = "third"
            subprocess.run([sys.executable, __file__, "child"])
            os.waitpid(os.posix_spawn(sys.executable, [sys.executable, __file__, "child"], os.environ), 0)
    """
    command = [sys.executable, workspace.write(source)]
    plain = workspace.finish(workspace.start(*command)).stdout
    assert workspace.run("--", *command).stdout == plain == workspace.run(command[1]).stdout


def test_a_helper_that_repeats_nothing_loads_no_agent(workspace):
    helper = "import json, sys; print('unleak.agent.loop_agent' in sys.modules)"
    outcome = workspace.run(
        workspace.write(f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {helper!r}])")
    )
    assert (outcome.stdout, len(outcome.report["processes"])) == ("False\n", 1)


def test_status_and_signals_are_the_commands(workspace):
    assert workspace.run("--", "bash", "-c", "exit 7").status == 7
    outcome = workspace.run("--", "bash", "-c", "kill -TERM $$")
    assert outcome.status == -signal.SIGTERM and "unleak native -- bash" in outcome.report["reason"]


def test_what_ran_as_a_script_still_does(workspace):
    for name in ("train.py", "train"):
        executable(workspace, name, "#!/no/such/python\nprint('as a script')")
        assert workspace.run("--", name).stdout == "as a script\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "no-such-command"], "no such file or command"),
        (["--", "./plain.sh"], "it is not executable"),
        (["--", "./broken.sh"], "No such file or directory"),
        (["bash", "plain.sh"], "Put `--` before a command"),
        (["--seconds", "0", "--", "true"], "above 0"),
        (["--folder", "plain.sh", "--", "true"], "cannot write the report to plain.sh"),
    ],
)
def test_a_command_that_cannot_run(workspace, arguments, cause):
    workspace.write("#!/bin/bash\n", "plain.sh")
    executable(workspace, "broken.sh", "#!/no/such/shell\n")
    outcome = workspace.run(*arguments)
    assert outcome.status == 2 and cause in outcome.stderr


def test_a_process_that_grows_unseen_is_not_clean(workspace):
    hidden = "import time\nkept = []\nfor step in range(150):\n    kept.append(b'x' * 1_000_000); time.sleep(0.02)"
    source = f"""
        import subprocess, sys, time
        child = subprocess.Popen([sys.executable, "-I", "-c", {hidden!r}])
        while child.poll() is None:
            model(batch()); time.sleep(0.02)
    """
    outcome = workspace.diagnose(source)
    assert (outcome.verdict, outcome.finding["kind"]) == ("growth", "child-growth"), outcome.stderr


@pytest.mark.parametrize(
    ("launcher", "verdict"),
    [("torchrun", "leak"), ("torchrun", "clean"), ("accelerate", "growth"), ("accelerate", "clean")],
)
def test_launchers(workspace, port, launcher, verdict):
    options = {
        "torchrun": ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"],
        "accelerate": ["launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"],
    }
    outcome = workspace.run("--", launcher, *options[launcher], ranks(workspace, verdict, launcher == "torchrun"))
    assert_found(outcome, verdict)
    assert outcome.stdout.count("rank") == 2
    assert verdict == "clean" or "In rank 1, but not in rank 0." in outcome.stderr


@GRAPH_TWINS
def test_pytest(workspace, cure, verdict):
    source = (
        f"def test_it():\n    kept = []\n    for step in range(30):\n        kept.append(model(batch()).sum(){cure})\n"
    )
    outcome = workspace.run("--", "pytest", "-q", workspace.write(source, "test_it.py", TORCH))
    assert_found(outcome, verdict)
    assert "1 passed" in outcome.stdout
    assert "pluggy" not in outcome.stderr  # its loops over hooks are no steps, and would fill the copies' budget


@GRAPH_TWINS
def test_pytest_with_a_leak_from_each_test_to_the_next(workspace, cure, verdict):
    source = f"""
        import pytest
        kept = []
        @pytest.mark.parametrize("seed", range(30))
        def test_it(seed):
            kept.append(model(batch()).sum(){cure})
    """
    assert_found(workspace.run("--", "pytest", "-q", workspace.write(source, "test_it.py", TORCH)), verdict)


@GRAPH_TWINS
def test_a_hydra_sweep(workspace, cure, verdict):
    source = f"""
        import hydra
        kept = []
        @hydra.main(version_base=None)
        def main(settings):
            for step in range(settings.steps):
                loss = model(batch()).sum()
            kept.append(loss{cure})
        main()
    """
    sweep = ["--multirun", "+steps=15", "+seed=range(6)"]
    assert_found(workspace.run("--", "python", workspace.write(source, prelude=TORCH), *sweep), verdict)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def requests(port, paths, clients=4):
    """Returns once each has been answered."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    wait_until(lambda: is_listening(port))
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda path: opener.open(f"http://127.0.0.1:{port}/{path}").read(), paths))


@GRAPH_TWINS
@pytest.mark.parametrize(("define", "ending"), [("async def", signal.SIGINT), ("def", signal.SIGTERM)])
def test_a_fastapi_route(workspace, port, define, ending, cure, verdict):
    source = f"""
        from fastapi import FastAPI
        api, kept = FastAPI(), []
        @api.get("/predict")
        {define} predict():
            score = model(batch()).sum()
            kept.append(score{cure})
            return score.item()
        @api.get("/health")
        {define} health():
            return "ok"
    """
    workspace.write(source, "app.py", TORCH)
    process = workspace.start_run("--", "uvicorn", "app:api", f"--port={port}", "--no-access-log")
    requests(port, ["predict", "predict", "predict", "health"] * 50)
    process.send_signal(ending)
    outcome = workspace.finish(process)
    assert outcome.verdict == verdict, outcome.stderr
    if verdict == "leak":
        assert outcome.finding["loop"]["function"] == "predict", outcome.stderr
        assert outcome.finding["bytes_per_step"] == pytest.approx(128 * 320 * 4, rel=0.2), outcome.stderr


@TWINS
def test_a_server_with_a_thread_for_each_request(workspace, port, stored, verdict):
    source = f"""
        import http.server
        kept, step = [], 0
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                kept.append({stored})
                self.send_response(204); self.end_headers()
        http.server.ThreadingHTTPServer(("127.0.0.1", {port}), Handler).serve_forever()
    """
    process = workspace.start_run(workspace.write(source))
    requests(port, [""] * 150)
    process.terminate()
    outcome = workspace.finish(process)
    assert outcome.verdict == verdict, outcome.stderr[-2_000:]
    assert verdict == "clean" or outcome.finding["bytes_per_step"] == pytest.approx(100_000, rel=0.2)


def merged(workspace):
    outcome = workspace.unleak("report", "shared")
    return outcome.status, " ".join(outcome.stdout.split())


@pytest.mark.parametrize(
    ("engine", "verdict"), [("torchrun", "growth"), ("torchrun", "clean"), ("slurm", "leak"), ("slurm", "clean")]
)
def test_two_machines_share_a_folder(workspace, port, engine, verdict):
    program, nodes = ranks(workspace, verdict, with_torch=engine == "slurm"), []
    for node in range(2):
        launcher = f"-- torchrun --nnodes=2 --node-rank={node} --master-addr=127.0.0.1 --master-port={port}".split()
        if engine == "slurm":
            workspace.environment |= {"SLURM_PROCID": str(node), "SLURM_STEP_NUM_TASKS": "2"}
            launcher = []
        nodes.append(workspace.start(*UNLEAK, "run", "--folder", "shared", *launcher, program))
    assert [workspace.finish(node).stdout for node in nodes] == ["rank 0\n", "rank 1\n"]
    status, text = merged(workspace)
    assert status == 3 * (verdict == "leak") and "still running" not in text
    assert ("Clean: rank 0-1" if verdict == "clean" else "In rank 1, but not in rank 0.") in text


def shared_verdicts(workspace):
    return [json.loads(path.read_text())["verdict"] for path in workspace.folder.glob("shared/*.json")]


def test_the_folder_can_be_read_while_the_job_runs_and_after_it_was_killed(workspace):
    source = "kept = []\nfor step in range(100):\n    kept.append(model(batch()))\ninput()"
    process = workspace.start(*UNLEAK, "run", "--folder", "shared", workspace.write(source, prelude=TORCH))
    wait_until(lambda: shared_verdicts(workspace) == ["leak"])
    assert "LEAK" in merged(workspace)[1]
    process.kill()
    workspace.finish(process)
    status, text = merged(workspace)
    assert status == 3 and "kept.append" in text and "still running" in text


# Ray takes long to start, so one cluster runs both twins. Its own environment gives the healthy task its own process.
RAY = """
    import os, ray, sys, time
    environment = {"worker_process_setup_hook": "unleak.watch_process", "env_vars": {"UNLEAK_FOLDER": os.path.abspath("shared")}}
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8, runtime_env=environment)
    @ray.remote(num_cpus=0)
    class Counter:
        def __init__(self):
            self.kept = []
        def count(self, step, grows):
            self.kept.append(bytes(100_000) if grows else step)
    @ray.remote
    def task(step, grows):
        import store
        store.kept.append(bytes(100_000) if grows else step)
    twin = task.options(runtime_env={"env_vars": {"TWIN": "1"}})
    calls = [(Counter.remote(), task, True), (Counter.remote(), twin, False)]
    for step in range(80):
        ray.get([call.remote(step, grows) for counter, function, grows in calls for call in (counter.count, function)])
        time.sleep(0.02)
    print("done", flush=True)
    sys.stdin.read()
"""


def test_rays_tasks_and_actors(workspace):
    # Ray stays on the loopback address. Without this file it would ask the clouds' metadata servers where it runs.
    workspace.write("{}", "ray_bootstrap_config.yaml")
    workspace.environment["HOME"] = str(workspace.folder)
    workspace.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    workspace.write("kept = []", "store.py")
    process = workspace.start(sys.executable, workspace.write(RAY), stderr=subprocess.DEVNULL)
    try:
        assert "done\n" in iter(process.stdout.readline, "")
        wait_until(lambda: all(shared_verdicts(workspace).count(verdict) >= 2 for verdict in ("growth", "clean")))
        text = merged(workspace)[1]
    finally:
        workspace.finish(process)
    assert "self.kept.append" in text and "store.kept.append" in text
    assert [shared_verdicts(workspace).count(verdict) for verdict in ("growth", "clean")] == [2, 2]
