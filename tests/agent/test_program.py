"""The watched program behaves as it does under plain `python`, and the report comes however it ends."""

import os
import signal
import sys

import psutil
import pytest
from conftest import HAS_MONITORING, TORCH, WAIT_FOR_SNAPSHOTS

LEAK = """
kept = []
for step in range({steps}):
    kept.append(model(batch()).mean())
"""

SURROUNDINGS = """
import os, sys, threading
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()), sys.flags)
print(sorted(os.environ.items()), threading.enumerate()[1:], sys.stdin.read())
"""


def same_as_python(workspace, *arguments, stdin=""):
    plain, watched = workspace.python(*arguments, stdin=stdin), workspace.run(*arguments, stdin=stdin)
    assert watched.stdout == plain.stdout
    assert watched.stderr.partition("\nunleak: ")[0] == plain.stderr
    return plain, watched


@pytest.mark.parametrize("python_path", [None, "", "elsewhere"])
def test_surroundings_of_a_script(workspace, python_path):
    workspace.environment.pop("PYTHONPATH", None)
    if python_path is not None:
        workspace.environment["PYTHONPATH"] = python_path
    plain, _ = same_as_python(
        workspace, workspace.write(SURROUNDINGS, "in here/é.py"), "--json", "-m", "--", stdin="hi"
    )
    assert "'--json', '-m', '--'" in plain.stdout


def test_surroundings_of_a_module(workspace):
    workspace.write(SURROUNDINGS, "package/__main__.py")
    same_as_python(workspace, "-m", "package", "--strict")


def test_the_users_own_sitecustomize_still_runs(workspace):
    workspace.install("sitecustomize", "import builtins\nbuiltins.answer = 42")
    assert workspace.run(workspace.write("print(answer)")).stdout == "42\n"


def test_interpreter_options_are_passed_on(workspace):
    outcome = workspace.python("-O", "-m", "unleak", "run", workspace.write("print(__debug__)"))
    assert outcome.stdout == "False\n"


@pytest.mark.parametrize(
    "source", ["def f():\n    1 / 0\nf()", "def (", "import sys\nsys.exit('no')", "raise SystemExit(7)"]
)
def test_failures_look_the_same(workspace, source):
    plain, watched = same_as_python(workspace, workspace.write(source))
    assert watched.status == plain.status != 0


@pytest.mark.cold
def test_random_streams_results_and_lifetimes(workspace):
    source = """
        import random, weakref, numpy as np
        random.seed(1)
        np.random.seed(1)
        def train():
            for step in range(30):
                x = batch()
                loss = nn.functional.dropout(model(x)).square().mean() * random.random() * np.random.rand()
                loss.backward()
                gone = weakref.ref(x)
                del x
                print(loss.item().hex(), gone() is None)
        train()
    """
    plain, watched = same_as_python(workspace, workspace.write(source, prelude=TORCH))
    assert plain.stdout.count("True") == 30
    assert watched.verdict == "clean"


def test_none_of_the_programs_code_runs_in_a_snapshot(workspace):
    source = """
        import os, signal, threading
        def tell(*_):
            open("called", "w").close()
        class Meta(type):
            __hash__ = __eq__ = __getattr__ = tell
        class Hostile(list, metaclass=Meta):
            __repr__ = __len__ = __iter__ = __getattribute__ = __eq__ = __hash__ = __sizeof__ = __bool__ = tell
            __class__ = __dict__ = property(tell)
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *arguments, **keywords):
                tell()
        class Final:
            __del__ = tell
        local, ready = threading.local(), threading.Event()
        def hold():
            local.value = Final()
            ready.set()
            threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        ready.wait()
        os.register_at_fork(before=tell, after_in_child=tell, after_in_parent=tell)
        signal.signal(signal.SIGCHLD, tell)
        kept = []
        for step in range(30):
            kept.append((Hostile([model(batch()).mean()]), torch.Tensor._make_subclass(Watched, batch())))
        try:
            os.wait()
        except ChildProcessError:
            print("no children", flush=True)
        os._exit(0)
    """
    outcome = workspace.diagnose(source)
    assert (outcome.verdict, outcome.stdout) == ("leak", "no children\n")
    assert not (workspace.folder / "called").exists()


def test_the_programs_own_timer(workspace):
    source = """
        import signal
        def expire(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, expire)
        for attempt in range(25):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.004)
                while True:
                    batch().sum()
            except TimeoutError:
                print(attempt)
    """
    same_as_python(workspace, workspace.write(source, prelude=TORCH))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(workspace, method):
    outcome = workspace.diagnose(f"""
        if __name__ == "__main__":
            data = torch.arange(64.0 * 240).reshape(240, 64)
            loader = torch.utils.data.DataLoader(data, batch_size=8, num_workers=2, multiprocessing_context="{method}")
            kept = []
            for x in loader:
                kept.append(model(x.clone()).mean())
            print(len(kept))
    """)
    assert outcome.stdout == "30\n"
    assert outcome.finding["blame"]["source"].startswith("kept.append(")


def test_compiled_code_is_compiled_once(workspace):
    source = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(1)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        @torch.compile(backend=backend, fullgraph=True)
        def score(x):
            return model(x).tanh().mean()
        kept = []
        for step in range(30):
            kept.append(score(batch()))
        print(len(graphs), kept[-1].item())
    """
    _, watched = same_as_python(workspace, workspace.write(source, prelude=TORCH))
    assert watched.stdout.startswith("1 ")
    assert watched.finding["blame"]["source"] == "kept.append(score(batch()))"


@pytest.mark.parametrize("fork_works", [True, False])
def test_a_long_chain_is_freed_safely(workspace, fork_works):
    """Without a fork, the walk runs in the program's own process, and only the pins keep it from crashing."""
    source = f"""
        if not {fork_works}:
            from unleak.process import fork
            fork.prepare = lambda: None
        total = torch.zeros((), requires_grad=True)
        for _ in range({300_000 if fork_works else 70_000}):
            total = total + 1
        for step in range(12):
            model(batch())
        del total
        print("freed")
    """
    outcome = workspace.run(workspace.write(source, prelude=TORCH))
    assert (outcome.stdout, outcome.status) == ("freed\n", 3), outcome.stderr
    assert outcome.finding["kind"] == "growing-graph"
    assert any("could not be forked" in limit for limit in outcome.report["limits"]) != fork_works


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise MemoryError", 1), ("import os; os._exit(0)", 3), ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL)],
)
def test_the_report_comes_after_any_ending(workspace, ending, status):
    outcome = workspace.run(
        workspace.write(LEAK.format(steps=100) + f"    if step == 15:\n        {ending}", prelude=TORCH)
    )
    assert (outcome.status, outcome.verdict) == (status, "leak")
    assert "kept.append(" in outcome.stderr


@pytest.mark.parametrize("to_group", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_arrives_once(workspace, number, to_group):
    source = f"""
import signal, time
count = []
signal.signal({int(number)}, lambda *_: count.append(1))
{LEAK.format(steps=15)}
print("ready", flush=True)
while not count:
    time.sleep(0.01)
time.sleep(0.5)
print(len(count), flush=True)
signal.signal({int(number)}, signal.SIG_DFL)
signal.raise_signal({int(number)})
"""
    process = workspace.start_run(workspace.write(source, prelude=TORCH), start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    family = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if to_group else os.kill)(process.pid, number)
    outcome = workspace.finish(process)
    assert (outcome.stdout, outcome.status, outcome.verdict) == ("1\n", -number, "leak")
    assert not any(member.is_running() for member in family)


def test_an_ignored_signal_stays_ignored_until_the_program_wants_it(workspace):
    source = """
        import signal, time
        print(signal.signal(signal.SIGHUP, lambda *_: exit(5)) is signal.SIG_IGN, flush=True)
        time.sleep(100)
    """
    process = workspace.start("nohup", sys.executable, "-m", "unleak", "run", workspace.write(source))
    assert process.stdout.readline() == "True\n"
    process.send_signal(signal.SIGHUP)
    assert workspace.finish(process).status == 5


def test_a_leak_is_announced_while_the_program_runs(workspace):
    process = workspace.start_run(workspace.write(LEAK.format(steps=60) + "input()", prelude=TORCH))
    line = process.stderr.readline()
    assert line.startswith("unleak: LEAK at program.py:") and "kB per step" in line
    assert workspace.finish(process, "\n").status == 3


def test_stop_on_leak_lets_the_program_clean_up(workspace):
    source = """
        import time
        kept = []
        try:
            while True:
                kept.append(model(batch()).mean())
                time.sleep(0.01)
        finally:
            print("cleaned up")
    """
    outcome = workspace.diagnose(source, "--stop-on-leak")
    assert (outcome.status, outcome.stdout) == (3, "cleaned up\n")
    assert "--stop-on-leak" in outcome.report["ending"]


def test_stop_on_leak_spares_a_graph_that_backward_will_use(workspace):
    source = """
        for window in range(3):
            total = 0
            for step in range(100):
                total = total + model(batch()).mean()
            total.backward()
        wait_for_snapshots()
        print("finished")
    """
    outcome = workspace.diagnose(source, "--stop-on-leak", prelude=TORCH + WAIT_FOR_SNAPSHOTS)
    assert (outcome.status, outcome.stdout, outcome.verdict) == (0, "finished\n", "clean")


def test_an_error_in_the_agent_spares_the_program_and_is_never_clean(workspace):
    source = """
        from unleak.agent import pacer
        for step in range(40):
            model(batch())
            if step == 25:
                pacer.is_light = None
        print("finished")
    """
    outcome = workspace.run(workspace.write(source, prelude=TORCH))
    assert (outcome.status, outcome.stdout, outcome.verdict) == (0, "finished\n", "inconclusive")
    assert "error of its own: TypeError" in outcome.report["limits"][0]


def test_a_file_as_windows_saves_it(workspace):
    source = "# -*- coding: utf-8 -*-\n" + TORCH + LEAK.format(steps=15).replace("kept", "größen")
    (workspace.folder / "mein café.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    outcome = workspace.run("mein café.py")
    assert outcome.finding["blame"]["source"] == "größen.append(model(batch()).mean())"


def test_a_trace_function_of_the_program_gets_every_event(workspace):
    source = (
        "import sys\nlines = []\nsys.settrace(lambda *_: lines.append(1))" + LEAK.format(steps=30) + "print(len(lines))"
    )
    _, watched = same_as_python(workspace, workspace.write(source, prelude=TORCH))
    assert watched.verdict == ("leak" if HAS_MONITORING else "inconclusive")
    assert HAS_MONITORING or "debugger" in watched.report["limits"][0]


def test_importing_unleak_imports_no_framework(workspace):
    check = "import sys, unleak, unleak.cli.main; print({'torch', 'numpy', 'jax', 'warp', 'drjit'} & set(sys.modules))"
    assert workspace.finish(workspace.start(sys.executable, "-c", check)).stdout == "set()\n"
