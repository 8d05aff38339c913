"""Results that print themselves in a terminal and in a notebook. They hold none of the program's objects."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Self, TypeVar

from unleak.findings import Report
from unleak.report import listings, terminal

if TYPE_CHECKING:
    from rich.console import RenderableType

T = TypeVar("T")


class _Shown:
    def __rich__(self) -> "RenderableType":
        raise NotImplementedError

    def __repr__(self) -> str:
        return listings.as_text(self.__rich__())

    def _repr_html_(self) -> str:
        return listings.as_html(self.__rich__())


class ShownReport(_Shown, Report):
    """A report with the fields of the JSON format as attributes. Printing it shows what `unleak run` would."""

    @classmethod
    def of(cls, report: Report) -> Self:
        return cls(**{field.name: getattr(report, field.name) for field in fields(report)})

    def __rich__(self) -> "RenderableType":
        return terminal.whole_report(self, ascii_only=False)


class Listing(_Shown, tuple[T, ...]):
    """A tuple of records that prints as a table."""

    _render: Callable[[Sequence[T]], "RenderableType"]

    @classmethod
    def of(cls, items: Iterable[T], render: Callable[[Sequence[T]], "RenderableType"]) -> Self:
        listing = cls(items)
        listing._render = render
        return listing

    def __rich__(self) -> "RenderableType":
        return self._render(self)
