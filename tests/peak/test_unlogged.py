"""The frameworks that have no log of their allocations."""

import pytest
from conftest import needs_llvm
from support.peaks import MIB, found, measure

OTHERS = {
    "JAX": "import jax.numpy as jnp\ndef make(n): return jnp.ones(n).block_until_ready()\n",
    "Warp": "import warp as wp\ndef make(n): return wp.ones(n, dtype=float, device='cpu')\n",
    "Dr.Jit": "import drjit as dr\ndef make(n): return dr.opaque(dr.llvm.Float, 1, n)\n",
}


@pytest.mark.parametrize("name", ["JAX", "Warp", pytest.param("Dr.Jit", marks=needs_llvm)])
def test_other_frameworks_are_counted_between_lines(workspace, name):
    source = """
    for step in range(8):
        image = make(1 << 20)
        size = len(image)
        volume = make(2 * size)
        print(len(volume))
        del volume
    """
    outcome = measure(workspace, source, prelude=OTHERS[name])
    assert outcome.report["peak"]["bytes"] == pytest.approx(12 * MIB, rel=0.01)
    assert found(outcome) == [("dead-variable", "size = len(image)")]
    assert [limit.split(" has no log")[0] for limit in outcome.report["limits"]] == [name]
