"""Warp, alone and with PyTorch."""

from conftest import WITHOUT_TORCH
from support.cases import Case, each

SIZE = 50_000 * 4

KERNEL = """\
import warp as wp
wp.config.log_level = wp.LOG_WARNING
wp.init()
wp.set_device("cpu")
@wp.kernel
def square(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    y[wp.tid()] = x[wp.tid()] * x[wp.tid()]
def fresh():
    return wp.ones(50_000, dtype=float, requires_grad=True)
x, seed = fresh(), wp.ones(50_000, dtype=float)
"""
ALONE, MIXED = WITHOUT_TORCH + KERNEL, "import torch\n" + KERNEL

REUSE = """
        tape = wp.Tape()
        for step in range(25):
            y = fresh()
            with tape:
                wp.launch(square, dim=50_000, inputs=[x, y])
            tape.backward(grads={{y: seed}})
            tape.{}()  ## tape = wp.Tape()
        """

CASES = [
    Case("a tape that is zeroed", REUSE.format("zero"), "kept-tape", "tape.", 2 * SIZE, "new tape",
         blame="tape.backward", library="warp", prelude=ALONE, known="warp-tape-zero"),
    Case("a tape that is reset", REUSE.format("reset"), "kept-tape", "tape.gradients", 2 * SIZE, "new tape",
         blame="tape.backward", library="warp", prelude=ALONE, known="warp-tape-reset"),
    Case(
        "tapes in a list",
        """
        tapes = []
        for step in range(25):
            with wp.Tape() as tape:
                wp.launch(square, dim=50_000, inputs=[x, fresh()])
            tapes.append(tape)  ## pass
        """,
        "kept-tape", "tapes [*] .launches", 2 * SIZE, prelude=ALONE,
    ),
    Case(
        "a slice",
        """
        heads = []
        for step in range(25):
            y = wp.zeros(50_000, dtype=float)
            heads.append(y[:2])  ## heads.append(y[:2].numpy().tolist())
        """,
        "pinned-base", "._ref", SIZE, "wp.clone(y[:2])", prelude=ALONE,
    ),
    Case(
        "arrays shared with PyTorch count once",
        """
        kept = []
        for step in range(25):
            ours, theirs = wp.zeros(50_000, dtype=float), torch.zeros(50_000)
            kept.append((wp.to_torch(ours), ours, wp.from_torch(theirs), theirs))  ## kept[:] = [ours]
        """,
        "stored-data", "kept", 2 * SIZE, prelude=MIXED,
    ),
    Case(
        "a tensor that pins a Warp array and its gradient",
        """
        kept = []
        for step in range(25):
            kept.append(wp.to_torch(fresh(), requires_grad=False))  ## kept[:] = [fresh()]
        """,
        "stored-data", "kept", 2 * SIZE, prelude=MIXED,
    ),
    Case(
        "a tape on a ctx",
        """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value):
                y = fresh()
                with wp.Tape() as ctx.tape:
                    wp.launch(square, dim=50_000, inputs=[x, y])
                return value * 2
            @staticmethod
            def backward(ctx, grad):
                return grad
        weight, losses = torch.ones((), requires_grad=True), []
        for step in range(25):
            loss = Square.apply(weight)
            loss.backward()
            losses.append(loss)  ## losses.append(loss.item())
        """,
        "ctx-state", ".tape", 2 * SIZE, "ctx.tape", prelude=MIXED,
    ),
]  # fmt: skip


@each(CASES)
def test_leak(workspace, case):
    case.check_leak(workspace)


@each(CASES[1:])
def test_healthy_twin(workspace, case):
    case.check_twin(workspace)
