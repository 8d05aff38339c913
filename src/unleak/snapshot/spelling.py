"""Writes a fix and its edits with the program's own variable names.

A form is a piece of code in which `{}` stands for an expression of the program. Each framework's `Wording` has its own.
"""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unleak.edits import Action, Edit, Replacement, mentions
from unleak.heap.shape import Wording

_VIEW = "because a view would keep the whole array in memory"
_REBUILT: dict[type, str] = {
    tuple: "tuple(EACH for t in {})",
    list: "[EACH for t in {}]",
    dict: "{k: EACH for k, t in {}.items()}",
}


class Bundle(NamedTuple):
    """A tuple, list or dict whose arrays all need the same fix."""

    cls: type | None  # None if the program stores the items one at a time
    is_mixed: bool = False  # it also contains values that are not arrays

    def for_each(self, form: str, wording: Wording) -> str:
        condition = f" if {wording.is_array} else {{}}" if self.is_mixed else ""
        each = form + condition
        return _REBUILT[self.cls].replace("EACH", each.replace("{}", "t")) if self.cls else each


class StoredPart(NamedTuple):
    """A field of a stored tuple, dict or dataclass that needs its own fix."""

    name: str  # how it is reached from the record
    value: str | None  # as the program writes it
    as_number: Replacement  # converts it to a number if it is a scalar. Otherwise the same as `as_array`
    as_array: Replacement
    line: int  # 0 for the blamed one
    is_in_other_file: bool

    @property
    def spelled(self) -> str:
        code = self.as_number.code
        return f"`{code.replace('{}', self.value or '(...)')}`" + (
            f" as `{self.name}`" if self.name and not self.value else ""
        )

    @property
    def place(self) -> str:
        if self.is_in_other_file:
            return f" at {os.path.basename(self.as_array.file)}:{self.line}"
        return f" on line {self.line}" if self.line else ""


@dataclass(frozen=True)
class Case:
    """The program's own names for the things that a diagnosis is about."""

    holder: str  # the expression for the container or variable that keeps the memory
    value: str | None  # what the blamed line stores
    wording: Wording
    is_scalar: bool = False
    runs_backward: bool = True
    in_worker_thread: bool = False
    library: str | None = None
    holder_bundle: Bundle | None = None
    value_bundle: Bundle | None = None
    pins_base: bool = False  # the value is a small view of a large array
    parts: tuple[StoredPart, ...] = ()  # if there are any, they are fixed instead of the value
    members: tuple[str, ...] = ()  # the fields that need a fix, if the source of some was not found

    @property
    def is_named(self) -> bool:
        """False if the holder has no variable, because it is inside compiled code such as `sum` or `reduce`."""
        return not self.holder.startswith("<")

    @property
    def value_has_holder(self) -> bool:
        return mentions(self.value or "", self.holder)

    def reassignment(self, form: str) -> str:
        """A statement that applies `form` to the holder, or to each array in it, and assigns the result back."""
        return "{} = " + (self.holder_bundle.for_each(form, self.wording) if self.holder_bundle else form)

    def _for_value(self, form: str) -> str:
        return self.value_bundle.for_each(form, self.wording) if self.value_bundle else form

    def spelled(self, form: str, otherwise: str) -> str:
        """`form` applied to the stored value, for the text of a fix. `otherwise` describes an unnamed value."""
        if self.parts:
            by_place = itertools.groupby(self.parts, lambda part: part.place)
            return ", and ".join(listed([part.spelled for part in parts]) + place for place, parts in by_place)
        if self.value and not self.members:
            return f"`{self._for_value(form).replace('{}', self.value)}`"
        members = f" as {listed([f'`{name}`' for name in self.members])}" if self.members else ""
        return f"{otherwise} (`{form.format('' if form.startswith('{}') else '...')}`){members}"

    @property
    def without_graph(self) -> str:
        if self.is_scalar:
            return self.spelled(self.wording.number, "a plain number")
        if self.pins_base:
            return f"{self.spelled(self.wording.copy.format(self.wording.detach), 'a detached copy')}, {_VIEW}"
        return self.spelled(self.wording.detach, "a detached value")

    def wrapped(self, form: str, action: Action = Action.WRAP) -> tuple[Edit, ...]:
        parts = tuple(part.as_number if action is Action.CONVERT else part.as_array for part in self.parts)
        return (Edit(action, self._for_value(form), self.value or "", parts),) if form != "{}" else ()

    @property
    def as_number(self) -> tuple[Edit, ...]:
        has_scalar = any(part.as_number != part.as_array for part in self.parts) if self.parts else self.is_scalar
        return self.wrapped(self.wording.number, Action.CONVERT) if has_scalar else ()

    @property
    def detaching(self) -> tuple[Edit, ...]:
        """The edits that `without_graph` describes."""
        detached = self.wording.copy.format(self.wording.detach) if self.pins_base else self.wording.detach
        return *self.as_number, *self.wrapped(detached)

    @property
    def verb(self) -> str:
        return "pass" if self.library else "store"

    @property
    def keeps(self) -> str:
        return f"makes {self.library} keep" if self.library else "keeps"

    @property
    def needs_no_graph(self) -> bool:
        """Whether the loop records graphs that it never uses, and the framework can be told not to."""
        return not self.runs_backward and bool(self.wording.no_grad)


def listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else items[0]
