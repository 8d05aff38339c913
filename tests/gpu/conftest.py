"""Under `make test`, the checks on the CPU start warm. `make test-gpu` does not load this file."""

import pytest
from support import warm


@pytest.fixture(autouse=True)
def warm_bench(request):
    # Check 12 tells the snapshots by their size, which a supervisor that is forked with PyTorch loaded has too.
    if "bench" in request.fixturenames and "test_12" not in request.node.name:
        bench = request.getfixturevalue("bench")
        if not bench.on_gpu:
            bench.popen = _start_warm


def _start_warm(command, env, **options):
    return warm.start(command, env=warm.default_environment() | {"GLOO_SOCKET_IFNAME": "lo"}, **options)
