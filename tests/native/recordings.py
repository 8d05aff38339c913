"""The event logs of real runs. To record them again: PYTHONPATH=tests python tests/native/recordings.py [NAME...]

The log of "burn 0.17" needs `pip install --no-deps --target .venv/newer-burn fsrs-rs-python==0.8.2`.
"""

import functools
import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from conftest import UNLEAK, Outcome
from support.native import EXTENSION, HOLDER_MODES, HOLDERS, SERVER, TRAINER, Builder
from support.reports import text

from unleak import event_log
from unleak.cli.outputs import exit_status
from unleak.native.events import NativeRun
from unleak.native.judge.assessment import judge

FOLDER = Path(__file__).with_name("logs")
CPP_LEAKS = ["map", "late", "threads-map", "sawtooth-leaking", "cycle", "expressions", "vector", "realloc"]
HEALTHY_CPP = [
    *("map-erased", "warm-up", "threads-map-erased", "sawtooth", "cycle-weak", "vector-cleared"),
    *("realloc-bounded", "jump", "cache", "slow-cache", "turnover", "munmap", "expressions-dropped"),
]
UNDECIDED_CPP = ["map 50", "very-late 1000", "mmap 500", "expressions 150", "map-erased 150", "expressions-pooled"]
HEALTHY_RUST = ["nodes-removed", "nodes-bounded", "table-cleared", "cycle-weak", "queue"]
_PYTHON = sys.executable
_SLOW_IMPORTS = """
import sys, time
sys.addaudithook(lambda event, _: event == "import" and time.sleep(0.004))
import numpy, rich.markdown, jinja2
"""
_IN_A_THREAD = (
    "import runpy, threading; threading.Thread(target=runpy.run_path, args=['src/extension_loop.py']).start()"
)
# The arguments of `unleak native`. A tuple stands for the program that is built from it.
COMMANDS = {
    **{f"trainer {mode}": [TRAINER, *mode.split()] for mode in CPP_LEAKS + UNDECIDED_CPP},
    **{f"trainer {mode}": [TRAINER, mode, "600"] for mode in HEALTHY_CPP},
    **{f"server {mode}": [SERVER, mode] for mode in ("nodes", "table", "cycle")},
    **{f"server {mode}": [SERVER, mode, "600"] for mode in HEALTHY_RUST},
    **{f"holders {kind} {modes[0]} fixed": [(*HOLDERS[kind], "-g"), *modes, "fixed"] for kind, *modes in HOLDER_MODES},
    "server nodes v0": [("server.rs", "-O", "-Csymbol-mangling-version=v0"), "nodes"],
    "stopped": ["--seconds", "1.5", TRAINER, "map", "1000000"],
    "script healthy": ["sh", "-c", 'for i in $(seq 40); do expr $i; done; "$1" map-erased', "-", TRAINER],
    "script two programs": ["sh", "-c", '"$1" map; "$2" queue 1500', "-", TRAINER, SERVER],
    "python healthy": [_PYTHON, "src/extension_loop.py"],
    "python list": [_PYTHON, "src/extension_loop.py", "list"],
    "python thread": [_PYTHON, "-c", _IN_A_THREAD, "buffer"],
    "python imports": [_PYTHON, "-c", _SLOW_IMPORTS],
    # The step clock counts only the pauses. If the work took far longer, the recording would seem to be cut short.
    "burn 0.17": ["env", f"PYTHONPATH={sys.prefix}/newer-burn", _PYTHON, "src/burn_training.py", "100", "0.2"],
}


def path(name):
    return FOLDER / f"{name.replace(' ', '-')}.log.gz"


@functools.cache
def recorded_run(name):
    [(_, run)] = event_log.read(path(name), [NativeRun])
    return run


def replayed(name, is_strict=False):
    report = judge(recorded_run(name))
    return Outcome(exit_status([report], is_strict, has_failed=False), "", text(report), json.loads(report.to_json()))


def _record(names):
    with tempfile.TemporaryDirectory() as folder:
        build = Builder(Path(folder))
        environment = os.environ | {"LD_PRELOAD": build.step_clock(), "PYTHONPATH": os.path.dirname(build(*EXTENSION))}
        for name in names:
            arguments = [build(*word) if isinstance(word, tuple) else word for word in COMMANDS[name]]
            subprocess.run([*UNLEAK, "native", "--log", "log", *arguments], cwd=folder, env=environment)
            log = gzip.decompress(Path(folder, "log").read_bytes()).decode()
            for place, neutral in {f"{folder}/": "", sys.prefix: ".venv", sys.base_prefix: "/usr"}.items():
                log = log.replace(place, neutral)
            path(name).write_bytes(gzip.compress(log.encode(), mtime=0))


if __name__ == "__main__":
    _record(sys.argv[1:] or COMMANDS)
