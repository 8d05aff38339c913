"""Writes an edit into a file. Most can go in several places, of which the likeliest comes first."""

import re
from collections.abc import Callable, Iterator, Sequence

import libcst as cst

from unleak.edits import Edit, mentions
from unleak.fix.syntax import Loop, SourceFile, Statement, last_name, walk
from unleak.frameworks.probes import GRADIENT_WORDS

_Changes = dict[cst.CSTNode, Sequence[cst.CSTNode]]
_JUMPS = (cst.Return, cst.Break, cst.Continue, cst.Raise)


def versions(content: bytes, edit: Edit, line: int, loop_line: int | None) -> Iterator[bytes]:
    """`line` is the blamed one, and `loop_line` that of the finding's loop in this file, or the last to enclose."""
    try:
        file = SourceFile(content)
        if file.module.bytes == content and (blamed := file.at(line)):
            rewriter = _Rewriter(file, edit, blamed, file.at(loop_line) if loop_line else None)
            for changes in getattr(rewriter, edit.action.name.lower())():
                yield file.changed(changes)
    except (cst.ParserSyntaxError, cst.CSTValidationError):  # a subject such as `layers[*]` is no expression
        return


class _Rewriter:
    """It has a method for each action."""

    def __init__(self, file: SourceFile, edit: Edit, blamed: cst.CSTNode, step: cst.CSTNode | None) -> None:
        self._file, self._code, self._subject = file, edit.code, edit.subject
        self._blamed, self._step, self._wrapped = blamed, step, edit.parts
        self._edits = edit, *edit.together
        self._function = file.function_of(blamed)
        body = getattr(blamed, "body", None)
        self._parts = [child for child in blamed.children if child is not body]  # without a compound one's block

    def _in_blamed(self, kind: type[cst.CSTNodeT]) -> list[cst.CSTNodeT]:
        return [node for part in self._parts for node in self._file.all(kind, part)]

    def _calls(self, name: str) -> list[cst.Call]:
        return [call for call in self._in_blamed(cst.Call) if last_name(call) == name]

    def _spelled(self, subject: cst.BaseExpression | str = "") -> cst.BaseExpression:
        return self._file.expression(self._file.spelled(self._code, subject))

    def wrap(self) -> Iterator[_Changes]:
        return self._wrap_parts() if self._wrapped else self._wrap_value()

    def _wrap_parts(self) -> Iterator[_Changes]:
        file = self._file
        codes = {node: part.code for part in self._wrapped if (node := file.expression_at(part.extent))}
        if len(codes) == len(self._wrapped):
            yield {node: [file.expression(file.spelled(code, node))] for node, code in codes.items()}

    def _wrap_value(self) -> Iterator[_Changes]:
        stored = [value for part in self._parts for value in _stored(part) if not isinstance(value, cst.BaseNumber)]
        inside = [node for value in stored for node in walk(value)]
        expressions = (node for node in inside if isinstance(node, cst.BaseExpression))
        named = [node for node in expressions if _squeezed(self._file.text(node)) == _squeezed(self._subject)]
        # What is stored may be made from the array, and share its memory or its graph.
        given = [arg.value for value in stored if isinstance(value, cst.Call) for arg in value.args[:1]]
        items = [_item(node) for node in inside if isinstance(node, cst.BaseComp)]
        for value in dict.fromkeys(
            [*named[-1:], *stored[-1:], *items[:1], *(v for v in given if isinstance(v, cst.Name))]
        ):
            if not isinstance(value, cst.Tuple | cst.List | cst.Dict | cst.Lambda | cst.BaseComp | cst.BaseString):
                wrapped = self._spelled(value)
                if isinstance(wrapped, cst.IfExp) and isinstance(next(self._file.around(value)), cst.BaseExpression):
                    wrapped = wrapped.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
                yield {value: [wrapped]}

    convert = wrap

    def capture(self) -> Iterator[_Changes]:
        names = {name.value for name in self._in_blamed(cst.Name)}
        inner = self._file.all(cst.FunctionDef, self._function.body) if self._function else []
        functions: list[cst.Lambda | cst.FunctionDef] = [*self._in_blamed(cst.Lambda)]
        for function in functions + [f for f in inner if f.name.value in names or f is self._blamed]:
            tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
            added = cst.Param(cst.Name(self._subject), default=self._spelled(self._subject), equal=tight)
            yield {function.params: [function.params.with_changes(params=[*function.params.params, added])]}

    def under(self) -> Iterator[_Changes]:
        scopes = [self._step, *self._file.loops_of(self._blamed)[:1], self._function, self._blamed]
        for scope in dict.fromkeys(filter(None, scopes)):
            if any(word in self._file.text(scope) for word in GRADIENT_WORDS) or not isinstance(scope, Statement):
                continue
            function = scope if isinstance(scope, cst.FunctionDef) else self._file.function_of(scope)
            if function and not function.asynchronous and (scope is function or _ends_with(function, scope)):
                yield self._decorated(function)
            elif not (isinstance(scope, cst.FunctionDef) or self._file.all(cst.Yield, scope)):
                block = cst.IndentedBlock([scope.with_changes(leading_lines=[])])
                yield {scope: [cst.With([cst.WithItem(self._spelled())], block, leading_lines=scope.leading_lines)]}

    def _decorated(self, function: cst.FunctionDef) -> _Changes:
        return {function: [function.with_changes(decorators=[*function.decorators, cst.Decorator(self._spelled())])]}

    def decorate(self) -> Iterator[_Changes]:
        marks = {outer for node in self._file.references(self._subject) for outer in self._file.around(node)}
        for function in self._file.all(cst.FunctionDef):
            if not marks.isdisjoint(function.decorators):
                yield self._decorated(function)

    def redecorate(self) -> Iterator[_Changes]:
        for decorator in self._function.decorators if self._function else ():
            if last_name(decorator.decorator) not in ("staticmethod", "classmethod", "property"):
                yield {decorator.decorator: [self._spelled()]}

    def _local(self, subject: str) -> str:
        """The chain starts at a root, but the blamed function may reach the same attribute through `self`."""
        name, scope = subject.rpartition(".")[2], self._function or self._file.module
        if mentions(self._file.text(scope), subject):
            return subject
        alike = (node for node in self._file.all(cst.Attribute, scope) if node.attr.value == name)
        own = (node for node in alike if self._file.function_of(node) is self._function)
        return next(map(self._file.text, own), subject)

    def _added(self, subject: str) -> list[Statement]:
        return self._all_added(lambda _: subject)

    def _all_added(self, name: Callable[[str], str] = str) -> list[Statement]:
        """A method serves all the layers of its class, so their statements become one."""
        codes = dict.fromkeys(self._file.spelled(edit.code, name(edit.subject)) for edit in self._edits)
        return list(map(self._file.statement, codes))

    def before(self) -> Iterator[_Changes]:
        for loop in self._file.loops_of(self._blamed)[:1]:
            yield _at_start(loop, self._all_added(self._local))

    def after(self) -> Iterator[_Changes]:
        if isinstance(self._blamed, cst.SimpleStatementLine):
            yield {self._blamed: [self._blamed, *self._all_added(self._local)]}

    def at_end(self) -> Iterator[_Changes]:
        yield from self._at_ends(self._all_added(self._local), self._all_added())

    def at_step_end(self) -> Iterator[_Changes]:
        if isinstance(self._step, Loop | cst.FunctionDef):
            yield _at_end(self._step, self._all_added())

    def _at_ends(self, local: list[Statement], in_step: list[Statement] | None = None) -> Iterator[_Changes]:
        """Of the blamed line's loop or function, and of the step."""
        own = next(iter(self._file.loops_of(self._blamed)), self._function)
        if own:
            yield _at_end(own, local)
        if isinstance(self._step, Loop | cst.FunctionDef) and self._step is not own:
            if self._step in self._file.around(self._blamed):
                yield _at_end(self._step, local)
            elif in_step:
                yield _at_end(self._step, in_step)

    def undo(self) -> Iterator[_Changes]:
        for call in (call for call in self._calls(self._subject) if call.args):
            owner = self._file.text(call.func).removesuffix(self._subject)
            added = [self._file.statement(f"{owner}{self._code}({self._file.text(call.args[0].value)})")]
            classes = [outer for outer in self._file.around(call) if isinstance(outer, cst.ClassDef)]
            for method in self._file.all(cst.FunctionDef, classes[0]) if classes else ():
                if self._file.text(call.args[0].value) == f"self.{method.name.value}":  # it is how the object ends
                    yield _at_end(method, added)
            yield from self._at_ends(added)

    def release(self) -> Iterator[_Changes]:
        first = self._parts[0] if isinstance(self._blamed, cst.SimpleStatementLine) else None
        if isinstance(first, cst.Expr):
            taken = {name.value for name in self._file.all(cst.Name)}
            name = next(name for name in (self._subject + "_" * count for count in range(99)) if name not in taken)
            for changes in self._at_ends(self._added(name)):
                yield changes | {first: [cst.Assign([cst.AssignTarget(cst.Name(name))], first.value)]}
        elif isinstance(first, cst.Assign):
            target = self._file.text(first.targets[0].target)
            # If a constructor keeps it, the object's maker knows when it is over.
            classes = [outer.name.value for outer in self._file.around(first) if isinstance(outer, cst.ClassDef)]
            for maker in self._file.all(cst.Assign) if classes and target.startswith("self.") else ():
                scope = next(iter(self._file.loops_of(maker)), self._file.function_of(maker))
                if scope and last_name(maker.value) == classes[0]:
                    yield _at_end(scope, self._added(self._file.text(maker.targets[0].target) + target[len("self") :]))
            yield from self._at_ends(self._added(target))

    def clear(self) -> Iterator[_Changes]:
        scope = next(iter(self._file.loops_of(self._blamed)), self._function)
        read = [node for node in self._file.all(cst.Attribute, scope) if node.attr.value == self._subject]
        for owner in dict.fromkeys(self._file.text(node.value) for node in read) if scope else ():
            yield from self._at_ends(self._added(owner))

    def renew(self) -> Iterator[_Changes]:
        for block in self._file.all(cst.With):
            for item in block.items:
                name = self._file.text(item.item)
                if last_name(item.item) not in re.findall(r"\w+", self._subject):
                    continue
                for maker, value in self._assignments(name):
                    changes = _before(block, self._file.statement(f"{name} = {self._file.text(value)}"))
                    if value is maker.value and self._file.function_of(maker) is self._file.function_of(block):
                        yield changes | _without(next(self._file.around(maker)), self._file)
                    yield changes

    def _assignments(self, name: str) -> Iterator[tuple[cst.Assign, cst.Call]]:
        """Those that give the name the result of a call, also as one of several."""
        for maker in self._file.all(cst.Assign):
            sides = maker.targets[0].target, maker.value
            targets, values = ([e.value for e in s.elements] if isinstance(s, cst.Tuple) else [s] for s in sides)
            for target, value in zip(targets, values, strict=False):
                if self._file.text(target) == name and isinstance(value, cst.Call):
                    yield maker, value

    def out_of_place(self) -> Iterator[_Changes]:
        for update in self._in_blamed(cst.AugAssign):
            target, operator = self._file.text(update.target), self._file.text(update.operator).strip()[:-1]
            is_product = isinstance(update.value, cst.BinaryOperation) and isinstance(
                update.value.operator, cst.Multiply
            )
            value = self._file.text(update.value) if is_product and operator in "+-" else None
            value = value or self._file.spelled("{}.", update.value)[:-1]
            new = cst.Assign([cst.AssignTarget(update.target)], self._file.expression(f"{target} {operator} {value}"))
            yield {update: [new.with_changes(semicolon=update.semicolon)]}

    def rename(self) -> Iterator[_Changes]:
        (old_module, _, name), new_module = self._subject.rpartition("."), self._code.rpartition(".")[0]
        dotted = [node for node in self._file.references(self._subject) if isinstance(node, cst.Attribute)]
        changes: _Changes = {node: [self._spelled()] for node in dotted}
        for found in self._file.all(cst.ImportFrom):
            aliases = [] if isinstance(found.names, cst.ImportStar) else list(found.names)
            moved = [alias for alias in aliases if alias.evaluated_name == name]
            if found.module and self._file.text(found.module) == old_module and moved:
                new = found.with_changes(module=self._file.expression(new_module), names=_listed(moved))
                line, kept = next(self._file.around(found)), _listed([a for a in aliases if a not in moved])
                changes |= {found: [found.with_changes(names=kept) if kept else new]}
                changes |= {line: [line, cst.SimpleStatementLine([new])]} if kept else {}
        if changes:
            yield changes

    def add_keyword(self) -> Iterator[_Changes]:
        for call in self._calls(self._subject):
            added = self._file.all(cst.Arg, self._file.expression(f"f({self._code})"))[0]
            kept = [arg for arg in call.args if not (arg.keyword and added.keyword.deep_equals(arg.keyword))]  # type: ignore[union-attr]
            yield {call: [call.with_changes(args=[*kept, added])]}

    def drop_keyword(self) -> Iterator[_Changes]:
        functions = (f for f in self._file.all(cst.FunctionDef) if f.name.value == self._subject)
        decorators = [decorator for function in functions for decorator in function.decorators]
        for call in (call for decorator in decorators for call in self._file.all(cst.Call, decorator)):
            kept = [arg for arg in call.args if not (arg.keyword and re.fullmatch(self._code, arg.keyword.value))]
            if len(kept) < len(call.args):
                is_bare = last_name(call) == "partial" and len(kept) == 1
                yield {
                    call: [kept[0].value if is_bare else call.with_changes(args=_listed(kept)) if kept else call.func]
                }

    def precede(self) -> Iterator[_Changes]:
        if isinstance(self._blamed, Statement):
            yield _before(self._blamed, self._file.statement(self._code))

    def follow(self) -> Iterator[_Changes]:
        yield {self._blamed: [self._blamed, self._file.statement(self._code)]}

    def remove(self) -> Iterator[_Changes]:
        yield _without(self._blamed, self._file)

    def enclose(self) -> Iterator[_Changes]:
        block = list(next(self._file.around(self._blamed)).children)
        last = self._step if self._step in block else self._blamed
        first, *others = block[block.index(self._blamed) : block.index(last) + 1]
        if isinstance(first, Statement):
            body = cst.IndentedBlock([first.with_changes(leading_lines=[]), *others])  # type: ignore[list-item]
            enclosed = cst.With([cst.WithItem(self._spelled())], body, leading_lines=first.leading_lines)
            yield {first: [enclosed]} | {other: [] for other in others}

    def omit(self) -> Iterator[_Changes]:
        for call in self._in_blamed(cst.Call):
            kept = [arg for arg in call.args if not (arg.keyword and arg.keyword.value == self._subject)]
            if len(kept) < len(call.args):
                yield {call: [call.with_changes(args=_listed(kept))]}


def _stored(part: cst.CSTNode) -> list[cst.BaseExpression]:
    """What a statement may store: the value that it assigns or hands on, or the arguments of its call."""
    if isinstance(part, cst.Assign | cst.AnnAssign | cst.AugAssign | cst.Return) and part.value:
        return [part.value]
    if (
        isinstance(part, cst.Expr)
        and isinstance(part.value, cst.Yield)
        and isinstance(part.value.value, cst.BaseExpression)
    ):
        return [part.value.value]
    if isinstance(part, cst.Expr) and isinstance(part.value, cst.Call):
        return [arg.value for arg in part.value.args]
    return []


def _item(comprehension: cst.BaseComp) -> cst.BaseExpression:
    assert isinstance(comprehension, cst.DictComp | cst.BaseSimpleComp)
    return comprehension.value if isinstance(comprehension, cst.DictComp) else comprehension.elt


def _squeezed(code: str) -> str:
    return "".join(code.split()).replace('"', "'")


def _listed(items: Sequence[cst.CSTNodeT]) -> list[cst.CSTNodeT]:
    return [*items[:-1], *(item.with_changes(comma=cst.MaybeSentinel.DEFAULT) for item in items[-1:])]


def _is_jump(statement: cst.CSTNode) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[-1], _JUMPS)


def _ends_with(function: cst.FunctionDef, statement: cst.CSTNode) -> bool:
    """Whether only simple statements come before it, and at most a `return` after it."""
    body = [each for each in function.body.body if not _is_jump(each)]
    return body[-1:] == [statement] and all(isinstance(each, cst.SimpleStatementLine) for each in body[:-1])


def _before(statement: Statement, added: Statement) -> _Changes:
    """It takes over the blank lines and comments above."""
    return {
        statement: [added.with_changes(leading_lines=statement.leading_lines), statement.with_changes(leading_lines=[])]
    }


def _without(line: cst.CSTNode, file: SourceFile) -> _Changes:
    """A comment is never dropped, so a line that has one stays."""
    return {} if file.all(cst.Comment, line) else {line: []}


def _at_start(scope: Loop | cst.FunctionDef, added: list[Statement]) -> _Changes:
    return {first: [*added, first] for first in scope.body.body[:1] if isinstance(first, Statement)}


def _at_end(scope: Loop | cst.FunctionDef, added: list[Statement]) -> _Changes:
    """Nothing, for a body that is on its header's line."""
    last = scope.body.body[-1]
    return {last: [*added, last] if _is_jump(last) else [last, *added]} if isinstance(last, Statement) else {}
