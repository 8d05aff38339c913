"""Memory that glibc's malloc does not count: other allocators and shared mappings."""

import pytest
from conftest import TORCH
from support.packages import require

from unleak.process.meters import NO_EXACT_METER

ALLOCATORS = {"jemalloc": "libjemalloc2", "tcmalloc": "libtcmalloc-minimal4", "mimalloc": "libmimalloc2.0"}
NATIVE = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for step in range(100):
        block = libc.malloc({size})
        ctypes.memset(block, 1, {size})
        sum(range(20_000))
        {last}
"""


@pytest.fixture(params=ALLOCATORS)
def allocator(request, workspace):
    workspace.environment["LD_PRELOAD"] = require(ALLOCATORS[request.param])
    return request.param


def test_a_native_leak_under_another_allocator(workspace, allocator):
    size = 1_000_000 if allocator == "mimalloc" else 40_000
    outcome = workspace.run(workspace.write(NATIVE.format(size=size, last="pass")))
    assert outcome.finding["bytes_per_step"] == pytest.approx(size, rel=0.25), outcome.stderr
    healthy = workspace.run(workspace.write(NATIVE.format(size=size, last="libc.free(block)")))
    assert healthy.verdict == "clean", healthy.stderr
    assert any("only resident memory" in limit for limit in healthy.report["limits"]) == (allocator == "mimalloc")


def test_a_proof_under_another_allocator_is_right_or_absent(workspace, allocator):
    source = "import numpy\nheads = []\nfor step in range(30):\n    heads.append(numpy.ones(20_000)[:2])\n"
    outcome = workspace.run(workspace.write(source))
    finding = outcome.finding
    if allocator == "mimalloc":
        assert finding["proof"] == "" and NO_EXACT_METER in outcome.report["limits"][-1]
    else:
        assert finding["proved_bytes"] >= 0.8 * finding["bytes_per_step"] * finding["proved_step"], outcome.stderr


@pytest.mark.parametrize(("stored", "verdict"), [("data", "growth"), ("step", "clean")])
def test_a_quick_loop_under_another_allocator_may_fill_pages_that_were_resident_already(
    workspace, allocator, stored, verdict
):
    source = f"""
        kept = []
        for step in range(30):
            data = bytearray(5_000)
            kept.append({stored})
    """
    assert workspace.run(workspace.write(source)).verdict == verdict


def test_collect_fires_under_another_allocator(workspace, allocator):
    source = """
        import time, warnings
        warnings.simplefilter("ignore")
        for step in range(150):
            x = torch.ones(100_000, requires_grad=True)
            x.pow(3).sum().backward(create_graph=True)
            time.sleep(0.005)
    """
    outcome = workspace.run("--collect", workspace.write(source, prelude=TORCH))
    assert outcome.report["collected"]["cycles"] > 0, outcome.stderr


def test_growth_in_shared_mappings(workspace):
    source = """
        import mmap
        regions = []
        for step in range(40):
            regions.append(mmap.mmap(-1, 200_000))
            regions[-1].write(bytes(200_000))
            sum(range(20_000))
            {}
    """
    outcome = workspace.diagnose(source.format("pass"), prelude="")
    assert outcome.finding["bytes_per_step"] == pytest.approx(200_000, rel=0.1), outcome.stderr
    assert "regions" in outcome.path
    assert workspace.diagnose(source.format("regions.pop().close()"), prelude="").verdict == "clean"


def test_batches_from_workers_are_proved(workspace):
    source = """
        data = torch.utils.data.TensorDataset(torch.randn(30 * 64, 1024))
        firsts = []
        for (x,) in torch.utils.data.DataLoader(data, 64, num_workers=1, multiprocessing_context="fork"):
            firsts.append(x[0]{})
            model(x[:, :64])
    """
    finding = workspace.diagnose(source.format("")).finding
    assert finding["kind"] == "pinned-base" and finding["proved_bytes"] >= 0.8 * 64 * 4096 * finding["proved_step"]
    assert workspace.diagnose(source.format("[:8].clone()")).verdict == "clean"
