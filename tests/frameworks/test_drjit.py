"""Dr.Jit and Mitsuba, alone and with PyTorch."""

from conftest import WITHOUT_TORCH, needs_llvm
from support.cases import Case, each

pytestmark = needs_llvm

SIZE = 65_536 * 4

ARRAYS = """\
import drjit as dr
from drjit.llvm.ad import Float, TensorXf
def noise(step):
    values = dr.sin(dr.arange(Float, 65_536) + dr.opaque(Float, step))
    dr.eval(values)
    return values
weight = dr.opaque(Float, 1.0)
dr.enable_grad(weight)
"""
ALONE, MIXED = WITHOUT_TORCH + ARRAYS, "import torch\n" + ARRAYS

CASES = [
    Case(
        "an expression that grows",
        """
        total = Float(0)
        for step in range(30):
            total = total + noise(step)
            error = total * 2
            pass  ## dr.eval(total)
        """,
        "pending-expression", "total", SIZE, "dr.eval(total)", blame="total = total +", prelude=ALONE,
    ),
    Case(
        "unevaluated values in a dict",
        """
        peaks = {}
        for step in range(30):
            peak = dr.gather(Float, noise(step), dr.arange(dr.llvm.ad.UInt32, 2))
            peaks[step] = peak  ## peaks[step] = peak[0]
        """,
        "pending-expression", "peaks", SIZE, "dr.eval(peak)", prelude=ALONE,
    ),
    Case(
        "an AD graph that spans steps",
        """
        state = noise(0)
        for step in range(30):
            state = state * weight  ## state = dr.detach(state * weight)
            dr.eval(state)
            loss = dr.sum(state)
        """,
        "growing-graph", "state AD graph", SIZE, "state = dr.detach(state)", prelude=ALONE,
    ),
    Case(
        "losses that backward never visits",
        """
        curve = []
        for step in range(30):
            loss = dr.sum(noise(step) * weight)
            curve.append(loss)  ## curve.append(loss.item())
        """,
        "kept-graph", "edge weight", SIZE, "loss.item()", prelude=ALONE,
    ),
    Case(
        "state on a custom operation",
        """
        import numpy as np
        class Double(dr.CustomOp):
            def eval(self, value):
                self.table = np.ones(65_536, np.float32)
                return value * 2
        results = []
        for step in range(30):
            result = dr.custom(Double, weight)
            results.append(result)  ## results.append(result[0])
        """,
        "kept-graph", "custom op .table", SIZE, prelude=ALONE,
    ),
    Case(
        "a result of dr.wrap that pins a PyTorch graph",
        """
        @dr.wrap(source="drjit", target="torch")
        def score(image):
            return image.exp().mean()
        image, scores = TensorXf(noise(0)), []
        import gc
        for step in range(30):
            with dr.suspend_grad():
                value = score(image)
            scores.append(value)  ## gc.collect(0)
        """,
        "kept-graph", "scores [*] memory of .grad_fn saved result", SIZE, "torch.no_grad()",
        library="drjit", prelude=MIXED, known="drjit-wrap",
    ),
    Case(
        "a rendered image behind a logged error",
        """
        import mitsuba as mi
        mi.set_variant("llvm_ad_rgb")
        description = mi.cornell_box()
        description["integrator"] = {"type": "prb", "max_depth": 2}
        description["sensor"]["film"].update(width=64, height=64, rfilter={"type": "box"})
        scene = mi.load_dict(description)
        params = mi.traverse(scene)
        dr.enable_grad(params["red.reflectance.value"])
        params.update()
        errors = []
        for step in range(20):
            image = mi.render(scene, params, spp=1, seed=step + 1)
            dr.backward(dr.mean(image, axis=None))
            error = dr.mean(dr.square(image), axis=None)
            errors.append(error)  ## errors.append(error.item())
        """,
        "kept-graph", "errors [*] AD graph edge weight", 64 * 64 * 16, "error.item()", prelude=WITHOUT_TORCH + "import drjit as dr\n",
    ),
]  # fmt: skip


@each(CASES)
def test_leak(workspace, case):
    case.check_leak(workspace)


@each(CASES)
def test_healthy_twin(workspace, case):
    case.check_twin(workspace)


def test_looking_evaluates_nothing_even_in_the_programs_own_process(workspace):
    source = """
        from unleak.process import fork
        fork.prepare = lambda: None
        total = dr.arange(Float, 100)
        for step in range(30):
            total = total * 2 + weight
        print(total.state, dr.whos(as_string=True).partition("Kernel launches")[2][:6])
    """
    program = workspace.write(source, prelude=ALONE)
    outcome = workspace.run(program)
    assert outcome.stdout == workspace.python(program).stdout
    assert "Unevaluated" in outcome.stdout and outcome.verdict == "leak"
