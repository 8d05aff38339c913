"""How long `unleak report DIR` takes for the reports of 1,024 ranks, and how long its text is.

python benchmarks/merge_cost.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, RANKS_PER_MACHINE, ODD_RANK = 1_024, 8, 700
UNLEAK = [sys.executable, "-m", "unleak"]

with tempfile.TemporaryDirectory() as name:
    real, example = Path(name, "real"), Path(__file__).parent.parent / "examples/validation.py"
    subprocess.run([*UNLEAK, "run", "--json", real, example], capture_output=True)
    for rank in range(RANKS):
        report = json.loads(real.read_text())
        finding = report["findings"][0]
        finding["bytes_per_step"] *= 3 if rank == ODD_RANK else 1
        identity = {"name": f"rank {rank}", "host": f"node{rank // RANKS_PER_MACHINE}"}
        report["processes"][0] |= identity
        finding["shares"][0] |= identity | {"bytes_per_step": finding["bytes_per_step"]}
        Path(name, f"{rank}.json").write_text(json.dumps(report, indent=1))
    started = time.perf_counter()
    text = subprocess.run([*UNLEAK, "report", name], capture_output=True, text=True).stdout
    print(f"{text}\n{time.perf_counter() - started:.1f} s, {len(text.splitlines())} lines")
