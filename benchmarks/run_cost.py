"""What `unleak run` costs, beside plain Python and memray in one interleaved run.

python benchmarks/run_cost.py [--steps N] [--rounds N] [PROGRAM...]

With programs, it gives the seconds that `unleak run` adds to each. Without, it times a healthy loop.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOOP = Path(__file__).with_name("healthy_loop.py")
UNLEAK = ["-m", "unleak", "run"]


def run(*arguments):
    started = time.perf_counter()
    output = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True).stdout
    return output, time.perf_counter() - started


def time_loop(steps, rounds):
    with tempfile.TemporaryDirectory() as folder:
        tools = {"python": [], "unleak": UNLEAK, "memray": ["-m", "memray", "run", "-qf", "-o", f"{folder}/out"]}
        results = {name: [] for name in tools}
        for _ in range(rounds):
            for name in random.sample(list(tools), len(tools)):
                results[name].append(json.loads(run(*tools[name], LOOP, steps)[0]))
    plain = [result["seconds"] for result in results["python"]]
    print(f"{steps:,} steps of {1e3 * statistics.median(plain) / steps:.2f} ms, median of {rounds} rounds")
    for name, runs in results.items():
        ratios = [result["seconds"] / base for result, base in zip(runs, plain, strict=True)]
        longest, peak = (statistics.median(result[key] for result in runs) for key in ("longest", "peak"))
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        details = f"longest step {1e3 * longest:.0f} ms  peak {peak / 1e6:.0f} MB"
        print(f"{name:8} {statistics.median(ratios):.3f}x {spread}  {details}")


def time_programs(programs, rounds):
    added = []
    for program in programs:
        added.append(statistics.median(run(*UNLEAK, program)[1] - run(program)[1] for _ in range(rounds)))
        print(f"{program.name:40} {added[-1]:+.2f} s", flush=True)
    print(f"median {statistics.median(added):+.2f} s, most {max(added):+.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("programs", nargs="*", type=Path)
    options = parser.parse_args()
    random.seed(0)
    if options.programs:
        time_programs(options.programs, options.rounds)
    else:
        time_loop(options.steps, options.rounds)
