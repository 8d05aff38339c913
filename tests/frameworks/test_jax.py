"""JAX, in a process that cannot import PyTorch."""

from conftest import WITHOUT_TORCH
from support.cases import Case, each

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
        "recompilation", "energy", None, "to a few fixed shapes", library="jax", prelude=JAX,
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
        "recompilation", "apply <compiled> static argument .table", None, "Pass `options`", library="jax", prelude=JAX,
    ),
    Case(
        "a train state with a new optimizer at every step",
        """
        import dataclasses
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class State:
            weights: object
            optimizer: object = dataclasses.field(metadata={"static": True})
        def sgd():
            return lambda weights: 0.9 * weights
        @jax.jit
        def update(rate, state):
            return rate * state.optimizer(state.weights)
        shared = sgd()
        for step in range(20):
            update(0.5, State(x, sgd()))  ## update(0.5, State(x, shared))
        """,
        "recompilation", "update", None, "Make `state.optimizer` once", library="jax", prelude=JAX,
    ),
    Case(
        "a static keyword that changes, beside one that is only made anew",
        """
        import functools
        @functools.partial(jax.jit, static_argnames=("axes", "bonus"))
        def improve(values, axes, bonus):
            return bonus * values.sum(axes)
        for step in range(20):
            improve(x, tuple([0]), bonus=0.9**step)  ## improve(x, tuple([0]), bonus=0.9)
        """,
        "recompilation", "improve", None, "Pass `bonus`", library="jax", prelude=JAX,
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
