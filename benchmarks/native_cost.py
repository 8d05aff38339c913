"""What `unleak native` costs: how fast it reads a recording, in how much memory, and how much it slows a program."""

import gzip
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from unleak.native import heaptrack, recording

ROUNDS = 3
BURN = [sys.executable, str(Path(__file__).parent.parent / "tests/native/programs/burn_training.py"), "50"]
TORCH = [sys.executable, "-c", "import torch"]


def record(command, file, raw_file):
    tool = heaptrack.find()
    recorder = heaptrack.Recorder(tool, file, raw_file)
    started = time.perf_counter()
    environment = tool.environment({"PYTHONMALLOC": "malloc"}, recorder.output)
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - started
    recorder.finish()
    return seconds


def reading_speed(name, command):
    with tempfile.TemporaryFile(buffering=0) as file, tempfile.TemporaryFile(buffering=0) as raw_file:
        seconds = record(command, file, raw_file)
        size, times = file.tell() + raw_file.tell(), []
        for _ in range(ROUNDS):
            file.seek(0)
            started = time.process_time()
            recorded = recording.read(file, seconds)
            times.append(time.process_time() - started)
    events = sum(interval.allocations + interval.frees for interval in recorded.intervals)
    print(
        f"{name}: {events / 1e6:.1f}M events, {len(recorded.stack_callers):,} stacks, {size / 1e6:.1f} MB on disk, "
        f"read at {events / statistics.median(times) / 1e6:.1f}M events per CPU second"
    )


def reading_memory(events, stacks=200):
    """A made-up recording, in which random stacks allocate and free for a minute."""
    generator = random.Random(0)
    with tempfile.TemporaryFile() as file:
        with gzip.open(file, "wt", 1) as text:
            text.write("v 10400 3\ni 1 0\n" + "".join(f"t 1 0\na 40 {stack + 1:x}\n" for stack in range(stacks)))
            for now in range(0, 60_000, 10):
                pairs = (generator.choices(range(stacks), k=2) for _ in range(events // 12_000))
                text.writelines(itertools.chain((f"+ {a:x}\n- {b:x}\n" for a, b in pairs), [f"c {now:x}\n"]))
        file.seek(0)
        tracemalloc.start()
        recording.read(file, 60)
        print(f"{events / 1e6:.0f}M events on {stacks} stacks: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()


def slowdown(name, command):
    def timed(arguments):
        started = time.perf_counter()
        subprocess.run(arguments, capture_output=True)
        return time.perf_counter() - started

    rounds = []
    with tempfile.NamedTemporaryFile() as report:
        for _ in range(ROUNDS):
            plain = timed(command)
            whole = timed([sys.executable, "-m", "unleak", "native", "--json", report.name, "--", *command])
            rounds.append((plain, json.loads(Path(report.name).read_text())["seconds"], whole))
    plain, recorded, whole = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {plain:.1f} s alone, {recorded:.1f} s while recorded, {whole:.1f} s until the report")


for name, command in (("Burn, 50 trainings", BURN), ("import torch", TORCH)):
    reading_speed(name, command)
    slowdown(name, command)
for events in (1_000_000, 4_000_000):
    reading_memory(events)
