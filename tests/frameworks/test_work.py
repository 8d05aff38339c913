"""A loop that calls a framework is the program's main one, however long the loops that set it up have run."""

import pytest
from conftest import WITHOUT_TORCH, needs_llvm

# What each program defines, and the call that does its work.
PROGRAMS = {
    "a Warp launch": (
        """
import warp as wp
@wp.kernel
def double(values: wp.array(dtype=float)):
    values[wp.tid()] *= 2.0
values = wp.zeros(8, device="cpu")
""",
        'wp.launch(double, 8, [values], device="cpu")',
    ),
    "a Dr.Jit optimizer": (
        """
import drjit as dr
from drjit.llvm.ad import Float
from drjit.opt import SGD
optimizer = SGD(lr=0.1, params={"x": Float(1, 2)})
""",
        'dr.backward(dr.sum(dr.square(optimizer["x"]))); optimizer.step()',
    ),
    "a Mitsuba render": (
        """
import mitsuba as mi
mi.set_variant("scalar_rgb")
description = mi.cornell_box()
description["sensor"]["film"].update(width=8, height=8)
scene = mi.load_dict(description)
""",
        "mi.render(scene, spp=1)",
    ),
}
LOOPS = """
for index in range(40):
    table = bytes(300_000).hex()
for step in range({steps}):
    {work}
"""


@needs_llvm
@pytest.mark.parametrize(("prelude", "work"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_set_up_loop_does_not_vouch_for_a_short_main_loop(workspace, prelude, work):
    def diagnose(steps):
        return workspace.diagnose(LOOPS.format(steps=steps, work=work), prelude=WITHOUT_TORCH + prelude)

    short, long = diagnose(4), diagnose(20)
    assert short.verdict == "inconclusive" and "for step in range(4)" in short.report["reason"], short.stderr
    assert long.verdict == "clean" and long.report["loop"]["steps"] == 20, long.stderr
