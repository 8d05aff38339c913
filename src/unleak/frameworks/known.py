"""Leaks that a library causes, and the workaround for each."""

import re
import sys
from dataclasses import dataclass

from unleak.edits import Action, Edit
from unleak.findings import Kind
from unleak.heap import passive


@dataclass(frozen=True)
class KnownLeak:
    """A pattern for a finding, and the words that replace its own. The first row that matches wins.

    `path` is matched against the reference path, written as `Class label Class label …` after one of `held`, `cycle`
    and `native`. `call` is matched against the qualified names of the library functions that the program has called.
    """

    name: str
    library: str
    path: str
    explanation: str
    fix: str
    call: str = ""
    versions: tuple[str, str] | None = None  # the oldest and the newest that leak. None for all
    kind: Kind | None = None  # for a leak whose kind cannot be told from the heap
    made_by: str = ""  # a compiled function, whose call is the line to blame
    holder: str = ""  # a holder in native code. The row then applies only if memory rises during `call`
    edits: tuple[Edit, ...] = ()  # tried before the finding's own

    def affects_loaded_version(self) -> bool:
        if self.versions is None:
            return self.library in sys.modules
        module = passive.attributes(sys.modules.get(self.library))
        version = module.get("__version__") or passive.attributes(module.get("config")).get("version")
        oldest, newest = self.versions
        return type(version) is str and _release(oldest) <= _release(version) <= _release(newest)


@dataclass(frozen=True)
class HiddenCache:
    """A cache in native code. It is blamed if calling `emptied_by` in a snapshot frees the memory that has grown."""

    name: str
    holder: str
    emptied_by: str
    turned_on_by: str  # a function that the program calls
    explanation: str
    fix: str
    edits: tuple[Edit, ...]

    @property
    def library(self) -> str:
        return self.emptied_by.partition(".")[0]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


_WRAP = (
    "PyTorch record a graph even under `dr.suspend_grad()`, and the Dr.Jit result keeps that graph "
    "alive with all its activations."
)
_WRAP_FIX = "When you need no gradient, put the wrapped function's body under `torch.no_grad()`."
_OWN_WRAP = Edit(Action.RENAME, "unleak.wrap", "drjit.wrap")
_NEW_TAPE = "Make a new tape for each step: `with wp.Tape() as tape:`."

KNOWN_LEAKS = (
    KnownLeak(
        "drjit-wrap",
        "drjit",
        r"Stored memory of Tensor \.grad_fn",
        f"keeps a result of `dr.wrap`, which makes {_WRAP}",
        f"{_WRAP_FIX} Or replace `dr.wrap` with `unleak.wrap`, which records a graph only when one is needed.",
        edits=(Edit(Action.DECORATE, "torch.no_grad()", "drjit.wrap"), _OWN_WRAP),
        call=r"WrapADOp\.eval",
        versions=("1.0.0", "1.5.0"),
    ),
    KnownLeak(
        "drjit-wrap-cycle",
        "drjit",
        r"^cycle .*WrapADOp",
        "calls a `dr.wrap` function. Each call leaves a reference cycle that keeps its inputs, its result and "
        "PyTorch's graph until Python's garbage collector runs.",
        "Replace `dr.wrap` with `unleak.wrap`, or call `gc.collect(0)` after each step.",
        edits=(_OWN_WRAP,),
        call=r"WrapADOp\.eval",
        versions=("1.0.0", "1.5.0"),
    ),
    KnownLeak(
        "drjit-wrap-ad",
        "drjit",
        r"^native",
        f"calls a `dr.wrap_ad` function whose result is kept. `wrap_ad` makes {_WRAP}",
        _WRAP_FIX,
        edits=(Edit(Action.DECORATE, "torch.no_grad()", "drjit.wrap_ad"),),
        call=r"wrap_ad\..*\.eval",
        versions=("0.4.0", "0.4.6"),
        kind=Kind.KEPT_GRAPH,
    ),
    KnownLeak(
        "warp-tape-reset",
        "warp",
        r"Tape \.gradients",
        "adds this step's arrays to a tape that is reused. `Tape.reset()` clears the recorded launches but not "
        "`Tape.gradients`, which keeps every array and its gradient.",
        f"{_NEW_TAPE} Or allocate the arrays once, outside the loop.",
        call=r"Tape\.reset",
    ),
    KnownLeak(
        "warp-tape-zero",
        "warp",
        r"Tape \.(launches|gradients)",
        "records on a tape that is reused. `Tape.zero()` only sets gradients to zero: the tape keeps every launch, "
        "array and gradient, and backward replays them all.",
        _NEW_TAPE,
        call=r"Tape\.zero",
    ),
    KnownLeak(
        "warp-from-torch",
        "warp",
        r"^native",
        "calls `wp.from_torch` on a tensor that requires grad. This Warp version then allocates a gradient buffer "
        "at every call, and never frees it.",
        "Upgrade to Warp 0.10.1 or later, or pass `tensor.detach()`.",
        edits=(Edit(Action.WRAP, "{}.detach()"),),
        call=r"from_torch",
        versions=("0.9.0", "0.9.0"),
    ),
    KnownLeak(
        "torchdiffeq-adjoint",
        "torchdiffeq",
        r"^cycle .*OdeintAdjointMethodBackward \.func",
        "stores a solution of `odeint_adjoint` on the ODE module, and the solution's autograd graph refers back to "
        "that module. Python's garbage collector cannot free this cycle if the solution was indexed or is a tuple.",
        "Import `odeint_adjoint` from `unleak.ode`, detach the solution before you store it, or run with `--collect`.",
        edits=(Edit(Action.RENAME, "unleak.ode.odeint_adjoint", "torchdiffeq.odeint_adjoint"),),
    ),
    KnownLeak(
        "torch-save-on-cpu",
        "torch",
        r"^cycle .*Backward\d* saved \w+ tuple \[\*\]",
        "records a graph under `save_on_cpu()`, and backward never runs on it. A tensor that is already on the CPU is "
        "saved without a copy, so the graph refers to itself. Only backward breaks this cycle: Python's garbage "
        "collector cannot see it.",
        "Put the passes that need no gradient under `torch.no_grad()`, or use `save_on_cpu()` only on a GPU.",
        edits=(Edit(Action.UNDER, "torch.no_grad()"),),
        call=r"save_on_cpu\..*pack_to_cpu",
    ),
    KnownLeak(
        "torch-jit-trace",
        "torch",
        r"^native",
        "traces the model again at every step. TorchScript keeps the types and graphs of every `torch.jit.trace` "
        "call until the program ends.",
        "Trace once, before the loop: the traced module shares its parameters with the original. "
        "If you trace to save a checkpoint, save the `state_dict()` instead, or trace in a child process.",
        call=r"trace|trace_module",
        kind=Kind.RECOMPILATION,
        holder="TorchScript's compilation unit",
    ),
    KnownLeak(
        "itertools-cycle",
        "itertools",
        r"^held .*\bcycle <internal>",
        "makes an `itertools.cycle`, which saves every item of its first pass in order to repeat them. "
        "Over a data loader, that is the whole data set.",
        "Restart the iterable instead: `while True: yield from loader`.",
    ),
    KnownLeak(
        "itertools-tee",
        "itertools",
        r"^held .*\b_tee_dataobject <internal>",
        "makes iterators with `itertools.tee`, which saves every item until all of them have read it.",
        "Advance all the iterators together, or `del` the one that you no longer read.",
        made_by="tee",
    ),
)

HIDDEN_CACHES = (
    HiddenCache(
        "torch-autocast-cache",
        "autocast's cache of casts",
        "torch.clear_autocast_cache",
        "autocast",
        "keeps one autocast block open across all steps. Autocast caches the cast of each new tensor that requires "
        "grad, and the tensor too, until the outermost block ends.",
        "Move the autocast block inside the loop, or pass it `cache_enabled=False`.",
        (Edit(Action.ADD_KEYWORD, "cache_enabled=False", "autocast"),),
    ),
)
