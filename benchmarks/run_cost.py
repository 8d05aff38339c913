"""What `unleak run` costs, beside plain Python, memray and scalene in one interleaved run.

python benchmarks/run_cost.py [--seconds N] [--rounds N] [--only PART...] [--tools TOOL...]
python benchmarks/run_cost.py --programs FILE...    the seconds added to each, and how much of its leak is proved
"""

import argparse
import atexit
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = tempfile.TemporaryDirectory()
REPORT = Path(FOLDER.name, "report.json")
TURN_SECONDS = 0.1
TOOLS = {
    "python": [],
    "python again": [],  # shows the noise that is left
    "unleak": ["-m", "unleak", "run", "--json", REPORT],
    "memray": ["-m", "memray", "run", "-qf", "-o", f"{FOLDER.name}/memray"],
    "scalene": ["-m", "scalene", "run", "-o", f"{FOLDER.name}/scalene.json"],
}


def command(tool, program, *arguments):
    return list(map(str, [sys.executable, *TOOLS[tool], program, *(["---"] if tool == "scalene" else []), *arguments]))


def run(*words):
    """Its output and its seconds."""
    started = time.perf_counter()
    output = subprocess.run(command(*words), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True).stdout
    return output, time.perf_counter() - started


def anonymous_bytes():
    return 1024 * int(re.search(r"AnonPages: +(\d+)", Path("/proc/meminfo").read_text())[1])


def weigh(*words):
    """Its seconds and its peak bytes. The whole machine is metered: no process's size shows the pages that a copy
    duplicates.
    """
    before = peak = anonymous_bytes()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, *words)
        while not wait([running], timeout=0.02).done:
            peak = max(peak, anonymous_bytes())
    return running.result()[1], peak - before


def loop(tool, *arguments):
    return json.loads(run(tool, HERE / "healthy_loop.py", *arguments)[0])


class Runner:
    """An endless loop under one tool, stopped with all its helpers except when it is its turn."""

    def __init__(self, tool, kind):
        self.seconds = 0.0
        self._counter = Path(FOLDER.name, f"{tool}.steps")
        self._counter.write_bytes(bytes(8))
        self._process = subprocess.Popen(
            command(tool, HERE / "healthy_loop.py", kind, 10**12),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"STEP_COUNTER": str(self._counter)},
            start_new_session=True,
        )
        if b"ready\n" not in self._process.stdout:
            sys.exit(f"the loop did not start under {tool}; the peers are in benchmarks/requirements.txt")
        atexit.register(self._kill)  # a stopped group would outlive an interrupted benchmark
        os.killpg(self._process.pid, signal.SIGSTOP)
        self._process.stdin.close()

    def take_turn(self):
        started = time.perf_counter()
        os.killpg(self._process.pid, signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        os.killpg(self._process.pid, signal.SIGSTOP)
        self.seconds += time.perf_counter() - started

    def finish(self):
        """The seconds that a step took."""
        if self._process.poll() is not None:
            sys.exit(f"the loop ended early under {self._process.args}")
        self._kill()
        return self.seconds / int.from_bytes(self._counter.read_bytes(), sys.byteorder)

    def _kill(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def slowdown(kind, options):
    """Short turns, because a shared machine's speed drifts by far more than the cost that is to be measured."""
    periods = {tool: [] for tool in ("python", "python again", *options.tools)}
    for _ in range(options.rounds):
        runners = {tool: Runner(tool, kind) for tool in periods}
        for _ in range(round(options.seconds / TURN_SECONDS)):
            for runner in random.sample(list(runners.values()), len(runners)):
                runner.take_turn()
        for tool, runner in runners.items():
            periods[tool].append(runner.finish())
    plain = periods.pop("python")
    print(f"{kind}: {options.seconds:g} s each, of steps that alone take {1e3 * statistics.median(plain):.2f} ms")
    for tool, runs in periods.items():
        ratios = [period / base for period, base in zip(runs, plain, strict=True)]
        print(f"  {tool:12} {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)


def pause(options):
    print("longest step with 1 GB resident")
    for _ in range(options.rounds):
        plain, watched = (1e3 * loop(tool, "training", 2_000, 700)["longest"] for tool in ("python", "unleak"))
        print(f"  {watched:.0f} ms, and {plain:.0f} ms alone")


def heap(options):
    """The loop gets four snapshots. Once it has ended, they are walked on as many cores as there are."""
    costs = {1_000_000: [], 10_000_000: []}
    for _ in range(options.rounds):
        for objects, rounds in costs.items():
            words = HERE / "large_heap.py", objects, objects // 10
            plain, watched = weigh("python", *words), weigh("unleak", *words)
            (_finding,) = json.loads(REPORT.read_text())["findings"]
            seconds, size = watched[0] - plain[0], watched[1] - plain[1]
            rounds.append((seconds, size))
            print(f"{objects:,} objects: +{seconds:.1f} s, +{size / 1e6:.0f} MB to {plain[1] / 1e6:.0f} MB", flush=True)
    small, large = ([statistics.median(column) for column in zip(*rounds, strict=True)] for rounds in costs.values())
    print(f"ten times the heap: {large[0] / small[0]:.1f}x the time, {large[1] / small[1]:.1f}x the memory")


def million(options):
    result = loop("unleak", "tiny", 1_000_000)
    program, supervisor = ((late - early) / 1e6 for early, late in zip(result["early"], result["late"], strict=True))
    print(f"from step 100,000 to 1,000,000: program {program:+.1f} MB, supervisor {supervisor:+.1f} MB")
    print(f"  the report has {REPORT.stat().st_size:,} bytes")


def programs(files, rounds):
    added, proved = [], []
    for file in files:
        added.append(statistics.median(run("unleak", file)[1] - run("python", file)[1] for _ in range(rounds)))
        share = ""
        for finding in [f for f in json.loads(REPORT.read_text())["findings"] if f["severity"] != "note"][:1]:
            held = dict(finding["history"]).get(finding["proved_step"])
            proved.append(finding["proved_bytes"] / held if held else 0)
            share = f"{proved[-1]:.0%} proved"
        print(f"{file.name:40} {added[-1]:+.2f} s  {share}", flush=True)
    print(f"median {statistics.median(added):+.2f} s, most {max(added):+.2f} s, {sum(a > 2 for a in added)} over 2 s")
    print(f"{sum(share >= 0.8 for share in proved)} of {len(proved)} leaks proved to 80% of their size")


PARTS = {
    "training": lambda options: slowdown("training", options),
    "python": lambda options: slowdown("python", options),
    "pause": pause,
    "heap": heap,
    "million": million,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["unleak", "memray", "scalene"])
    parser.add_argument("--programs", nargs="+", type=Path)
    options = parser.parse_args()
    random.seed(0)
    if options.programs:
        programs(options.programs, options.rounds)
    else:
        for part in options.only:
            PARTS[part](options)
