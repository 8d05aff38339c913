"""`clean` means that the memory which the system charges is flat. Each program has a healthy twin."""

import os
import tempfile

import pytest
from conftest import TORCH
from support.cases import variant

LIBC = """\
import ctypes, mmap, os, time
libc = ctypes.CDLL(None)
libc.mmap.restype = libc.malloc.restype = libc.calloc.restype = libc.shmat.restype = ctypes.c_void_p
def mapped(size):
    return ctypes.c_void_p(libc.mmap(None, ctypes.c_size_t(size), 3, 0x22, -1, ctypes.c_long(0)))
def work():
    return sum(range(20_000))
"""

# The program with a line of the form `LEAKY  ## HEALTHY`, and its finding's kind, rate and blamed text.
ROWS = {
    "an episode with a quick inner loop": (
        "def act(t):\n    return t + 1\nkept = []\nfor episode in range(20):\n"
        "    kept.append(bytearray(500_000))  ## kept = [bytearray(500_000)]\n    for t in range(20_000):\n        act(t)",
        ("stored-data", 500_000, "kept.append"),
    ),
    "below an earlier spike": (
        "kept = []\nfor step in range(9_000):\n    for k in range(60):\n        abs(k)\n    time.sleep(0.0002)\n"
        "    if step == 3_000:\n        spike = bytearray(300_000_000); time.sleep(0.3); del spike\n"
        "    if step >= 7_000:\n        kept.append(bytearray(100_000))  ## kept = [bytearray(100_000)]",
        ("stored-data", None, "kept.append"),
    ),
    "a private mapping": (
        "for step in range(300):\n    work()\n"
        "    p = mapped(102_400); ctypes.memset(p, 1, 102_400)  ## libc.munmap(mapped(102_400), 102_400)",
        ("native-growth", 102_400, "mapped("),
    ),
    "a private mapping in a light loop": (
        "for step in range(8_000):\n    time.sleep(0.00001)\n"
        "    ctypes.memset(mapped(16_384), 1, 16_384)  ## libc.munmap(mapped(16_384), 16_384)",
        ("native-growth", 16_384, ""),
    ),
    "compiled code that begins to leak late": (
        "for step in range(300):\n    time.sleep(0.003)\n    if step > 220:\n"
        "        ctypes.memset(libc.malloc(10**6), 1, 10**6)  ## work()",
        ("native-growth", 10**6, "libc.malloc"),
    ),
    "a pool that was reserved in advance": (
        "pool = mapped(2**30).value\nfor step in range(200):\n    work()\n"
        "    ctypes.memset(pool + step * 204_800, 1, 204_800)  ## ctypes.memset(pool, 1, 204_800)",
        ("native-growth", 204_800, "memset"),
    ),
    "shared segments": (
        "from multiprocessing.shared_memory import SharedMemory\nfor step in range(40):\n"
        "    s = SharedMemory(create=True, size=1_000_000); s.buf[:] = b'x' * 1_000_000\n"
        "    s.close()  ## s.close(); s.unlink()",
        ("shared-segments", 1_000_000, "s.close()"),
    ),
    "memfds": (
        "for step in range(40):\n    descriptor = os.memfd_create('batch')\n    os.write(descriptor, bytes(1_000_000))\n"
        "    work()  ## os.close(descriptor); work()",
        ("shared-segments", 1_000_000, "os.write"),
    ),
    "files in /dev/shm": (
        "import pathlib, tempfile\nwith tempfile.TemporaryDirectory(prefix='/dev/shm/unleak-rows-') as folder:\n"
        "    for step in range(40):\n        work()\n"
        "        pathlib.Path(folder, str(step)).write_bytes(bytes(10**6))"
        "  ## pathlib.Path(folder, 'last').write_bytes(bytes(10**6))",
        ("shared-segments", 1_000_000, "write_bytes"),
    ),
    "mapped files in /dev/shm that are renamed": (
        "import numpy, tempfile\nwith tempfile.TemporaryDirectory(dir='/dev/shm') as folder:\n"
        "    for step in range(40):\n        numpy.memmap(f'{folder}/part', mode='w+', shape=10**6)[:] = 1; work()\n"
        "        os.replace(f'{folder}/part', f'{folder}/{step}')  ## os.replace(f'{folder}/part', f'{folder}/last')",
        ("shared-segments", 1_000_000, "memmap"),
    ),
    "System V segments": (
        "import atexit\nmade = []\natexit.register(lambda: [libc.shmctl(number, 0, None) for number in made])\n"
        "for step in range(40):\n    made.append(libc.shmget(0, 1_000_000, 0o600))\n"
        "    p = ctypes.c_void_p(libc.shmat(made[-1], None, 0)); ctypes.memset(p, 1, 1_000_000); libc.shmdt(p)\n"
        "    work()  ## libc.shmctl(made.pop(), 0, None); work()",
        ("shared-segments", 1_000_000, "shmat"),
    ),
    "a bound that is not obeyed": (
        "buffer = []\nfor step in range(100):\n    work()\n    buffer.extend(bytearray(100_000) for _ in range(4))\n"
        "    if len(buffer) > 100:  ## while len(buffer) > 100:\n        buffer.pop(0)",
        ("stored-data", 300_000, "buffer.extend"),
    ),
    "a little at each of very many steps": (
        "kept = []\nfor step in range(400_000):\n    sum(range(150))\n"
        "    kept.append(bytes(200))  ## kept = [bytes(200)]",
        ("stored-data", 241, "kept.append"),
    ),
    "a number at each of millions of steps": (
        "log = []\nfor step in range(8_000_000):\n    log.append(step * 1.5)  ## log = [step * 1.5]",
        ("stored-data", 32, "log.append"),
    ),
}


def parts_add_up(report):
    parts = ("held", "unknown", "free", "outside", "segments")
    return all(sum(account[part] for part in parts) == account["charged"] for account in report["accounts"])


@pytest.mark.parametrize("name", ROWS)
def test_each_row_that_grows_is_a_finding(workspace, name):
    source, (kind, rate, blamed) = ROWS[name]
    outcome = workspace.diagnose(variant(source, is_healthy=False), prelude=LIBC)
    assert outcome.verdict == ("growth" if kind == "stored-data" else "leak"), outcome.stderr
    finding = outcome.finding
    assert finding["kind"] == kind and blamed in (finding["blame"] or {"source": ""})["source"], outcome.stderr
    assert rate is None or finding["bytes_per_step"] == pytest.approx(rate, rel=0.2), outcome.stderr
    assert outcome.report["accounts"] and parts_add_up(outcome.report)


@pytest.mark.parametrize("name", ROWS)
def test_its_twin_is_clean(workspace, name):
    outcome = workspace.diagnose(variant(ROWS[name][0], is_healthy=True), prelude=LIBC)
    assert outcome.verdict == "clean", outcome.stderr


@pytest.fixture
def shm_folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


@pytest.mark.parametrize(("name", "verdict"), [("{step}", "leak"), ("last", "clean")])
def test_files_that_compiled_code_writes_are_the_programs(workspace, shm_folder, name, verdict):
    """The folder has so many old files that counting them at every step would cost too much."""
    for index in range(3_000):
        os.close(os.open(f"{shm_folder}/old{index}", os.O_CREAT))
    source = f"for step in range(100):\n    work(); torch.save(torch.ones(250_000), f'{shm_folder}/{name}')"
    outcome = workspace.diagnose(source, prelude=LIBC + "import torch\n")
    assert outcome.verdict == verdict, outcome.stderr
    assert verdict == "clean" or outcome.finding["bytes_per_step"] == pytest.approx(1e6, rel=0.2)


BESIDE_ANOTHER_JOB = {
    "reads": "os.listdir(folder)",
    "writes there too": "open(folder + '/own', 'wb').write(bytes(10**6))",
    "saves checkpoints": "open('checkpoint', 'wb').write(bytes(10**7 if step % 3 == 2 else 0))",
    "leaks there too": "import torch; torch.save(torch.ones(250_000), f'{folder}/own{step}')",
}


@pytest.mark.parametrize("name", BESIDE_ANOTHER_JOB)
def test_files_that_another_job_writes_in_its_folder_are_not(workspace, shm_folder, name):
    """The other job adds a file in each of the program's steps."""
    filling = "while read step; do head -c 1000000 /dev/zero > $0/$step; echo; done"
    source = f"""
        import subprocess
        folder = '{shm_folder}'
        other = subprocess.Popen(["sh", "-c", {filling!r}, folder], stdin=-1, stdout=-1, bufsize=0)
        for step in range(40):
            {BESIDE_ANOTHER_JOB[name]}
            other.stdin.write(b"%d\\n" % step); other.stdout.readline()
    """
    outcome = workspace.diagnose(source, prelude=LIBC)
    rates = [finding["bytes_per_step"] for finding in outcome.report["findings"]]
    verdict, expected = ("leak", [1e6]) if "leaks" in name else ("clean", [])
    assert (outcome.verdict, rates) == (verdict, pytest.approx(expected, rel=0.2)), outcome.stderr
    assert len(os.listdir(shm_folder)) >= 40


def test_no_row_hides_another_and_the_account_agrees_with_the_kernel(workspace):
    source = """
        kept = []
        for step in range(100):
            kept.append(bytearray(3_000_000))
            ctypes.memset(libc.malloc(200_000), 1, 200_000)
            ctypes.memset(mapped(409_600), 1, 409_600)
            os.write(os.memfd_create("batch"), bytes(600_000))
        print(int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE)
    """
    outcome = workspace.diagnose(source, prelude=LIBC)
    rates = sorted(finding["bytes_per_step"] for finding in outcome.report["findings"])
    assert rates == pytest.approx([200_000, 409_600, 600_000, 3_000_000], rel=0.15), outcome.stderr
    first, last = outcome.report["accounts"]
    assert last["charged"] - last["segments"] + last["files"] == pytest.approx(int(outcome.stdout), abs=5e6)
    gains = [(last[part] - first[part]) / 98 for part in ("unknown", "outside", "segments", "held")]
    assert gains == pytest.approx(rates, rel=0.15) and "outside the allocator" in outcome.stderr


QUIET = {
    "a mapped data set that is read": (
        "import numpy\nnumpy.ones((100, 125_000)).tofile('data')\ndata = numpy.memmap('data', mode='r')\n"
        "for step in range(100):\n    data[step * 10**6 : (step + 1) * 10**6].sum()"
    ),
    "a data set in shared memory that is read": (
        "descriptor = os.memfd_create('data')\nos.write(descriptor, bytes(10**8))\ndata = mmap.mmap(descriptor, 0)\n"
        "for step in range(100):\n    work(); data[step * 10**6 : (step + 1) * 10**6].count(1)"
    ),
    "a buffer that fills": (
        "import numpy\nbuffer = numpy.zeros((400, 125_000))\nfor step in range(150):\n    work(); buffer[step] = 1"
    ),
    "a buffer that is read before it fills": (
        "import numpy\nbuffer = numpy.zeros((200, 125_000))\nbuffer.sum()\n"
        "for step in range(150):\n    work(); buffer[step] = 1"
    ),
    "a native buffer that fills": (
        "buffer = libc.calloc(200, 10**6)\nfor step in range(150):\n"
        "    work(); ctypes.memset(buffer + step * 10**6, 1, 10**6)"
    ),
    "a data set that is used up": (
        "data = [bytearray(50_000) for _ in range(2_000)]\nlast = bytearray(100_000)\nfor step in range(100):\n"
        "    time.sleep(0.01); del data[:20]"
    ),
    "another program that fills /dev/shm": (
        "import subprocess, tempfile\nwith tempfile.TemporaryDirectory(dir=os.path.join('/dev', 'shm')) as folder:\n"
        "    for step in range(40):\n"
        "        subprocess.run(['sh', '-c', f'head -c 1000000 /dev/zero > {folder}/{step}'])"
    ),
    "batches of varying size": TORCH + "import random\nrandom.seed(4)\nlosses = []\nfor step in range(60):\n"
    "    loss = model(torch.randn(random.randint(100, 12_000), 64)).mean()\n"
    "    loss.backward()\n    losses.append(loss.detach())",
}


@pytest.mark.parametrize("name", QUIET)
def test_quiet_stays_quiet(workspace, name):
    outcome = workspace.diagnose(QUIET[name], prelude=LIBC)
    assert outcome.verdict == "clean" and "LEAK" not in outcome.stderr, outcome.stderr


GATHERING = """
    import torch
    def predict(model, batches):
        outputs = None
        for batch in batches:
            output = model(batch)
            outputs = output if outputs is None else torch.cat([outputs, output])
            {}
        return outputs
"""


@pytest.mark.parametrize(("use", "verdict"), [("pass", "growth"), ("scores = outputs @ output.T", "clean")])
def test_what_a_librarys_loop_builds_up_is_needed_only_if_its_steps_read_it(workspace, use, verdict):
    workspace.install("runner", GATHERING.format(use))
    outcome = workspace.diagnose("import runner\nwith torch.no_grad():\n    runner.predict(model, [batch()] * 60)")
    assert outcome.verdict == verdict, outcome.stderr


@pytest.mark.parametrize(("steps", "verdict"), [(10**9, "growth"), (200, "clean")])
def test_needed_memory_is_reported_if_it_would_run_out_before_the_loop_ends(workspace, steps, verdict):
    source = f"""
        keys = torch.zeros(0, 64)
        for token in range({steps}):
            keys = torch.cat([keys, batch()])
            scores = model(keys[-8:] + keys.mean(0)).sum().item()
    """
    assert (outcome := workspace.diagnose(source, "--steps", "40")).verdict == verdict, outcome.stderr


CYCLE = """
class Batch:
    def __init__(self, data, is_cyclic):
        self.data, self.owner = data, self if is_cyclic else None
"""


@pytest.mark.parametrize("maker", ["the program", "a library"])
@pytest.mark.parametrize(("is_cyclic", "verdict"), [(True, "leak"), (False, "clean")])
def test_arrays_in_cycles_get_one_verdict_whoever_made_the_cycle(workspace, maker, is_cyclic, verdict):
    workspace.install("loader", CYCLE)
    definition = CYCLE if maker == "the program" else "from loader import Batch\n"
    loop = f"import numpy\nfor step in range(40):\n    Batch(numpy.ones(200_000), {is_cyclic}).data.sum(); work()"
    assert (outcome := workspace.diagnose(definition + loop, prelude=LIBC)).verdict == verdict, outcome.stderr
