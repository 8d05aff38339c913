"""JAX, in a process that cannot import PyTorch."""

from cases import Case, each
from conftest import WITHOUT_TORCH

SIZE = 256 * 256 * 4

JAX = WITHOUT_TORCH + "import jax, jax.numpy as jnp\nx = jnp.ones((256, 256))\n"

CASES = [
    Case(
        "arrays in a list",
        """
        states = []
        for step in range(30):
            state = jnp.sin(x + step)
            states.append(state)  ## states.append(float(state.sum()))
        """,
        "stored-data", "states", SIZE, prelude=JAX,
    ),
    Case(
        "kept pullbacks",
        """
        pullbacks = []
        for step in range(30):
            value, pullback = jax.vjp(lambda v: jnp.sin(v).sum(), x + step)
            pullbacks.append(pullback)  ## pullbacks[:] = [pullback]
        """,
        "kept-tape", "pullbacks", SIZE, "pullback", prelude=JAX,
    ),
    Case(
        "a new shape at every step",
        """
        import numpy as np
        @jax.jit
        def energy(values):
            return jnp.tanh(values).sum()
        for step in range(20):
            energy(np.ones(100 + step))  ## energy(np.ones(100))
        """,
        "recompilation", "energy", None, "Pad the inputs", library="jax", prelude=JAX,
    ),
    Case(
        "a new static argument at every step",
        """
        import functools
        class Options:
            def __init__(self):
                self.table = x + 1
        @functools.partial(jax.jit, static_argnums=0)
        def apply(options, values):
            return (options.table * values).sum()
        shared = Options()
        for step in range(20):
            apply(Options(), 2.0)  ## apply(shared, 2.0)
        """,
        "recompilation", "apply <compiled> static argument .table", None, "pytree", library="jax", prelude=JAX,
    ),
]  # fmt: skip


@each(CASES)
def test_leak(workspace, case):
    case.check_leak(workspace)


@each(CASES)
def test_healthy_twin(workspace, case):
    case.check_twin(workspace)


def test_looking_compiles_nothing_and_adds_no_warning(workspace):
    source = """
        compiled = []
        jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append("backend" in name))
        kept = []
        for step in range(30):
            product = x @ x
            kept.append(product)
        print(sum(compiled))
    """
    program = workspace.write(source, prelude=JAX)
    plain, watched = workspace.python("-Werror", program), workspace.run(program)
    assert (watched.stdout, watched.stderr.partition("\nunleak: ")[0]) == (plain.stdout, plain.stderr)
    assert watched.finding["chain"][-1]["made_at"]["source"] == "product = x @ x"
