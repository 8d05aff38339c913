"""Attaches to one training job again and again, at random moments, and compares its losses with a plain run's.

A quarter of the attaches are killed at a random moment.

python benchmarks/attach_soak.py [--attaches N]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

JOB = [sys.executable, str(Path(__file__).with_name("attach_job.py").resolve())]
KILL_CHANCE, SETTLING_SECONDS = 0.25, 15


def traces(job):
    is_traced = "TracerPid:\t0" not in Path(f"/proc/{job.pid}/status").read_text()
    return job.num_threads(), job.num_fds(), len(job.children()), is_traced


def attach_once(job, choose):
    """Its exit status."""
    command = [sys.executable, "-m", "unleak", "attach", "--seconds", f"{choose.uniform(0.1, 1.5):.2f}", str(job.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as attach:
        if choose.random() < KILL_CHANCE:
            time.sleep(choose.uniform(0.3, 2.5))
            attach.kill()
        said = attach.communicate()[1]
    if attach.returncode > 0:
        print(said, flush=True)
    return attach.returncode


def soak(job, attaches):
    choose, statuses, before, unclean = random.Random(0), Counter(), traces(job), 0
    for _ in range(attaches):
        time.sleep(choose.random() / 4)
        statuses[attach_once(job, choose)] += 1
        deadline = time.monotonic() + SETTLING_SECONDS
        while traces(job) != before and time.monotonic() < deadline:
            time.sleep(0.01)
        unclean += time.monotonic() >= deadline
    return statuses, unclean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attaches", type=int, default=200)
    attaches = parser.parse_args().attaches
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "losses").open("w") as losses, (folder / "errors").open("w") as errors:
            job = psutil.Popen(JOB, cwd=folder, stdout=losses, stderr=errors)
        while not (folder / "losses").stat().st_size:
            time.sleep(0.1)
        start = job.memory_info().rss
        try:
            statuses, unclean = soak(job, attaches)
            gain = job.memory_info().rss - start
        finally:
            (folder / "stop").touch()
            status, said = job.wait(), (folder / "errors").read_text()
            print(f"The job's status: {status}. Its stderr: {said or 'empty'}")
        attached = (folder / "losses").read_text().splitlines()
        (folder / "stop").unlink()
        plain = subprocess.check_output([*JOB, str(len(attached))], cwd=folder, text=True).splitlines()
    print(f"Statuses of {attaches} attaches: {dict(statuses)}. {unclean} left something behind.")
    print(f"{len(attached):,} losses, {'the same as' if attached == plain else 'DIFFERENT from'} the plain run's.")
    print(f"The job's resident memory rose by {gain / 1e6:.0f} MB.")
    return int(bool(status or said or unclean or attached != plain or max(statuses) > 0))


if __name__ == "__main__":
    sys.exit(main())
