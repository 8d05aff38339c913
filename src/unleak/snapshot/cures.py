"""Finds how a growing container is meant to be emptied: in the table of libraries, or among its owner's methods."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

from unleak.edits import Action, Edit
from unleak.frameworks.cures import CURES
from unleak.heap import passive
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.snapshot.chains import Chains
from unleak.snapshot.statements import Statements

_LONGEST_METHOD = 12  # statements. A longer one is there to do something else


def own_cure(heap: Heap, route: list[Reference]) -> tuple[str, tuple[Edit, ...]] | None:
    """The sentence of a fix and its edit, for the holder at the end of `route`."""
    owners = [index for index, ref in enumerate(route) if ref.label.startswith(".")]
    for index in reversed(owners):
        source: Any = route[index].source
        bases = passive.bases(source if issubclass(type(source), type) else type(source))
        names = {f"{passive.module_name(cls)}.{passive.class_name(cls)}" for cls in bases}
        for cure in CURES:
            is_holder = index == owners[-1] and route[index].label[1:] in cure.attributes
            if cure.owner in names and (is_holder or not cure.attributes):
                owner, edit = Chains(heap).expression(route[:index]), cure.edit
                return cure.fix.format(owner), (replace(edit, subject=edit.subject or owner),) if edit else ()
    if owners and (method := next(_emptying_methods(route[owners[-1]]), None)):
        owner = Chains(heap).expression(route[: owners[-1]])
        edit = Edit(Action.AT_END, f"{{}}.{method}()", owner)
        return f"Call `{owner}.{method}()` regularly to empty it.", (edit,)
    return None


def _emptying_methods(ref: Reference) -> Iterator[str]:
    """The public methods without arguments that always clear the attribute, or give it an empty value.

    One that returns something hands the contents over, and an edit that dropped its result would lose them.
    """
    attribute, statements = ref.label[1:], Statements()
    classes = reversed(list(passive.bases(type(ref.source))))
    for name, method in {k: v for cls in classes for k, v in list(passive.class_namespace(cls).items())}.items():
        if type(method) is not FunctionType or name.startswith("_"):
            continue
        code = method.__code__
        if attribute in code.co_names and code.co_argcount - len(method.__defaults__ or ()) == 1:
            body = statements.of(code)
            is_plain = len(body) <= _LONGEST_METHOD and not any(type(found.parts[0]) is ast.If for found in body)
            results = {ast.unparse(result) for found in body for result in found.results}
            if is_plain and results <= {"None", "self"} and any(found.empties(attribute) for found in body):
                yield name
