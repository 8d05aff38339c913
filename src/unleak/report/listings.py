"""Renders the results of the calls for a Python prompt or notebook."""

import io
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table

from unleak.findings import Holder, SavedArray
from unleak.report.terminal import chain_table, console_on, holder_table, plain, prose
from unleak.sizes import size

_MOST_ROWS = 40
_PAGE = '<pre style="line-height:1.3;overflow-x:auto">{code}</pre>'


def as_text(content: RenderableType) -> str:
    return "\n".join(line.rstrip() for line in _printed(content).export_text().splitlines())


def as_html(content: RenderableType) -> str:
    return _printed(content).export_html(inline_styles=True, code_format=_PAGE)


def _printed(content: RenderableType) -> Console:
    console = console_on(io.StringIO(), record=True)
    console.print(content)
    return console


def largest(holders: Sequence[Holder]) -> RenderableType:
    return holder_table(holders) if holders else plain("The program holds nothing large.")


def chains(holders: Sequence[Holder]) -> RenderableType:
    if not holders:
        return plain("Nothing that unleak can see holds it, apart from this call.")
    parts: list[RenderableType] = [plain("It is kept alive by:", "bold")]
    for holder in holders:
        hint = [prose(holder.hint)] if holder.hint else []
        parts.append(Padding(Group(chain_table(holder.chain, holder.cycle, ascii_only=False), *hint), (1, 0, 0, 2)))
    return Group(*parts)


def saved(arrays: Sequence[SavedArray]) -> RenderableType:
    if not arrays:
        return plain("It has no graph, or its graph has no saved tensors, as after backward has run.")
    own = [array for array in arrays if not (array.is_shared or array.is_repeated)]
    total = size(sum(array.bytes for array in own))
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(justify="right", no_wrap=True)
    for _ in range(3):
        table.add_column(overflow="fold")
    shown = set(sorted(range(len(arrays)), key=lambda index: -arrays[index].bytes)[:_MOST_ROWS])
    for array in (arrays[index] for index in sorted(shown)):
        remark = (
            ", held anyway by the program" if array.is_shared else ", same memory as above" if array.is_repeated else ""
        )
        what = plain(array.object) + plain(remark, "dim")
        table.add_row(plain(size(array.bytes)), plain(array.operation), plain(array.name, "cyan"), what)
    rest = [plain(f"… and {len(arrays) - len(shown):,} smaller ones.", "dim")] if len(shown) < len(arrays) else []
    heading = plain(f"Its graph keeps {total} that no variable holds. Saved for backward:", "bold")
    return Group(heading, Padding(Group(table, *rest), (0, 0, 0, 2)))
