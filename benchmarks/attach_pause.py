"""For how long one `unleak attach` stops a job: the sum of the time by which its steps of 2 ms are late.

python benchmarks/attach_pause.py
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = """
import ctypes, select, sys, time, torch
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1))
torch.set_num_threads(1)
ballast, model, kept = torch.ones(int(sys.argv[1]) * 250_000), torch.nn.Linear(8, 8), []
print(flush=True)
late, before = [], time.monotonic()
while not select.select([0], [], [], 0.002)[0]:
    loss = model(torch.ones(8)).sum()
    if sys.argv[2] == "leak":
        kept.append(loss)
    if (gap := time.monotonic() - before) > 0.01:
        late.append(gap)
    before = time.monotonic()
print(f"{sum(late):.2f} s in all, {max(late, default=0):.2f} s at most")
"""


def measure(megabytes, kind, attach):
    with subprocess.Popen(
        [sys.executable, "job.py", str(megabytes), kind], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as job:
        job.stdout.readline()
        command = [sys.executable, "-m", "unleak", "attach", "--seconds", "20", str(job.pid)]
        said = subprocess.run(command if attach else ["sleep", "20"], capture_output=True, text=True).stderr
        verdict = said.rpartition("unleak: ")[2].replace(",", ".").partition(".")[0] or "not attached"
        print(f"{megabytes:,} MB of data, {verdict}: {job.communicate('')[0]}", end="", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("job.py").write_text(JOB)
        measure(0, "healthy", attach=False)
        for megabytes in (0, 4_000):
            for kind in ("healthy", "leak"):
                measure(megabytes, kind, attach=True)
