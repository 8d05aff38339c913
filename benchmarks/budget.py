"""The most memory that unleak adds to a program which rewrites all of its own at every step.

python benchmarks/budget.py
"""

import json
import tempfile
from pathlib import Path

from run_cost import REPORT, peak_bytes

PROGRAM = """
import sys, time, numpy as np
state, kept = np.ones(int(sys.argv[1]) * 125_000), []
print(flush=True)
for step in range(30):
    for part in np.split(state, 20):
        part += 1
        time.sleep(float(sys.argv[2]) / 20)
    kept.append(np.ones(10_000))
"""

with tempfile.TemporaryDirectory() as folder:
    (program := Path(folder, "program.py")).write_text(PROGRAM)
    for megabytes, pause in ((800, 0), (800, 0.5), (4_000, 0)):
        plain, watched = (peak_bytes(tool, program, megabytes, pause) for tool in ("python", "unleak"))
        print(
            f"{plain / 1e6:,.0f} MB, with {pause} s of rest a step: {(watched - plain) / 1e6:+,.0f} MB "
            f"of a budget of {max(300, plain / 4e6):,.0f} MB, {json.loads(REPORT.read_text())['verdict']}"
        )
