"""A `torch.autograd.Function` that lets go of everything on `ctx` once backward has run.

The release is attached to the graph node (`ctx` is the node), not to the user's `backward`. So it happens once, after
the outermost `backward` returns, wherever that was inherited from, and `torch.compile` traces only the user's code.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

__all__ = ["Function"]

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

# The methods through which the engine runs a node. Not every version of PyTorch has the second.
_ENGINE_ENTRY_POINTS = ("apply", "apply_boxed")

_keeps_graph: Any = getattr(getattr(torch._C, "_autograd", None), "_get_current_graph_task_keep_graph", None)
_CAN_RELEASE = _keeps_graph is not None and hasattr(getattr(torch.autograd.Function, "_backward_cls", None), "apply")

# Whether the running backward keeps its graph. If PyTorch cannot say, the safe answer is yes.
is_graph_retained: Callable[[], bool] = _keeps_graph or (lambda: True)

if not _CAN_RELEASE:
    warnings.warn(
        f"PyTorch {torch.__version__} lacks the internals that unleak.autograd.Function needs, so it behaves as "
        "torch.autograd.Function and releases nothing. Delete large attributes of ctx at the end of backward yourself.",
        RuntimeWarning,
        stacklevel=2,
    )


def skipped_by_compiler(function: _Callable, with_callees: bool = False) -> _Callable:
    """Keep `torch.compile` from compiling this frame by itself when it falls back to eager mode around it.

    `torch.compiler.disable` would import the compiler, slow each call and also cover the user's code below the frame.
    """
    with contextlib.suppress(AttributeError):  # without it the results are the same, after a graph break
        frames = torch._C._dynamo.eval_frame
        callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    return function


def _then_release(run_node: Callable[..., Any]) -> Callable[..., Any]:
    @skipped_by_compiler
    def run_and_release(ctx: Any, *grad_outputs: Any) -> Any:
        if ctx._unleak_released:
            _refuse_second_backward(ctx)
        # No `finally`: PyTorch keeps the saved tensors of a node that raised, so that backward can be tried again.
        grad_inputs = run_node(ctx, *grad_outputs)
        if not is_graph_retained():
            vars(ctx).clear()
            ctx._unleak_released = True
        return grad_inputs

    return run_and_release


@skipped_by_compiler
def _refuse_second_backward(ctx: Any) -> None:
    # This raises PyTorch's own error, even if nothing was saved. It cannot serve as the test for a second backward,
    # because a checkpoint lets saved tensors be unpacked only once.
    _ = ctx.saved_tensors
    # Reached when another node's backward ran this one by hand, so the engine has not marked it as freed.
    raise RuntimeError(
        f"Trying to run {type(ctx).__name__} a second time, but the attributes of its ctx have been released. "
        "Specify retain_graph=True if you need to backward through the graph a second time."
    )


@skipped_by_compiler
def _make_releasing(node_class: Any) -> None:
    """Change a node class in place. PyTorch makes one for each Function, so no other Function is affected."""
    for name in _ENGINE_ENTRY_POINTS:
        # Taken from the base, so that two threads arriving together cannot wrap each other's wrapper.
        if run_node := getattr(node_class.__base__, name, None):
            setattr(node_class, name, _then_release(run_node))
    node_class._unleak_released = False


class _PreparedApply:
    """Gives PyTorch's own `apply`, after making the Function's node class release.

    The node class does not exist yet in `__init_subclass__`, and `torch.compile` does not recognise a Function with
    another metaclass, so the look-up of `apply` is the first chance.
    """

    @skipped_by_compiler
    def __get__(self, instance: object, function: Any) -> Any:
        if not hasattr(function._backward_cls, "_unleak_released"):
            _make_releasing(function._backward_cls)
        return super(Function, function).apply  # type: ignore[misc]  # mypy cannot tell that it is a subclass


def _releasing_under_transforms(setup_context: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.func` builds a node class of its own on each call, which only `setup_context` gets to see."""

    @functools.wraps(setup_context)
    @skipped_by_compiler
    def prepare_and_set_up(ctx: Any, inputs: Any, output: Any) -> Any:
        if not hasattr(ctx, "_unleak_released") and not torch.compiler.is_compiling():
            _prepare_if_generated(ctx)
        return setup_context(ctx, inputs, output)

    vars(prepare_and_set_up)["_unleak_prepares"] = True
    return prepare_and_set_up


@skipped_by_compiler
def _prepare_if_generated(ctx: Any) -> None:
    """Leave alone the node of a plain Function that merely borrows a `setup_context`."""
    node = ctx
    while hasattr(node, "_pt_inner_ctx"):  # one proxy for each level of vmap
        node = node._pt_inner_ctx
    # The Functions generated for grad and jvp derive from a private base of the public class.
    owner = getattr(node, "_forward_cls", torch.autograd.Function)
    if node is not ctx or not issubclass(owner, torch.autograd.Function):
        _make_releasing(type(node))


class Function(torch.autograd.Function):
    """Use in place of `torch.autograd.Function`.

    Every attribute put on `ctx` is dropped when backward has run, unless the graph is retained. A second backward
    then raises PyTorch's usual error. A node whose backward raised, or has not run, keeps its attributes.
    """

    # Hidden from type checkers, which should go on seeing PyTorch's signatures.
    if not TYPE_CHECKING and _CAN_RELEASE:
        apply = _PreparedApply()

        def __init_subclass__(cls, **kwargs: Any) -> None:
            super().__init_subclass__(**kwargs)
            setup_context = cls.setup_context
            if (
                inspect.isfunction(setup_context)  # wrapping a classmethod would tie it to this class
                and setup_context is not Function.setup_context
                and not hasattr(setup_context, "_unleak_prepares")
            ):
                cls.setup_context = staticmethod(_releasing_under_transforms(setup_context))
