"""Kills `unleak fix` at random moments, and checks every file afterwards: `python benchmarks/kill_soak.py [KILLS]`.

The job overwrites, appends, moves and removes at every step: in its folder, at an absolute path, in shared memory, and
through a shell. Each kill hits one of unleak's processes, or all of them and the job. With `--in-place` after the
count, the check must fail.
"""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

JOB = """
import glob, os, subprocess, sys, numpy as np
heads = []
for path in sorted(glob.glob("inbox/*.npy")):
    heads.append(np.load(path)[:2])
    os.rename(path, "current.npy"), os.remove("current.npy")
    for folder in (".", *sys.argv[1:]):
        np.save(f"{folder}/model.npy", heads)
    subprocess.run("echo step >> log.txt; chmod 600 log.txt", shell=True)
print(sum(heads))
"""


def contents(folders):
    paths = (path for folder in folders for path in (folder, *folder.rglob("*")))
    return {p: (p.stat().st_mode, p.stat().st_ctime_ns, p.is_file() and p.read_bytes()) for p in paths}


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(process, choose):
    """What was done, and the processes that there were."""
    family = [process, *process.children(recursive=True)]
    tracers = []
    for child in family[1:]:
        with contextlib.suppress(ProcessLookupError):
            tracers += [child] * (os.getsid(child.pid) == child.pid)
    how, victims, number = choose.choice(
        [
            ("SIGKILL to the supervisor", [process], signal.SIGKILL),
            ("SIGTERM to the supervisor", [process], signal.SIGTERM),
            ("SIGINT to the supervisor", [process], signal.SIGINT),
            ("SIGKILL to the tracer, then the supervisor", [*tracers, process], signal.SIGKILL),
            ("SIGKILL to all", choose.sample(family, len(family)), signal.SIGKILL),
        ]
    )
    for victim in victims:
        with contextlib.suppress(psutil.Error):
            victim.send_signal(number)
    return how, family


def main(kills, options):
    choose, counts, changed, survivors = random.Random(0), collections.Counter(), 0, 0
    with contextlib.ExitStack() as stack:
        places = (None, None, "/dev/shm", None)
        *folders, temporary = (Path(stack.enter_context(tempfile.TemporaryDirectory(dir=at))) for at in places)
        (folders[0] / "inbox").mkdir()
        for number in range(40):
            np.save(folders[0] / "inbox" / f"{number:02}.npy", np.full(50_000, number))
        for path, text in {folders[0] / "job.py": JOB, folders[0] / "log.txt": "earlier\n"}.items():
            path.write_text(text)
        for folder in folders:
            np.save(folder / "model.npy", np.ones(3))
        before, command = contents(folders), [sys.executable, "-m", "unleak", "fix", *options, "job.py", *folders[1:]]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        settings = {"cwd": folders[0], "env": os.environ | {"TMPDIR": str(temporary)}, **quiet}
        started = time.monotonic()
        subprocess.run(command, check=not options, **settings)
        length = time.monotonic() - started
        while counts.total() < kills:
            process = psutil.Popen(command, **settings)
            time.sleep(choose.uniform(0, length))
            if process.poll() is None:
                how, family = kill(process, choose)
                process.wait(60)
                deadline = time.monotonic() + 5
                while any(map(is_alive, family)) and time.monotonic() < deadline:
                    time.sleep(0.02)
                counts[how] += 1
                changed, survivors = changed + (contents(folders) != before), survivors + sum(map(is_alive, family))
        subprocess.run(command, **settings)
        left = len(os.listdir(temporary))
    print(*(f"{count:4} {how}" for how, count in counts.items()), sep="\n")
    print(f"A whole run takes {length:.1f} s. Files differed after {changed} of {kills} kills.")
    print(f"{survivors} processes survived, and {left} scratch folders were left after one more run.")
    return bool(changed or survivors)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100, sys.argv[2:]))
