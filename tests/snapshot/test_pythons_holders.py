"""Holders that the interpreter and the standard library keep. Each healthy twin is the program with the advice applied."""

import sys

import pytest
from conftest import TORCH
from support.cases import Case, each

BLOCK = 256 * 128 * 4
PLAIN = """\
def block():
    return bytearray(131_072)
"""
JOB = """\
class Job:
    def __init__(self):
        self.data = block()
    def close(self, *_):
        pass
"""

CASES = [
    Case(
        "an exit handler for each object",
        """
        import atexit
        for step in range(30):
            job = Job()
            atexit.register(job.close)
            job.close()  ## atexit.unregister(job.close)
        """,
        "exit-handlers", "atexit", BLOCK, "atexit.unregister", "atexit.register", prelude=PLAIN + JOB,
    ),
    Case(
        "the arguments of exit handlers",
        """
        import atexit
        for step in range(70):
            data = block()
            atexit.register(len, data)  ## len(data)
        """,
        "exit-handlers", "atexit", BLOCK, prelude=PLAIN,
    ),
    Case(
        "a finalizer that has its own object",
        """
        import weakref
        for step in range(30):
            job = Job()
            weakref.finalize(job, job.close)  ## weakref.finalize(job, len, "")
        """,
        "kept-referent", "_registry", BLOCK, "no bound method", library="weakref", prelude=PLAIN + JOB,
    ),
    Case(
        "finalizers of a live object, after many of a library that have their own objects",
        """
        import weakref
        for older in [Job() for _ in range(1_000)]:
            weakref.finalize(older, older.close)
        for step in range(30):
            loss = model(batch()).sum()
            weakref.finalize(model, id, loss)  ## id(loss)
        """,
        "kept-graph", "_registry", None, library="weakref", prelude=TORCH + PLAIN.replace("131_072", "8") + JOB,
    ),
    Case(
        "a weak dictionary whose values lead to their keys",
        """
        import weakref
        closers = weakref.WeakKeyDictionary()
        for step in range(30):
            job = Job()
            closers[job] = job.close  ## closers[job] = Job.close
        """,
        "kept-referent", "closers", BLOCK, "does not lead back to the Job", library="weakref", prelude=PLAIN + JOB,
    ),
    Case(
        "weak references to parents, which are harmless",
        """
        import weakref
        jobs = []
        for step in range(30):
            job = Job()
            job.itself = weakref.ref(job, id)
            jobs.append(job)  ## jobs[:] = [job]
        """,
        "stored-data", "jobs", BLOCK, prelude=PLAIN + JOB,
    ),
    Case(
        "a thread that waits for a consumer that has left",
        """
        import queue, threading
        def prefetch():
            ready, stop = queue.Queue(maxsize=1), threading.Event()
            def produce():
                while not stop.is_set():
                    ready.put(block())
            worker = threading.Thread(target=produce, daemon=True)
            worker.start()
            return ready, stop, worker
        def finish(ready, stop, worker):
            stop.set()
            while worker.is_alive():
                ready.empty() or ready.get()
                worker.join(0.001)
        for step in range(30):
            ready, stop, worker = prefetch()
            while not ready.not_full._waiters:
                stop.wait(0.001)
            len(ready.queue)  ## finish(ready, stop, worker)
        """,
        "stranded-thread", "<threads>", 2 * BLOCK, "threading.Event", "worker.start()", prelude=PLAIN,
    ),
    Case(
        "a timer for each object",
        """
        import threading
        for step in range(30):
            timer = threading.Timer(1000, Job().close)
            timer.daemon = True
            timer.start()
            timer.is_alive()  ## timer.cancel(), timer.join()
        """,
        "stranded-thread", ".function", BLOCK, "`cancel()`", "timer.start()", prelude=PLAIN + JOB,
    ),
    Case(
        "an attribute of a thread-local",
        """
        import threading
        state = threading.local()
        state.seen = []
        for step in range(30):
            state.seen.append(block())  ## state.seen[:] = [block()]
        """,
        "stored-data", "state.seen", BLOCK, prelude=PLAIN,
    ),
    Case(
        "the value of a context variable",
        """
        import contextvars
        spans = contextvars.ContextVar("spans")
        spans.set([])
        for step in range(30):
            spans.get().append(block())  ## spans.set([block()])
        """,
        "stored-data", "spans.get()", BLOCK, prelude=PLAIN,
    ),
    Case(
        "signal handlers that each call the one before",
        """
        import signal
        def guard(data):
            before = signal.getsignal(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, lambda *_: (data, before))  ## signal.signal(signal.SIGUSR1, lambda *_: data)
        for step in range(30):
            guard(block())
        """,
        "piled-hooks", "signal.getsignal(SIGUSR1)", BLOCK, prelude=PLAIN,
    ),
    Case(
        "a list that only the interpreter has",
        """
        import os
        os.register_at_fork(before=int)
        for step in range(30):
            job = Job()
            os.register_at_fork(before=job.close)  ## job.close()
        """,
        "piled-hooks", "<list>", BLOCK, prelude=PLAIN + JOB,
    ),
    Case(
        "tasks that sleep",
        """
        import asyncio
        async def expire(data):
            await asyncio.sleep(1000)
        async def main():
            for step in range(30):
                task = asyncio.create_task(expire(block()))
                await asyncio.sleep(0)
                task.done()  ## task.cancel()
        asyncio.run(main())
        """,
        "stored-exception", "_scheduled", BLOCK, ".cancel()", "create_task", library="asyncio", prelude=PLAIN,
    ),
    Case(
        "a logging handler for each run",
        """
        import logging
        for step in range(30):
            handler = logging.NullHandler()
            handler.job = Job()
            logging.getLogger("study").addHandler(handler)
            handler.close()  ## logging.getLogger("study").removeHandler(handler)
        """,
        "stored-data", "handlers", BLOCK, "removeHandler", "addHandler", library="logging", prelude=PLAIN + JOB,
    ),
    Case(
        "a library's holder that a collection moves among the young",
        """
        import gc, logging
        for step in range(60):
            handler = logging.NullHandler()
            handler.job = Job()
            logging.getLogger("study").addHandler(handler)
            handler.close()  ## logging.getLogger("study").removeHandler(handler)
            step in (13, 35) and gc.collect()
        """,
        "stored-data", "handlers", None, "removeHandler", "addHandler", library="logging", prelude=PLAIN + JOB,
    ),
    Case(
        "the calls of a mock",
        """
        from unittest import mock
        logger = mock.Mock()
        for step in range(30):
            logger(block())
            pass  ## logger.reset_mock()
        """,
        "stored-data", "logger", BLOCK, "`logger.reset_mock()`", "logger(block())", library="unittest", prelude=PLAIN,
    ),
    Case(
        "an object with a method that empties it",
        """
        class Meter:
            def __init__(self):
                self.values = []
            def update(self, value):
                self.values.append(value)
            def start_over(self):
                self.values = []
        meter = Meter()
        for step in range(30):
            meter.update(block())
            pass  ## meter.start_over()
        """,
        "stored-data", "meter.values", BLOCK, "`meter.start_over()`", "self.values.append", prelude=PLAIN,
    ),
    Case(
        "the object field of a structured array",
        """
        import numpy as np
        table = np.zeros(1, dtype=[("step", int), ("inner", [("log", object)])])
        log = table["inner"]["log"][0] = []
        del log
        for step in range(30):
            table["inner"]["log"][0].append(block())  ## table["inner"]["log"][0] = [block()]
        """,
        "stored-data", "table", BLOCK, prelude=PLAIN,
    ),
]  # fmt: skip


@each(CASES)
def test_leak(workspace, case):
    case.check_leak(workspace)


@each(CASES)
def test_healthy_twin(workspace, case):
    case.check_twin(workspace)


def test_the_meter_finds_the_line_of_native_growth_among_larger_passing_rises(workspace):
    outcome = workspace.diagnose(
        """
        import ctypes
        libc = ctypes.CDLL(None)
        for step in range(40):
            first = bytearray(3_000_000)
            libc.malloc(100_000)
            second = bytearray(700_000)
            del first, second
        """,
        prelude="",
    )
    assert (outcome.finding["kind"], outcome.finding["blame"]["source"]) == ("native-growth", "libc.malloc(100_000)")


@pytest.mark.parametrize("leaked", [0, 20_000])
def test_working_off_a_queue_of_small_objects_is_no_native_growth_and_hides_none(workspace, leaked):
    source = f"""
        import ctypes, json
        libc, jobs = ctypes.CDLL(None), json.loads(json.dumps([[[0.5, "ab"]] * 60] * 100))
        while jobs:
            job = jobs.pop()
            model(batch()).sum().backward()
            libc.malloc({leaked})
    """
    outcome = workspace.diagnose(source)
    assert [finding["kind"] for finding in outcome.report["findings"]] == ["native-growth"] * bool(leaked)
    assert outcome.verdict == ("leak" if leaked else "clean"), outcome.stderr
    assert not leaked or outcome.finding["bytes_per_step"] == pytest.approx(leaked, rel=0.2)


# A tuple is resized at its 11th item, and from then on is among the young objects. Short loops end just after that jump.
@pytest.mark.parametrize(("container", "steps"), [("tuple", 13), ("tuple", 16), ("tuple", 60), ("list", 60)])
def test_a_container_that_the_interpreter_is_still_filling(workspace, container, steps):
    source = f"losses = {container}(model(batch()).sum(){{}} for _ in range({steps}))"
    outcome = workspace.diagnose(source.format(""))
    (finding,) = outcome.report["findings"]
    assert finding["blame"], outcome.stderr
    assert (finding["kind"], finding["blame"]["source"]) == ("kept-graph", source.format("")), outcome.stderr
    assert finding["bytes_per_step"] == pytest.approx(128 * (64 + 256) * 4, rel=0.2), outcome.stderr
    filled = "list" if sys.version_info >= (3, 14) else container  # it makes the tuple only at the end
    assert finding["chain"][0]["object"] == filled and "torch.no_grad()" in finding["fix"], outcome.stderr
    assert workspace.diagnose(source.format(".item()")).verdict == "clean"


def test_a_recursion_that_never_returns(workspace):
    source = """
        import unleak
        def train(epoch):
            data = block()
            unleak.step()
            {}
            return epoch < 40 and train(epoch + 1)
        train(0)
    """
    outcome = workspace.diagnose(source.format("pass"), prelude=PLAIN)
    assert "train(epoch + 1)" in outcome.finding["blame"]["source"], outcome.stderr
    assert workspace.diagnose(source.format("del data"), prelude=PLAIN).verdict == "clean"


def test_a_short_thread_for_each_step_leaves_nothing_of_unleaks_behind(workspace):
    source = """
        import threading
        def work():
            for _ in range(3):
                model(batch()).sum().backward()
        for step in range(60):
            worker = threading.Thread(target=work)
            worker.start()
            worker.join()
    """
    outcome = workspace.diagnose(source)
    assert outcome.report["findings"] == [], outcome.stderr


def test_a_method_that_clears_one_item_is_not_said_to_empty_the_holder(workspace):
    source = """
        import collections
        scopes = collections.ChainMap()
        for step in range(30):
            scopes = scopes.new_child({step: block()})
    """
    outcome = workspace.diagnose(source, prelude=PLAIN)
    assert outcome.path.startswith("scopes.maps") and "clear()" not in outcome.finding["fix"], outcome.stderr
    assert (
        workspace.diagnose(source.replace("scopes.new_child", "collections.ChainMap"), prelude=PLAIN).verdict == "clean"
    )


def test_a_method_that_hands_the_contents_over_is_no_cure(workspace):
    """`pop_all` returns the pending callbacks. With its result dropped, none of them would ever run."""
    source = """
        import contextlib
        with contextlib.ExitStack() as later:
            for step in range(30):
                later.callback(len, block())
    """
    outcome = workspace.diagnose(source, prelude=PLAIN)
    assert outcome.path.startswith("later._exit_callbacks"), outcome.stderr
    assert "pop_all" not in outcome.finding["fix"] + str(outcome.finding["edits"]), outcome.stderr
    assert workspace.diagnose(source.replace("later.callback(len, ", "len("), prelude=PLAIN).verdict == "clean"
