"""The event logs of real programs. To record them again: python tests/judge/recordings.py [NAME...]"""

import functools
import gzip
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_args

from unleak import event_log
from unleak.judge.events import Event
from unleak.protocol import Summary

FOLDER = Path(__file__).with_name("logs")
_START = """\
import collections, torch
model, kept, latest, total = torch.nn.Linear(256, 8), [], collections.deque(maxlen=6), 0
"""
_STEP = "for step in range({steps}):\n{indent}loss = model(torch.randn(100, 256)).mean()\n{indent}"
_LOOP, _INNER = _STEP.format(steps=70, indent="    "), _STEP.format(steps=15, indent="        ")
PROGRAMS = {
    "kept graph": _LOOP + "kept.append(loss)",
    "kept number": _LOOP + "kept.append(loss.item())",
    "growing graph": _LOOP + "total = total + loss",
    "late start": _LOOP + "step > 30 and kept.append(loss)",
    "bounded buffer": _LOOP + "latest.append(loss)",
    "sawtooth": _LOOP + "kept = kept * (step % 9 > 0) + [loss]",
    "one jump": _LOOP + "step == 25 and kept.append(torch.ones(10**6))",
    "trimmed by less": _LOOP + "kept = kept[: -7 if step % 10 == 9 else None] + [loss]",
    "starts at the end": _LOOP + "step in (65, 68) and kept.append(loss)",
    "larger graphs": "for step in range(70):\n    loss = model(torch.randn(100, 256))\n"
    "    for _ in range(step):\n        loss = loss.sin()",
    "four epochs": "for epoch in range(4):\n    " + _INNER + "pass\n    kept.append(loss)",
    "three epochs": "for epoch in range(3):\n    " + _INNER + "pass\n    kept.append(loss)",
    "each epoch": "for epoch in range(14):\n    " + _INNER + "pass\n    kept.append(loss)",
}


def path(name):
    return FOLDER / f"{name.replace(' ', '-')}.log.gz"


@functools.cache
def events(name):
    return list(event_log.read(path(name), get_args(Event)))


def summaries(name):
    return [event for _, event in events(name) if isinstance(event, Summary)]


def _record(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_START + PROGRAMS[name] + "\n")
        subprocess.run([sys.executable, "-m", "unleak", "run", "--log", "log", "train.py"], cwd=folder)
        text = gzip.decompress(Path(folder, "log").read_bytes()).decode()
    text = re.sub(r'"host":"[^"]*"', '"host":"node"', text.replace(f"{folder}/", "").replace(sys.prefix, ".venv"))
    path(name).write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    for program in sys.argv[1:] or PROGRAMS:
        _record(program)
