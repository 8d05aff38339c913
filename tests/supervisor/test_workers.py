"""Leaks in other processes and threads than the main one, each beside its healthy twin."""

import pytest
from conftest import TORCH

WORK = """
kept = []
def work(index):
    loss = model(batch()).sum()
    kept.append(loss{cure})
    return index
"""
RATE = 128 * (64 + 256) * 4
DATASET = """
class Items(torch.utils.data.Dataset):
    def __len__(self): return 320
    def __getitem__(self, index):
        return work(index)
"""
LOADER = """
for epoch in range({epochs}):
    for x in torch.utils.data.DataLoader(Items(), 8, num_workers=2, multiprocessing_context="{method}"):
        model(batch()).sum().backward()
"""
POOL = """
import multiprocessing
with multiprocessing.get_context("{method}").Pool(2) as pool:
    pool.map(work, range(120), chunksize={chunk})
"""
# What is defined at the top, what runs, the function whose calls are the steps, and how the processes are named.
JOBS = {
    "forked workers": (DATASET, LOADER.format(epochs=1, method="fork"), "__getitem__", "DataLoader worker 0-1"),
    "spawned workers": (DATASET, LOADER.format(epochs=1, method="spawn"), "__getitem__", "DataLoader worker 0-1"),
    "new workers in each epoch": (DATASET, LOADER.format(epochs=2, method="fork"), "__getitem__", "0-1 (4 in all)"),
    "a pool": ("", POOL.format(method="fork", chunk=None), "work", "ForkPoolWorker-"),
    "a forkserver": ("", POOL.format(method="forkserver", chunk=1), "work", "ForkServerPoolWorker-"),
    "an executor": (
        "",
        "from concurrent.futures import ProcessPoolExecutor\nwith ProcessPoolExecutor(2) as pool:\n    list(pool.map(work, range(120)))",
        "work",
        "Process-",
    ),
    "joblib": (
        "",
        "import joblib, program\njoblib.Parallel(2)(joblib.delayed(program.work)(index) for index in range(120))",
        "work",
        "LokyProcess-",
    ),
    "torch.multiprocessing.spawn": (
        "def train(rank):\n    for step in range(40):\n        work(step)\n",
        "torch.multiprocessing.spawn(train, nprocs=2)",
        "",
        "SpawnProcess-1 to 2",
    ),
    "os.fork": (
        "",
        "import os\nif os.fork() == 0:\n    for step in range(40):\n        work(step)\n    os._exit(0)\nos.wait()",
        "",
        "",
    ),
    "exec": (
        "",
        "import os, sys\nif not sys.argv[1:]:\n    os.execve(sys.executable, [sys.executable, __file__, 'again'], {})\nfor step in range(40):\n    work(step)",
        "",
        "",
    ),
    "vectorised environments": (
        """
import gymnasium
class Game(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, **options): return 0, {}
    def step(self, action): return work(0), 0.0, False, False, {}
""",
        "games = gymnasium.vector.AsyncVectorEnv([Game] * 2)\ngames.reset()\nfor step in range(60):\n    games.step([0, 0])\ngames.close()",
        "",
        "Worker<AsyncVectorEnv>-0 to 1",
    ),
    "a thread pool": (
        "",
        # Its threads wait until all is submitted, or the list of futures would grow while they work.
        "import concurrent.futures, threading\nsubmitted = threading.Event()\n"
        "with concurrent.futures.ThreadPoolExecutor(4, initializer=submitted.wait) as pool:\n"
        "    results = pool.map(work, range(160))\n    submitted.set()\n    list(results)",
        "work",
        "",
    ),
    "a thread for each step": (
        "",
        "import threading\nfor step in range(60):\n    (thread := threading.Thread(target=work, args=[step])).start()\n    thread.join()",
        "work",
        "",
    ),
    "threads in one loop": (
        "def serve():\n    for step in range(40):\n        work(step)\n",
        "import threading\nfor thread in [threading.Thread(target=serve) for _ in range(4)]:\n    thread.start()",
        "",
        "",
    ),
    "asyncio tasks": (
        """
import asyncio
async def handle(index, turns):
    async with turns:
        await asyncio.sleep(0.001)
        work(index)
        await asyncio.sleep(0.001)
async def main():
    turns = asyncio.Semaphore(4)
    await asyncio.gather(*[handle(index, turns) for index in range(160)])
""",
        "asyncio.run(main())",
        "handle",
        "",
    ),
    "callbacks": (
        "import asyncio\nloop = asyncio.new_event_loop()\ndef again(count):\n    work(count)\n    loop.call_soon(*((again, count - 1) if count else (loop.stop,)))\n",
        "again(80)\nloop.run_forever()",
        "again",
        "",
    ),
}


def run(workspace, job, cure):
    top, main, *_ = JOBS[job]
    body = "".join(f"    {line}\n" for line in main.strip().splitlines())
    return workspace.run(workspace.write(f"{TORCH}{WORK.format(cure=cure)}{top}\nif __name__ == '__main__':\n{body}"))


@pytest.mark.parametrize("job", JOBS)
def test_a_leak_gets_its_line_rate_and_proof(workspace, job):
    outcome = run(workspace, job, "")
    assert outcome.status == 3, outcome.stderr
    finding, (*_, function, names) = outcome.finding, JOBS[job]
    assert (finding["kind"], finding["blame"]["source"]) == ("kept-graph", "kept.append(loss)"), outcome.stderr
    assert finding["bytes_per_step"] == pytest.approx(RATE, rel=0.2), outcome.stderr
    assert finding["loop"]["function"] == function and finding["proved_bytes"] > RATE, outcome.stderr
    assert finding["process"] in [process["name"] for process in outcome.report["processes"]]
    assert names in outcome.stderr and (not function or f"per call of `{function}`" in outcome.stderr)


@pytest.mark.parametrize("job", JOBS)
def test_its_twin_is_clean(workspace, job):
    outcome = run(workspace, job, ".item()")
    assert (outcome.status, outcome.verdict, outcome.report["limits"]) == (0, "clean", []), outcome.stderr


COLLECTING = """
from concurrent.futures import ThreadPoolExecutor
def collect(tasks):
    with ThreadPoolExecutor(1) as pool:
        return list(pool.submit(*task).result() for task in tasks)
"""


@pytest.mark.parametrize("cure", ["", ".item()"])
def test_a_holder_that_the_loops_of_two_threads_see_grow_is_one_finding(workspace, cure):
    workspace.install("collecting", COLLECTING)
    source = f"""
        import collecting, time
        def score(index):
            time.sleep(0.01)
            return model(batch()).sum(){cure}
        scores = collecting.collect((score, index) for index in range(120))
    """
    outcome = workspace.diagnose(source)
    assert outcome.verdict == ("clean" if cure else "leak"), outcome.stderr
    assert cure or outcome.finding["blame"]["source"] == "return model(batch()).sum()", outcome.stderr


DISPATCHING = """
import threading
class Dispatcher(threading.Thread):
    def __init__(self, work, late):
        super().__init__()
        self.work, self.late, self.waiting = work, late, []
    def run(self):
        for index in range(120):
            answer = self.work(index)
            if index % self.late == 0:
                self.waiting.append(answer)
def serve(work, late):
    (thread := Dispatcher(work, late)).start()
    thread.join()
"""


@pytest.mark.parametrize(
    ("cure", "late", "verdict"), [(".detach()", 10, "clean"), (".detach()", 1, "growth"), ("", 10, "leak")]
)
def test_a_few_plain_answers_in_a_librarys_thread_may_be_in_flight(workspace, cure, late, verdict):
    workspace.install("dispatching", DISPATCHING)
    source = f"""
        import dispatching, time
        def answer(index):
            time.sleep(0.01)
            return model[0](batch()){cure}
        dispatching.serve(answer, {late})
    """
    outcome = workspace.diagnose(source)
    assert outcome.verdict == verdict, outcome.stderr


FEEDS = {
    "a queue": "import queue\nwaiting = queue.Queue()\nadd, steps = waiting.put, range(30)\n",
    "an iterator": "class Loader:\n    def __init__(self):\n        self.ready, self.steps = [], iter(range(30))\n"
    "    def __iter__(self):\n        return self\n    def __next__(self):\n        return next(self.steps)\n"
    "steps = Loader()\nadd = steps.ready.append\n",
}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize(
    ("has_thread", "when", "verdict"),
    [
        (True, "step in (16, 28, 29)", "clean"),
        (True, "step % 4 == 0", "clean"),
        (True, "True", "growth"),
        (False, "step % 4 == 0", "growth"),
    ],
)
def test_a_few_batches_that_a_loader_has_read_ahead_are_in_flight(workspace, feed, has_thread, when, verdict):
    thread = "threading.Thread(target=threading.Event().wait, daemon=True).start()\n" * has_thread
    source = f"for step in steps:\n    time.sleep(0.01)\n    if {when}:\n        add(bytearray(1_000_000))"
    outcome = workspace.diagnose(source, prelude="import threading, time\n" + thread + FEEDS[feed])
    assert outcome.verdict == verdict, outcome.stderr


def test_tasks_that_wait_behind_a_slow_one_are_no_hooks(workspace):
    source = """
        import joblib, os, time
        def work(index):
            open(f"{index}.done", "w").close()
            while index == 0 and not os.path.exists("79.done"):
                time.sleep(0.01)
            time.sleep(0.02)
        joblib.Parallel(2, batch_size=1)(joblib.delayed(work)(index) for index in range(80))
    """
    outcome = workspace.diagnose(source, prelude="")
    assert outcome.status == 0, outcome.stderr


def test_a_worker_that_copies_its_parents_list_is_told_so_and_one_that_reads_an_array_is_not(workspace):
    """The worker with the array goes first. So when the other has its note, unleak has looked at both."""
    source = """
        import multiprocessing, numpy as np, pathlib, psutil, time
        class Texts(torch.utils.data.Dataset):
            def __init__(self, store):
                self.unused = list(map(str, range(900_000)))
                self.texts = store(list(map(b"%0100d".__mod__, range(600_000))))
            def __len__(self): return 100
            def __getitem__(self, index):
                return sum(map(len, self.texts[index * 6_000 : (index + 1) * 6_000 : 10]))
        def read(store):
            options = dict(num_workers=1, multiprocessing_context="fork", persistent_workers=True)
            for x in (loader := torch.utils.data.DataLoader(Texts(store), 4, **options)):
                model(batch())
            return loader
        def has_note():
            return "copied-pages" in "".join(map(pathlib.Path.read_text, pathlib.Path("shared").glob("*.json")))
        healthy = read(np.array)
        while psutil.Process(multiprocessing.active_children()[0].pid).children():  # its snapshots
            time.sleep(0.5)
        copying = read(list)
        while not has_note():
            time.sleep(0.5)
    """
    outcome = workspace.diagnose(source, "--folder", "shared")
    notes = [(finding["kind"], finding["chain"][0]["via"][-6:]) for finding in outcome.report["findings"]]
    assert (outcome.verdict, notes) == ("clean", [("copied-pages", ".texts")]), outcome.stderr
    assert "but nothing leaks" in " ".join(outcome.stderr.split())


def test_a_batch_that_fills_is_no_growth(workspace):
    outcome = workspace.diagnose(
        """
        data = torch.utils.data.TensorDataset(torch.randn(640, 64))
        class Noisy(torch.utils.data.Dataset):
            def __len__(self): return 640
            def __getitem__(self, index): return data[index][0] + torch.randn(100, 64)
        for x in torch.utils.data.DataLoader(Noisy(), 16, num_workers=2, multiprocessing_context="fork"):
            model(x).sum().backward()
        """
    )
    assert [process["verdict"] for process in outcome.report["processes"]] == ["clean"] * 3, outcome.stderr
