"""Tells data that each step works on, such as a KV cache, from data that is only gathered, such as predictions."""

import ast
import operator
import sys
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType

from unleak.heap import frames
from unleak.heap.shape import Role
from unleak.journal import source
from unleak.protocol import Growth, LoopState
from unleak.snapshot.mechanisms import Suspect
from unleak.snapshot.samples import Sample

_RANGE_ITERATOR = type(iter(range(0)))


class _Use(Enum):
    READ = auto()
    EXTENDED = auto()
    REPLACED = auto()


def is_working_state(suspect: Suspect, growth: Growth) -> bool:
    """A variable that a library's loop reads, or an array that is replaced by a larger one and then used."""
    sample, blame = suspect.sample, suspect.blame
    if _is_in_librarys_call(sample):
        places = ((frame.f_code.co_filename, frame.f_lineno or 0, name) for frame, name in _variables_of(sample))
        return any(is_worked_on(source.parse(file), line, name) for file, line, name in places)
    is_resized = growth.members == (growth.key,) and sample.heap.shape(suspect.holder).role is Role.ARRAY
    return is_resized and not (blame and blame.direct and suspect.blamer.only_extends(blame, sample.route))


def is_librarys_record(suspect: Suspect) -> bool:
    """What a library's call notes about its own steps, as a test runner does. It has no arrays."""
    has_arrays = any(site.buffers and gain.own > 0 for site, gain in suspect.gains)
    return _is_in_librarys_call(suspect.sample) and not has_arrays


def _is_in_librarys_call(sample: Sample) -> bool:
    return sample.root.is_library_call and sample.route[0].label != "self"


def _variables_of(sample: Sample) -> Iterator[tuple[FrameType, str]]:
    """Its own, and those of the calls that it was passed on to: by itself, or among keyword arguments."""
    root, on_route = sample.root, {id(ref.target) for ref in sample.route}
    for frame in frames.stack(root.innermost or root.frame):
        for name, value in frames.variables(frame):
            if not on_route.isdisjoint(map(id, (value, *(value.values() if type(value) is dict else ())))):
                yield frame, name
        if frame is root.frame:
            return


def last_step(loop: LoopState) -> int | None:
    """The step at which a running loop ends, if it goes over a `range`. Of nested ranges, the longest is taken."""
    file, first = loop.location.file, loop.location.line
    stack = (frame for frame in frames.stack(sys._getframe()) if frame.f_code.co_filename == file)
    inside = (frame for frame in stack if first <= (frame.f_lineno or 0) <= loop.last_line)
    ranges = [value for frame in inside for value in frames.temporaries(frame) if type(value) is _RANGE_ITERATOR]
    return loop.iterations + max(map(operator.length_hint, ranges)) if ranges else None


def is_worked_on(module: ast.Module, line: int, name: str) -> bool:
    """Whether the loops around `line` read the variable, or make it anew, and do not merely add to it."""
    loops = (node for node in ast.walk(module) if isinstance(node, ast.For | ast.AsyncFor | ast.While))
    around = (loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0))
    uses = {use for loop in around for statement in loop.body for use in _uses(statement, name)}
    return _Use.READ in uses or uses == {_Use.REPLACED}


def _uses(node: ast.AST, name: str) -> Iterator[_Use]:
    match node:
        case ast.Assign(targets=[ast.Name(id=found)], value=value) if found == name:
            yield _Use.EXTENDED if _Use.READ in _uses(value, name) else _Use.REPLACED
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target) if _variable(target) == name:
            yield _Use.EXTENDED
        case ast.Expr(value=ast.Call(func=method)) if _variable(method) == name:  # such as `append`
            yield _Use.EXTENDED
        case ast.Name(found, context) if found == name:
            yield _Use.READ if isinstance(context, ast.Load) else _Use.REPLACED
        case ast.Call(func=ast.Name(id="len")) | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _uses(child, name)


def _variable(expression: ast.expr) -> str:
    match expression:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner) | ast.Subscript(value=owner) | ast.Call(func=owner):
            return _variable(owner)
    return ""
