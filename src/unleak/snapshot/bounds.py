"""The number of items at which a container stops growing, where the program's text shows it."""

import ast
from collections.abc import Iterable, Iterator

from unleak.heap import passive
from unleak.heap.roots import Root
from unleak.heap.sites import Reference
from unleak.journal import source
from unleak.snapshot.candidates import name_of
from unleak.snapshot.statements import last_name

_REMOVING = ("pop", "popleft", "popitem", "clear", "remove", "heappop")
_CHANGING_FUNCTIONS = ("heappush", "heappop", "insort", "insort_left", "insort_right")
# The operators of such a test, with the length on its left and with the length on its right.
_IS_FULL = (ast.Gt, ast.GtE, ast.Eq), (ast.Lt, ast.LtE, ast.Eq)
_HAS_ROOM = (ast.Lt, ast.LtE), (ast.Gt, ast.GtE)


def shown_bound(route: list[Reference], file: str, roots: Iterable[Root]) -> int | None:
    """The limit that code in `file` puts on the container at the end of `route`. `roots` supply variables' values."""
    name = name_of(route[-1])
    scopes = [passive.attributes(ref.source) for ref in reversed(route[1:])] + [dict(root.edges) for root in roots]
    limits = (_number(limit, scopes) for node in ast.walk(source.parse(file)) for limit in _limits(node, name))
    return min((limit for limit in limits if type(limit) is int and limit > 0), default=None) if name else None


def _limits(node: ast.AST, name: str | None) -> Iterator[ast.expr]:
    match node:
        case ast.If() | ast.While() if _removes(node.body, name):
            yield from _compared(node.test, name, *_IS_FULL)
        case ast.If(test=test, body=body, orelse=orelse):
            if _adds(body, name):
                yield from _compared(test, name, *_HAS_ROOM)
            elif _adds(orelse, name):
                yield from _compared(test, name, *_IS_FULL)
        case ast.Delete(targets=[ast.Subscript(value=held, slice=ast.Slice(lower=None, upper=ast.UnaryOp() as end))]):
            yield from [end.operand] if last_name(held) == name else []
        case ast.Assign(targets=[target], value=ast.Subscript(slice=ast.Slice(lower=ast.UnaryOp() as end, upper=None))):
            yield from [end.operand] if last_name(target) == name else []
        case ast.Assign(targets=[ast.Subscript(value=held, slice=ast.BinOp(op=ast.Mod(), right=limit))]):
            yield from [limit] if last_name(held) == name else []


def _compared(
    test: ast.expr, name: str | None, when_left: tuple[type, ...], when_right: tuple[type, ...]
) -> Iterator[ast.expr]:
    """What the container's length is compared with, by one of the operators for the side that it is on."""
    match test:
        case ast.Compare(left=left, ops=[operator], comparators=[right]):
            for length, limit, operators in ((left, right, when_left), (right, left, when_right)):
                match length:
                    case ast.Call(func=ast.Name(id="len"), args=[held]) if isinstance(operator, operators):
                        yield from [limit] if last_name(held) in (name, "self") else []


def _parts(body: list[ast.stmt]) -> Iterator[ast.AST]:
    return (part for statement in body for part in ast.walk(statement))


def _removes(body: list[ast.stmt], name: str | None) -> bool:
    for part in _parts(body):
        match part:
            case ast.Call(func=function) if last_name(function) in _REMOVING and _acts_on(part, name):
                return True
            case ast.Delete(targets=[held]) | ast.Assign(targets=[ast.Name() | ast.Attribute() as held]):
                if last_name(held) == name:
                    return True
    return False


def _adds(body: list[ast.stmt], name: str | None) -> bool:
    return any(isinstance(part, ast.Call | ast.Subscript) and _acts_on(part, name) for part in _parts(body))


def _acts_on(part: ast.Call | ast.Subscript, name: str | None) -> bool:
    """The standard library's heaps and sorted lists are changed by functions, which take them first."""
    match part:
        case ast.Call(func=function, args=[held, *_]) if last_name(function) in _CHANGING_FUNCTIONS:
            return last_name(held) == name
    return last_name(part) == name


def _number(expression: ast.expr, scopes: list[dict[str, object]]) -> object:
    match expression:
        case ast.Constant(value=value):
            return int(value) if type(value) is float and value.is_integer() else value
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self"), attr=name):
            return next((scope[name] for scope in scopes if name in scope), None)
        case ast.Attribute(value=owner, attr=name):
            return passive.attributes(_number(owner, scopes)).get(name)
        case ast.Subscript(value=owner, slice=ast.Constant(value=str(key))):
            return dict.get(found, key) if type(found := _number(owner, scopes)) is dict else None
    return None
