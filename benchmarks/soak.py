"""Runs seeded programs plainly and under unleak, whose own processes are killed at random, and compares the two.

python benchmarks/soak.py [--runs N] [--first SEED]
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil

PROGRAM = str(Path(__file__).with_name("soak_program.py").resolve())
LONGEST_SECONDS, SETTLING_SECONDS = 120, 2
KILL_CHANCE = 0.1  # for each of unleak's processes, at each look


def marked(mark):
    """The run's processes, also those that have lost their parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SOAK_RUN") == mark:
                found.append(process)
    return found


def is_unleaks(process):
    """A copy, the supervisor of `watch`, or the process that reports signals."""
    return Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n" or any(
        word == "unleak" or "unleak.supervisor" in word for word in process.cmdline()
    )


def kill_some(top, choose):
    """Not the top one, which stands for the program: a signal to it is meant for that."""
    killed = 0
    with contextlib.suppress(psutil.Error, OSError):
        for process in psutil.Process(top).children(recursive=True):
            # A new program has its parent's command line until its `exec`.
            if (
                time.time() - psutil.Process(top).create_time() > 0.3
                and is_unleaks(process)
                and choose.random() < KILL_CHANCE
            ):
                process.kill()
                killed += 1
    return killed


def run(arguments, choose=None):
    """What must be the same in both runs, and the number of kills."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as output:
        folder, mark, killed = Path(name), uuid.uuid4().hex, 0
        (folder / "tmp").mkdir()
        environment = os.environ | {"SOAK_RUN": mark, "TMPDIR": str(folder / "tmp")}
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=subprocess.DEVNULL
        )
        deadline = time.monotonic() + LONGEST_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            killed += kill_some(process.pid, choose) if choose else 0
            time.sleep(0.02)
        deadline = time.monotonic() + SETTLING_SECONDS
        while (left := marked(mark)) and time.monotonic() < deadline:
            time.sleep(0.05)
        psutil.wait_procs([leftover for leftover in left if not leftover.kill()], 5)
        output.seek(0)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return {"stdout": output.read(), "status": process.wait(), "files": files, "processes": len(left)}, killed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    counts = Counter()
    for seed in range(options.first, options.first + options.runs):
        choose, program = random.Random(f"driver {seed}"), [PROGRAM, str(seed)]
        way = choose.choice(["run", "run", "run", "watch"])
        arguments = [*program, way] if way == "watch" else ["-m", "unleak", "run", "--json", "report.json", *program]
        plain, _ = run(program)
        watched, killed = run(arguments, choose if choose.random() < 0.6 else None)
        verdict = (
            "" if way == "watch" else json.loads(watched["files"].pop("report.json", b"{}")).get("verdict", "lost")
        )
        if (verdict, plain["status"], watched["status"]) == ("leak", 0, 3):
            watched["status"] = 0
        differences = [name for name in plain if plain[name] != watched[name]] + ["report"] * (verdict == "lost")
        if differences:
            print(f"seed {seed} ({way}, {killed} killed) differs in: {', '.join(differences)}", flush=True)
        counts.update({"runs": 1, "different": bool(differences), "processes killed": killed, verdict or way: 1})
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))
    return bool(counts["different"])


if __name__ == "__main__":
    sys.exit(main())
