"""`unleak peak` finds its steps wherever `unleak run` does, since both have the same tracer."""

import pytest
from conftest import Workspace
from support.peaks import MIB, found, measure

TRAIN = """
import threading, time
def step():
    optimizer.zero_grad()
    scores = model(inputs)
    loss = error(scores)
    loss.backward()
    optimizer.step()
def train():
    for n in range(50):
        step()
"""
IN_A_THREAD = {
    "that the main thread joins": "worker = threading.Thread(target=train)\nworker.start()\nworker.join()\nprint('saved')",
    "that outlives the main thread": "threading.Thread(target=train).start()",
    "that the main thread polls": (
        "worker = threading.Thread(target=train, daemon=True)\nworker.start()\n"
        "while worker.is_alive():\n    time.sleep(0.01)\nprint('saved')"
    ),
    "of a pool": (
        "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor(1) as pool:\n"
        "    for n in range(50):\n        pool.submit(step).result()\nprint('saved')"
    ),
}


@pytest.fixture(scope="module")
def in_the_main_thread(tmp_path_factory):
    return measure(Workspace(tmp_path_factory.mktemp("main")), TRAIN + "train()").report


@pytest.mark.parametrize("name", IN_A_THREAD)
def test_training_in_a_thread_has_the_peak_that_it_has_in_the_main_thread(workspace, in_the_main_thread, name):
    outcome = measure(workspace, TRAIN + IN_A_THREAD[name])
    assert outcome.report["peak"]["parts"] == in_the_main_thread["peak"]["parts"], outcome.stderr
    assert outcome.report["measured"].startswith("Steps 3 to 4")
    assert found(outcome) == [("dead-variable", "loss = error(scores)")]
    assert (outcome.stdout, outcome.report["limits"]) == ("", []) and outcome.stderr.lstrip().startswith("unleak: PEAK")


def test_a_thread_for_each_step_is_measured_and_owned_up_to(workspace, in_the_main_thread):
    source = "for n in range(50):\n    worker = threading.Thread(target=step)\n    worker.start()\n    worker.join()"
    outcome = measure(workspace, TRAIN + source)
    assert outcome.report["peak"]["bytes"] == in_the_main_thread["peak"]["bytes"], outcome.stderr
    assert [limit.partition(",")[0] for limit in outcome.report["limits"]] == ["The steps ran in several threads"]


def test_threads_that_load_and_poll_leave_the_main_thread_its_measurement(workspace, in_the_main_thread):
    source = """
import queue
ready = queue.Queue(1)
def load():
    while True:
        ready.put(0)
threading.Thread(target=load, daemon=True).start()
[ready.get() for _ in range(9)]
for n in range(50):
    ready.get()
    step()
"""
    outcome = measure(workspace, TRAIN + source)
    assert outcome.report["peak"]["parts"] == in_the_main_thread["peak"]["parts"], outcome.stderr
    assert outcome.report["limits"] == []


@pytest.mark.cold
def test_a_daemon_that_is_measured_when_the_program_ends_does_not_crash_it(workspace):
    source = """
has_stepped = threading.Event()
def serve():
    for n in range(3):
        model(inputs)
    has_stepped.set()
    threading.Event().wait()
threading.Thread(target=serve, daemon=True).start()
has_stepped.wait()
"""
    assert measure(workspace, TRAIN + source).report["measured"].startswith("Step 3 was measured")


def test_a_thread_that_never_hands_over_the_log_is_owned_up_to(workspace):
    source = """
from unleak.agent.peak import turns
turns._HANDOVER_SECONDS = 0
is_blocked, is_done = threading.Lock(), threading.Lock()
is_blocked.acquire(), is_done.acquire()
def work():
    is_blocked.acquire()
    try:
        train()
    finally:
        is_done.release()
threading.Thread(target=work).start()
is_blocked.release() or is_done.acquire()
"""
    outcome = measure(workspace, TRAIN + source)
    assert "Another thread was blocked" in outcome.report["limits"][0], outcome.stderr


RENDER = """
import threading, torch
def render(n):
    image = torch.ones(1 << 20)
    return len(image)
def work():
    for n in range(8):
        render(n)
"""
WITHOUT_A_MODEL = {
    "a loop in a thread": ("threading.Thread(target=work).start()", "program.py:6"),
    "a function that only `map` repeats": ("sum(map(render, range(8)))", "program.py:2"),
    "a loop around a comprehension": ("for n in range(8):\n    [render(n) for _ in range(9)]", "program.py:8"),
    "a library's loop": ("import driver\ndriver.drive(render)", "driver.py:2"),
}


@pytest.mark.parametrize("name", WITHOUT_A_MODEL)
def test_without_a_model_the_steps_are_those_of_run(workspace, name):
    source, place = WITHOUT_A_MODEL[name]
    workspace.install("driver", "def drive(step):\n    for n in range(8):\n        step(n)")
    outcome = measure(workspace, RENDER + source, prelude="")
    assert outcome.report["measured"].startswith("Steps 3 to 4") and place in outcome.report["measured"], outcome.stderr
    assert outcome.report["peak"]["bytes"] == pytest.approx(4 * MIB, rel=0.01)
