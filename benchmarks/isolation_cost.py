"""What isolation adds to a run: `python benchmarks/isolation_cost.py [RUNS]`.

Each job runs alone in a session, with no agent, in turn with and without isolation. The figure is the median of the
differences within those pairs. `proot`, which also redirects paths by ptrace, is timed too if it is installed.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

TRAINING = """
import torch
model = torch.nn.Linear(256, 256)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(200):
    optimizer.zero_grad(), model(torch.randn(64, 256)).square().mean().backward(), optimizer.step()
    if step % 50 == 49:
        torch.save(model.state_dict(), "model.pt")
"""
WRITE_FIRST = "open('log.txt', 'w').close()\n"
JOBS = {
    "Python, doing nothing": "pass",
    "PyTorch, 200 steps and 4 checkpoints": TRAINING,
    "The same after importing Transformers' Trainer": "from transformers import Trainer" + TRAINING,
    "JAX, one jitted step and a save": "import jax, numpy; numpy.save('x', jax.jit(jax.numpy.sin)(1.0))",
    "Reading 10,000 files": "for n in range(10_000): open(f'data/{n}').read()",
    "The same after a write": WRITE_FIRST + "for n in range(10_000): open(f'data/{n}').read()",
    "PyTorch, with a write before its import": WRITE_FIRST + TRAINING,
    "Writing 1,000 files": "for n in range(1_000): open(f'data/{n}', 'w').write('x')",
}
IN_SESSION = """
import os, sys
from unleak.session import Reach, Session
with Session(Reach[sys.argv[1]]) as session:
    session.start(sys.argv[2:], os.environ)
    session.wait()
    sys.exit(session.finish().status)
"""


def seconds(prefix, source, folder):
    started = time.perf_counter()
    subprocess.run([*prefix, sys.executable, "-c", source], cwd=folder, check=True)
    return time.perf_counter() - started


def main(runs):
    plain, isolated = ([sys.executable, "-c", IN_SESSION, reach] for reach in ("EVERYTHING", "NOTHING"))
    others = {"isolation": isolated} | ({"proot": [*plain, "proot"]} if shutil.which("proot") else {})
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/data")
        for number in range(10_000):
            open(f"{folder}/data/{number}", "w").close()
        for name, source in JOBS.items():
            seconds(plain, source, folder)
            rounds = [[seconds(prefix, source, folder) for prefix in (plain, *others.values())] for _ in range(runs)]
            added = (statistics.median(row[i] - row[0] for row in rounds) for i in range(1, len(others) + 1))
            figures = ", ".join(f"{other} {extra:+.2f} s" for other, extra in zip(others, added, strict=True))
            print(f"{name}: {statistics.median(row[0] for row in rounds):.2f} s, {figures}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 11)
