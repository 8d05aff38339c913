"""Where the loops of a piece of code are."""

import ast
import functools
import opcode
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from unleak.journal import source

_BACKWARD_JUMPS = frozenset(
    number for name, number in opcode.opmap.items() if "BACKWARD" in name and "NO_INTERRUPT" not in name
)
_COMPREHENSIONS = {ast.ListComp: "<listcomp>", ast.SetComp: "<setcomp>", ast.DictComp: "<dictcomp>"}
_INLINED = sys.version_info >= (3, 12)


class Span(NamedTuple):
    file: str
    header: int
    body: int  # the last line on which a new iteration can begin
    end: int
    scope: str  # the name of the code object that runs it
    is_call: bool = False  # it is a whole function, which something other than a Python loop calls again and again
    is_comprehension: bool = False
    is_recursion: bool = False  # it is a function that calls itself

    def covers(self, line: int) -> bool:
        return self.header <= line <= self.end


def may_loop(code: CodeType) -> bool:
    return not _BACKWARD_JUMPS.isdisjoint(code.co_code[::2])


def of_code(code: CodeType) -> tuple[Span, ...]:
    """Outer loops come before the loops inside them."""
    whole = of_call(code)
    own = (span for span in of_file(code.co_filename) if span.scope == code.co_name)
    return tuple(span for span in own if whole.header <= span.end and span.header <= whole.end)


def of_call(code: CodeType) -> Span:
    last = max((line for _, _, line in code.co_lines() if line), default=0)
    return Span(code.co_filename, code.co_firstlineno, code.co_firstlineno, last, code.co_name, is_call=True)


def innermost(file: str, line: int) -> Span | None:
    """The loop that starts on this line, or else the closest one around it."""
    around = [span for span in of_file(file) if span.covers(line)]
    return next((span for span in around if span.header == line), around[-1] if around else None)


@functools.lru_cache(maxsize=512)
def of_file(file: str) -> tuple[Span, ...]:
    return tuple(_spans(file, source.parse(file), "<module>"))


def _spans(file: str, parent: ast.AST, scope: str) -> Iterator[Span]:
    for node in ast.iter_child_nodes(parent):
        inner = scope
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                inner = node.name
            case ast.Lambda():
                inner = "<lambda>"
            case ast.For() | ast.AsyncFor() | ast.While():
                first = node.body[0]
                while isinstance(first, ast.Try):  # `try:` itself may have no instruction
                    first = first.body[0]
                body = first.lineno if hasattr(first, "body") else first.end_lineno or first.lineno
                yield Span(file, node.lineno, body, node.body[-1].end_lineno or node.lineno, scope)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                name = _COMPREHENSIONS.get(type(node))
                inner = "<genexpr>" if name is None else scope if _INLINED else name
                end = node.end_lineno or node.lineno
                yield Span(file, node.lineno, end, end, inner, is_comprehension=True)
        yield from _spans(file, node, inner)
