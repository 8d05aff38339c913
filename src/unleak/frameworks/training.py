"""What `unleak peak` knows of training. Only PyTorch has modules, optimizers and a log of its allocations."""

import dis
import sys
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from types import FrameType, FunctionType
from typing import Any

from unleak.edits import Action, Edit
from unleak.frameworks.numpy_arrays import NumPy
from unleak.frameworks.pytorch import PyTorch
from unleak.frameworks.pytorch.allocations import AllocationLog
from unleak.frameworks.pytorch.nodes import SAVED
from unleak.frameworks.pytorch.tensors import RELEASING_FUNCTION, WORDING
from unleak.heap import frames, passive
from unleak.peak_data import HoldKind, Part, Place

__all__ = ["RELEASING_FUNCTION", "WORDING", "AllocationLog"]


class TrainingCall(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    NEW_OPTIMIZER = auto()
    PROFILER = auto()  # of which there can be only one


# By the module and the qualified name.
CALLS = {
    ("torch.nn.modules.module", "Module._call_impl"): TrainingCall.FORWARD,
    ("torch.autograd", "backward"): TrainingCall.BACKWARD,
    ("torch.autograd", "grad"): TrainingCall.BACKWARD,
    ("torch.optim.optimizer", "Optimizer.profile_hook_step.<locals>.wrapper"): TrainingCall.OPTIMIZER,
    ("torch.optim.optimizer", "Optimizer.__init__"): TrainingCall.NEW_OPTIMIZER,
    ("torch.autograd.profiler", "profile._prepare_trace"): TrainingCall.PROFILER,
}
LOGGED_FRAMEWORK = PyTorch
PLAIN_ARRAYS = NumPy  # which are no framework's memory
KEEP_GRAPH = "retain_graph"
DROP_KEEP_GRAPH = Edit(Action.OMIT, subject=KEEP_GRAPH)
RELEASE_ATTRIBUTE = "Pass it to `ctx.save_for_backward(...)`, or derive the Function from `unleak.autograd.Function`."
HARMLESS_TO_GRADIENTS = ("no_grad", "zero_grad", "requires_grad")  # names with "grad" in them that read none
WITHOUT_GRAPH = (".item()", ".detach()", ".tolist()")


def new_log(folder: str) -> AllocationLog:
    return AllocationLog(sys.modules[PyTorch.module], folder)


def is_recording_graph() -> bool:
    return bool(sys.modules[PyTorch.module]._C.is_grad_enabled())


def subject(frame: FrameType) -> object:
    """The module, the optimizer or the outputs for which one of the `CALLS` was made."""
    name, first = next(frames.variables(frame))
    return first[0] if name == "args" and type(first) is tuple else first


def keeps_graph(backward: FrameType) -> bool:
    """Whether it was asked to, without a higher derivative that would need it."""
    given = dict(frames.variables(backward))
    return given[KEEP_GRAPH] is True and given[PyTorch.recording_argument] is False


def module_names(called: object, variables: Iterable[tuple[str, object]]) -> dict[int, str]:
    """By id, starting from the first variable that leads to the module, or else from its class."""
    base = sys.modules[PyTorch.module].nn.Module
    named = (_names_under(name, value) for name, value in variables if issubclass(type(value), base))
    own = next((names for names in named if id(called) in names), None)
    return own or _names_under(passive.class_name(type(called)), called)


def _names_under(first: str, outermost: object) -> dict[int, str]:
    """Layers that differ only in their number share a name."""
    names, pending = {id(outermost): first}, [outermost]
    for module in pending:  # grows as it goes
        for name, child in _registry(module, "_modules"):
            if id(child) not in names:
                is_numbered = name.isdigit() and bool(_registry(child, "_modules"))
                own = "[*]" if is_numbered else f"[{name}]" if name.isdigit() else f".{name}"
                names[id(child)] = names[id(module)] + own
                pending.append(child)
    return names


def _registry(module: object, name: str) -> list[tuple[str, Any]]:
    found = passive.attributes(module).get(name)
    return list(dict.items(found)) if issubclass(type(found), dict) else []  # type: ignore[arg-type]


def roles(obj: object) -> Iterator[tuple[Part, object]]:
    """The arrays to which this object gives a role."""
    if not PyTorch.is_loaded():
        return
    torch, cls = sys.modules[PyTorch.module], type(obj)
    if issubclass(cls, torch.nn.Module):
        yield from ((Part.PARAMETERS, a) for name in ("_parameters", "_buffers") for _, a in _registry(obj, name))
    elif issubclass(cls, torch.nn.Parameter):
        yield Part.PARAMETERS, obj
    elif issubclass(cls, torch.optim.Optimizer):
        for parameter, state in _registry(obj, "state"):
            yield Part.PARAMETERS, parameter
            for value in dict.values(state) if type(state) is dict else ():
                yield from ((Part.OPTIMIZER, array) for array in (value if type(value) is list else [value]))


def version(gradient: object) -> int:
    """It rises when backward adds to the gradient."""
    if not PyTorch.is_loaded() or not issubclass(type(gradient), base := sys.modules[PyTorch.module]._C.TensorBase):
        return 0
    return int(base._version.__get__(gradient))


def hold_kind(label: str) -> HoldKind:
    """Of an edge from a node to something that is not one."""
    if not label.startswith(SAVED):
        return HoldKind.ATTRIBUTE
    return HoldKind.SAVED_RESULT if label.startswith(f"{SAVED}result") else HoldKind.SAVED_INPUT


def stored_at(node: object, attribute: str) -> Place | None:
    """The line of a custom Function that sets this attribute of its `ctx`."""
    function = passive.class_namespace(type(node)).get("_forward_cls")
    members = passive.class_namespace(function) if isinstance(function, type) else {}
    for method in (members.get(name) for name in ("forward", "setup_context")):
        plain = method.__func__ if type(method) is staticmethod else method
        for instruction in dis.get_instructions(plain) if type(plain) is FunctionType else ():
            if instruction.opname == "STORE_ATTR" and instruction.argval == attribute and instruction.positions:
                return plain.__code__.co_filename, instruction.positions.lineno or 0  # type: ignore[union-attr]
    return None
