"""Under pytest, the checks on the CPU and on the stand-in start warm. `make test-gpu` does not load this file."""

import pytest
from support import warm

pytest.register_assert_rewrite("gpu.expected")

from gpu import harness  # noqa: E402
from gpu.harness import bench  # noqa: E402, F401


@pytest.fixture(autouse=True)
def warm_bench(request):
    # Check 12 tells the snapshots by their size, which a supervisor that is forked with PyTorch loaded has too.
    if "bench" in request.fixturenames and "test_12" not in request.node.name:
        ours = request.getfixturevalue("bench")
        if harness.IS_STAND_IN or not ours.on_gpu:
            ours.popen = _start_warm


def _start_warm(command, env, **options):
    own = {name: value for name, value in env.items() if name.startswith(("STAND_IN_", "PYTORCH_"))}
    return warm.start(command, env=warm.default_environment() | {"GLOO_SOCKET_IFNAME": "lo"} | own, **options)
