"""A program that `soak.py` runs. Its seed picks what each step does, and its output depends on nothing else."""

import contextlib
import fcntl
import multiprocessing
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

seed, is_watched = int(sys.argv[1]), "watch" in sys.argv
choose = random.Random(seed)
kept, cleanup = [], contextlib.ExitStack()


def square(number):
    return number * number


def thread_pool():
    pool = cleanup.enter_context(ThreadPoolExecutor(3))
    return lambda step: sum(pool.map(square, range(step)))


def producer_thread():
    items = queue.Queue(2)
    threading.Thread(target=lambda: [items.put(bytes(n % 999)) for n in range(10**6)], daemon=True).start()
    return lambda step: len(items.get())


def process_pool():
    pool = cleanup.enter_context(multiprocessing.get_context("fork").Pool(2))
    return lambda step: sum(pool.map(square, range(step)))


def fork():
    def work(step):
        if not (pid := os.fork()):
            os._exit(step % 5)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    return work


def command():
    return lambda step: subprocess.run(["wc", "-c"], input=bytes(step), capture_output=True).stdout


def own_signal():
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    return lambda step: signal.raise_signal(signal.SIGUSR1) or len(seen)


def timer():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
    cleanup.callback(signal.setitimer, signal.ITIMER_REAL, 0)
    return lambda step: time.sleep(0.002)


def locked_file():
    def work(step):
        with open("lock", "w") as lock, open("log", "a") as log:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return log.write(f"{step}\n")

    return work


def buffered_file():
    file = cleanup.enter_context(open("buffered", "w"))  # noqa: SIM115
    return lambda step: file.write(f"{step}\n")


def training():
    import torch

    torch.manual_seed(seed)
    torch.set_num_threads(1)
    model = torch.nn.Linear(64, 64)
    batches = iter(torch.utils.data.DataLoader(torch.randn(100, 64), num_workers=1, multiprocessing_context="fork"))

    def work(step):
        loss = model(next(batches)).square().sum()
        kept.append(loss if seed % 2 else loss.item())
        return loss.item()

    return work


parts = [thread_pool, producer_thread, fork, command, own_signal, timer, locked_file, buffered_file]
# A worker that is forked beside threads can hang under plain Python too, so those come first.
workers = [part for part, chance in ((process_pool, 0.3), (training, 0.2)) if choose.random() < chance]
works = [part() for part in workers + choose.sample(parts, choose.randint(2, 5))]
steps, size = range(choose.randint(30, 90)), choose.choice([0, 100_000])
if is_watched:
    import unleak

    steps = unleak.watch(steps)
with cleanup:
    for step in steps:
        print(step, [work(step) for work in works])
        kept.append(bytearray(size))
        time.sleep(0.003)

match choose.choice(["return", "return", "status", "error", "signal"]):
    case "status":
        sys.exit(7)
    case "error":
        raise ValueError(seed)
    case "signal":
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)
