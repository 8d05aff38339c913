"""What `unleak run` costs, beside plain Python, memray and scalene in one interleaved run.

python benchmarks/run_cost.py [--seconds N] [--rounds N] [--only PART...]
python benchmarks/run_cost.py --programs FILE...    the seconds added to each, and how much of its leak is proved
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = tempfile.TemporaryDirectory()
REPORT = Path(FOLDER.name, "report.json")
TOOLS = {
    "python": [],
    "unleak": ["-m", "unleak", "run", "--json", REPORT],
    "memray": ["-m", "memray", "run", "-qf", "-o", f"{FOLDER.name}/memray"],
    "scalene": ["-m", "scalene", "run", "-o", f"{FOLDER.name}/scalene.json"],
}


def run(tool, program, *arguments):
    """Its output, its seconds, and the peak resident bytes of its largest process."""
    command = [sys.executable, *TOOLS[tool], program, *(["---"] if tool == "scalene" else []), *arguments]
    started = time.perf_counter()
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - started, usage.ru_maxrss * 1024


def loop(tool, *arguments):
    lines = run(tool, HERE / "healthy_loop.py", *arguments)[0].splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    if not results:
        print(f"  a run under {tool} gave no result", flush=True)
    return results[0] if results else {"seconds": math.nan}


def in_turns(rounds, tools, *arguments):
    results = {tool: [] for tool in tools}
    for _ in range(rounds):
        for tool in random.sample(list(tools), len(tools)):
            results[tool].append(loop(tool, *arguments))
    return results


def slowdown(kind, seconds, rounds):
    steps = round(2_000 * seconds / loop("python", kind, 2_000)["seconds"])
    os.environ["LOOP_SECONDS"] = str(1.5 * seconds)
    results = in_turns(rounds, TOOLS, kind, steps)
    del os.environ["LOOP_SECONDS"]
    plain = [result["seconds"] for result in results.pop("python")]
    print(f"{kind}: {steps:,} steps, which alone take {', '.join(f'{each:.1f}' for each in plain)} s")
    for tool, runs in results.items():
        ratios = [result["seconds"] / base for result, base in zip(runs, plain, strict=True)]
        print(f"  {tool:8} {statistics.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def pause(options):
    print("longest step with 1 GB resident")
    for tool, runs in in_turns(options.rounds, ["python", "unleak"], "training", 2_000, 700).items():
        print(f"  {tool:8} {[round(1e3 * result['longest']) for result in runs]} ms")


def heap(options):
    """The loop gets four snapshots, which are walked one after the other."""
    for objects in (1_000_000, 10_000_000):
        plain, watched = (run(tool, HERE / "large_heap.py", objects, objects // 10) for tool in ("python", "unleak"))
        (finding,) = json.loads(REPORT.read_text())["findings"]
        added, walks = watched[1] - plain[1], len(finding["history"])
        print(f"{objects:,} objects: {added:.1f} s added in all, {added / walks:.1f} s for each of {walks} snapshots,")
        print(f"  which takes {(watched[2] - plain[2]) / 1e6:.0f} MB more than the program's {plain[2] / 1e6:.0f} MB")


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
    "training": lambda options: slowdown("training", options.seconds, options.rounds),
    "python": lambda options: slowdown("python", options.seconds, options.rounds),
    "pause": pause,
    "heap": heap,
    "million": million,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--programs", nargs="+", type=Path)
    options = parser.parse_args()
    random.seed(0)
    if options.programs:
        programs(options.programs, options.rounds)
    else:
        for part in options.only:
            PARTS[part](options)
