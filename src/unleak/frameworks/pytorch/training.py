"""PyTorch's modules, optimizers and backward passes, as `unleak peak` sees them."""

import dis
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any, ClassVar

from unleak.frameworks.pytorch.allocations import ProfilerLog
from unleak.frameworks.pytorch.modules import registry
from unleak.frameworks.pytorch.nodes import SAVED
from unleak.frameworks.pytorch.vocabulary import VOCABULARY
from unleak.frameworks.trainer import Trainer, TrainingCall
from unleak.heap import frames, passive
from unleak.heap.graph import Search
from unleak.peak_data import HoldKind, Part, Place


class PyTorchTrainer(Trainer):
    calls: ClassVar[Mapping[tuple[str, str], TrainingCall]] = {
        ("torch.nn.modules.module", "Module._call_impl"): TrainingCall.FORWARD,
        ("torch.autograd", "backward"): TrainingCall.BACKWARD,
        ("torch.autograd", "grad"): TrainingCall.BACKWARD,
        ("torch.optim.optimizer", "Optimizer.profile_hook_step.<locals>.wrapper"): TrainingCall.OPTIMIZER,
        ("torch.optim.optimizer", "Optimizer.__init__"): TrainingCall.NEW_OPTIMIZER,
        ("torch.autograd.profiler", "profile._prepare_trace"): TrainingCall.PROFILER,
    }

    def __init__(self, library: Any) -> None:
        self._torch = library

    def new_log(self, folder: str) -> ProfilerLog:
        return ProfilerLog(self._torch, folder)

    def is_recording_graph(self) -> bool:
        return bool(self._torch._C.is_grad_enabled())

    def subject(self, frame: FrameType) -> object:
        name, first = next(frames.variables(frame))
        return first[0] if name == "args" and type(first) is tuple else first

    def keeps_graph(self, backward: FrameType) -> bool:
        given = dict(frames.variables(backward))
        return given[VOCABULARY.keeping_argument] is True and given[VOCABULARY.recording_argument] is False

    def module_names(self, called: object, variables: Iterable[tuple[str, object]]) -> dict[int, str]:
        base = self._torch.nn.Module
        named = (_names_under(name, value) for name, value in variables if issubclass(type(value), base))
        own = next((names for names in named if id(called) in names), None)
        return own or _names_under(passive.class_name(type(called)), called)

    def roles(self, obj: object) -> Iterator[tuple[Part, object]]:
        torch, cls = self._torch, type(obj)
        if issubclass(cls, torch.nn.Module):
            yield from ((Part.PARAMETERS, a) for name in ("_parameters", "_buffers") for _, a in registry(obj, name))
        elif issubclass(cls, torch.nn.Parameter):
            yield Part.PARAMETERS, obj
        elif issubclass(cls, torch.optim.Optimizer):
            for parameter, state in registry(obj, "state"):
                yield Part.PARAMETERS, parameter
                for value in dict.values(state) if type(state) is dict else ():
                    yield from ((Part.OPTIMIZER, array) for array in (value if type(value) is list else [value]))

    def version(self, gradient: object) -> int:
        base = self._torch._C.TensorBase
        return int(base._version.__get__(gradient)) if issubclass(type(gradient), base) else 0

    def hold_kind(self, label: str) -> HoldKind:
        if not label.startswith(SAVED):
            return HoldKind.ATTRIBUTE
        return HoldKind.SAVED_RESULT if label.startswith(f"{SAVED}result") else HoldKind.SAVED_INPUT

    def stored_at(self, node: object, attribute: str) -> Place | None:
        function = passive.class_namespace(type(node)).get("_forward_cls")
        members = passive.class_namespace(function) if isinstance(function, type) else {}
        for method in (members.get(name) for name in ("forward", "setup_context")):
            plain = method.__func__ if type(method) is staticmethod else method
            for instruction in dis.get_instructions(plain) if type(plain) is FunctionType else ():
                if instruction.opname == "STORE_ATTR" and instruction.argval == attribute and instruction.positions:
                    return plain.__code__.co_filename, instruction.positions.lineno or 0  # type: ignore[union-attr]
        return None


def _names_under(first: str, outermost: object) -> dict[int, str]:
    """Names for `outermost` and its submodules, by id. Blocks that differ only in their index share a name."""
    names = {id(outermost): first}
    for module in Search([outermost], lambda module: (child for _, child in registry(module, "_modules"))):
        for name, child in registry(module, "_modules"):
            is_numbered = name.isdigit() and bool(registry(child, "_modules"))
            own = "[*]" if is_numbered else f"[{name}]" if name.isdigit() else f".{name}"
            names.setdefault(id(child), names[id(module)] + own)
    return names
