"""What `unleak run` costs, beside plain Python, memray and scalene in one interleaved run.

python benchmarks/run_cost.py [--seconds N] [--rounds N] [--only PART...] [--tools TOOL...]
python benchmarks/run_cost.py --programs FILE...    the seconds added to each, and how much of its leak is proved
"""

import argparse
import atexit
import contextlib
import json
import os
import random
import re
import resource
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
FOLDER = tempfile.TemporaryDirectory()
REPORT = Path(FOLDER.name, "report.json")
TURN_SECONDS = 0.1
METER_SECONDS_BEFORE_LOOP, METER_SECONDS = 0.5, 0.05
# For large_heap.py: the kind of data, the number of its objects, and where the leak is.
HEAPS = [
    "dicts 0 beside",
    "nodes 100000 beside",
    *(f"{data} {objects} beside" for objects in (10**6, 10**7) for data in ("dicts", "tuples", "instances", "words")),
    *(f"dicts {objects} {leak}" for objects in (10**6, 10**7) for leak in ("none", "appended", "tensors", "arrays")),
    *(f"loaded {objects} beside" for objects in (10**6, 10**7)),
]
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


def family_bytes():
    """The anonymous memory of all descendants, in which a page that several share counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            found = re.search(r"Pss_Anon: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
            total += 1024 * int(found[1]) if found else 0
    return total


def peak_bytes(*words):
    """Metering slows the program, so this is a run of its own. All is stopped for each reading: one that a fork or
    an exit overlapped would count shared pages twice.
    """
    peak, pipes = 0, {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command(*words), start_new_session=True, **pipes)
    try:
        while process.poll() is None:
            os.killpg(process.pid, signal.SIGSTOP)
            if (reading := family_bytes()) > peak:
                peak = max(peak, min(reading, family_bytes()))
            os.killpg(process.pid, signal.SIGCONT)
            select.select([process.stdout], [], [], METER_SECONDS_BEFORE_LOOP)  # it prints as its loop starts
            time.sleep(METER_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return peak


def processor_seconds():
    """Of all descendants that have ended. Those whose parent had ended before them are not counted."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def costs(*words):
    """Its seconds in all and from the start of its loop, its processor seconds and its peak bytes."""
    peak, before = peak_bytes(*words), processor_seconds()
    loop_started, seconds = run(*words)
    return seconds, time.monotonic() - float(loop_started), processor_seconds() - before, peak


def findings():
    return [finding for finding in json.loads(REPORT.read_text())["findings"] if finding["severity"] != "note"]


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


def helpers(options):
    count, program = 100, Path(FOLDER.name, "helpers.py")
    program.write_text(
        "import subprocess, sys, time\nstarted = time.perf_counter()\n"
        f"for _ in range({count}):\n    subprocess.run([sys.executable, '-c', 'import json'])\n"
        "print(time.perf_counter() - started)"
    )
    for tool in ("python", "unleak"):
        seconds = min(float(run(tool, program)[0]) for _ in range(options.rounds))
        print(f"a helper under {tool}: {1e3 * seconds / count:.1f} ms")


def pause(options):
    print("longest step with 1 GB resident")
    for _ in range(options.rounds):
        plain, watched = (1e3 * loop(tool, "training", 2_000, 700)["longest"] for tool in ("python", "unleak"))
        print(f"  {watched:.0f} ms, and {plain:.0f} ms alone")


def heap(options):
    """The loop gets four snapshots. Once it has ended, they are walked on as many cores as there are."""
    print("added by unleak: seconds in all, from the loop on, of the processor; memory (the program's); lines found")
    for case in options.heaps:
        words, added, own, lines = (HERE / "large_heap.py", *case.split()), [], [], set()
        for _ in range(options.rounds):
            plain, watched = costs("python", *words), costs("unleak", *words)
            added.append([more - less for more, less in zip(watched, plain, strict=True)])
            own.append(plain[-1])
            lines.add(
                ", ".join(f["blame"]["source"].strip() if f["blame"] else f["kind"] for f in findings()) or "none"
            )
        *seconds, size = map(statistics.median, zip(*added, strict=True))
        memory = f"{size / 1e6:+5.0f} MB ({statistics.median(own) / 1e6:.0f} MB)"
        figures = " ".join(f"{figure:+5.1f} s" for figure in seconds) + f" {memory}"
        print(f"  {case:26} {figures:44} {' | '.join(sorted(lines))}", flush=True)


def trainer(options):
    """The program times `train()` itself, so imports and the walks after its end are left out of the ratio."""
    for variant in ("healthy", "leaky"):
        ratios, added, verdicts = [], [], set()
        for _ in range(options.rounds):
            order = random.sample(["python", "unleak"], 2)
            runs = {tool: run(tool, HERE / "hf_trainer.py", variant) for tool in order}
            plain, watched = (json.loads(runs[tool][0].splitlines()[-1])["seconds"] for tool in ("python", "unleak"))
            ratios.append(watched / plain)
            added.append(runs["unleak"][1] - runs["python"][1])
            verdicts.add(json.loads(REPORT.read_text())["verdict"])
        print(
            f"Trainer, {variant}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) of "
            f"{plain:.1f} s, {statistics.median(added):+.1f} s in all; {' or '.join(sorted(verdicts))}",
            flush=True,
        )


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
        for finding in findings()[:1]:
            held = dict(finding["history"]).get(finding["proved_step"])
            proved.append(finding["proved_bytes"] / held if held else 0)
            share = f"{proved[-1]:.0%} proved"
        print(f"{file.name:40} {added[-1]:+.2f} s  {share}", flush=True)
    print(f"median {statistics.median(added):+.2f} s, most {max(added):+.2f} s, {sum(a > 2 for a in added)} over 2 s")
    print(f"{sum(share >= 0.8 for share in proved)} of {len(proved)} leaks proved to 80% of their size")


PARTS = {
    "training": lambda options: slowdown("training", options),
    "python": lambda options: slowdown("python", options),
    "workers": lambda options: slowdown("workers", options),
    "new_workers": lambda options: slowdown("new_workers", options),
    "helpers": helpers,
    "pause": pause,
    "heap": heap,
    "trainer": trainer,
    "million": million,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=["unleak", "memray", "scalene"])
    parser.add_argument("--programs", nargs="+", type=Path)
    parser.add_argument("--heaps", nargs="+", default=HEAPS, metavar="'DATA OBJECTS LEAK'")
    options = parser.parse_args()
    random.seed(0)
    if options.programs:
        programs(options.programs, options.rounds)
    else:
        for part in options.only:
            PARTS[part](options)
