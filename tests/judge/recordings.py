"""Summaries that real programs' snapshots sent. To record them again: python tests/judge/recordings.py"""

import gzip
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

from unleak.findings import Location
from unleak.heap.shape import Role
from unleak.protocol import LoopState, Moment, Summary, Totals, Witness

FILE = Path(__file__).with_name("recordings.json.gz")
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


def load():
    return {name: list(map(_summary, found)) for name, found in json.loads(gzip.decompress(FILE.read_bytes())).items()}


def _summary(saved):
    moment = saved["moment"]
    loops = {int(k): LoopState(**(v | {"location": Location(**v["location"])})) for k, v in moment["loops"].items()}
    sites = {int(key): _totals(Totals(*site)) for key, site in saved["sites"].items()}
    return Summary(Moment(**(moment | {"loops": loops})), sites, saved["unexplained"])


def _totals(site):
    return site._replace(role=Role[site.role], witnesses=tuple(Witness(Role[r], n) for r, n in site.witnesses))


def _record():
    from unleak.cli.main import main
    from unleak.judge.assessment import Assessment

    add, recorded = Assessment.add, {}

    def add_and_record(assessment, summary):
        recorded.setdefault(name, []).append(asdict(summary) | {"limits": []})
        return add(assessment, summary)

    Assessment.add = add_and_record
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in PROGRAMS:
            Path("train.py").write_text(_START + PROGRAMS[name] + "\n")
            main(["run", "train.py"])
    text = json.dumps(recorded, default=lambda role: role.name).replace(folder + os.sep, "")
    FILE.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    _record()
