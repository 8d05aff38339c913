"""Compares `unleak peak` with a meter inside libc, and each promised saving with what its edit gives.

python benchmarks/peak_accuracy.py [--cuda] [NAME ...]

With --cuda the programs' tensors are on the GPU or the stand-in, and the meter is `max_memory_allocated`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from unleak.fix.files import Originals
from unleak.fix.lowering import with_changes
from unleak.peak.results import PeakReport
from unleak.report import saved

HERE = Path(__file__).resolve().parent
ON_CUDA = "--cuda" in sys.argv
NAMES = [name for name in sys.argv[1:] if name != "--cuda"]

# Each program prints a loss at the end of a step. The peak is that of the third and the fourth.
METERED = """
import builtins, ctypes, json, os, runpy, sys
losses, real_print = [], print
if hasattr(libc := ctypes.CDLL(None), "take_peak"):
    take_peak = libc.take_peak
    take_peak.restype = ctypes.c_size_t
else:
    import torch
    take_peak = lambda: (torch.cuda.max_memory_allocated(), torch.cuda.reset_peak_memory_stats())[0]
def counting(*values, **options):
    if values[:1] == ("loss",):
        losses.append(values[1:])
        if len(losses) in (2, 4):
            counting.peak = take_peak()
        if len(losses) == 6:
            real_print(json.dumps([counting.peak, losses]), flush=True)
            os._exit(0)  # a GPU's autograd thread can abort an exit in the middle of a step
builtins.print = counting
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def metered(source, folder):
    (folder / "metered.py").write_bytes(source)
    environment = os.environ | ({} if ON_CUDA else {"LD_PRELOAD": str(folder / "meter.so")})
    command = [sys.executable, "-c", METERED, folder / "metered.py"]
    return json.loads(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


def compare(program, folder):
    command = [sys.executable, "-m", "unleak", "peak", "--json", folder / "peak.json", program]
    started = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.monotonic() - started
    report = saved.load(folder / "peak.json", with_peak=PeakReport)
    peak, losses = metered(program.read_bytes(), folder)
    error = report.peak.bytes / peak - 1
    print(f"{program.stem}: peak {report.peak.bytes:,}, meter {peak:,} ({error:+.3%}), in {seconds:.0f} s", flush=True)
    promises = [(f"{f.kind} at line {f.blame.line}", f.saving, [f]) for f in report.findings]
    promises += [("all together", report.saving, report.findings)] * (len(promises) > 1)
    for name, promised, findings in promises:
        (edited,) = with_changes(findings, Originals(time.time())).values()
        lower, new_losses = metered(edited, folder)
        error = f"{promised / (peak - lower) - 1:+.1%}" if peak != lower else "no change"
        same = "the same" if new_losses == losses else "DIFFERENT"
        results = "" if "STAND_IN_LOG" in os.environ else f", {same} losses"  # the stand-in computes none
        print(f"  {name}: promised {promised:,}, gave {peak - lower:,} ({error}){results}", flush=True)


def moved_to_gpu(program, folder):
    """A copy with the same line numbers, which imports `on_cuda` as a library."""
    (libraries := folder / "site-packages").mkdir(exist_ok=True)
    shutil.copy(HERE / "on_cuda.py", libraries)
    source = program.read_text().replace("use_cpu=True", "dataloader_pin_memory=False")
    imports = f"\nimport sys; sys.path.append({str(libraries)!r}); import on_cuda, torch\n"
    (folder / program.name).write_text(source.replace("\nimport torch\n", imports, 1))
    return folder / program.name


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compiler = ["g++", "-O2", "-std=c++17", "-shared", "-fPIC"]
        subprocess.run([*compiler, HERE / "peak_meter.cpp", "-o", folder / "meter.so", "-ldl"], check=True)
        for program in sorted((HERE / "peak_programs").glob("*.py")):
            if not NAMES or program.stem in NAMES:
                compare(moved_to_gpu(program, folder) if ON_CUDA else program, folder)


if __name__ == "__main__":
    main()
