"""From the raw events and the copies of a program's memory to a chain and a Python line for each of its leaks."""

from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

from unleak.findings import Link
from unleak.native import blocks, chains, debugger, holders, python_lines
from unleak.native.blocks import LiveBlocks
from unleak.native.copier import Copier
from unleak.native.copies import MemoryCopy
from unleak.native.debugger import Hop, PathNames, PathQuestion
from unleak.native.holders import GrowingStacks, Holding, HoldingFinder
from unleak.native.python_lines import PythonLine
from unleak.native.recording import RawEvents
from unleak.native.roots import NativeRoot, Storage
from unleak.native.stacks import BlamedStack, NativeCall

_MOST_TYPED_HOPS = 12
_TOO_LATE = "the growth began after the last copy of the program's memory"
_TOO_LARGE = "the program had more memory than is copied in one short stop. Try it with less data"


class FoundChain(NamedTuple):
    holding: Holding
    links: tuple[Link, ...]
    is_counted: bool  # a reference-counted block is on it
    holder: str  # as the program would write it, if it has a name


class MemoryScan:
    """`last_millisecond` is where the program's work ends."""

    def __init__(self, copier: Copier, events: RawEvents, calls: IO[bytes]) -> None:
        self.limits: list[str] = []
        self._copier, self._events, self._calls = copier, events, calls

    def python_lines(
        self, sites: Sequence[NativeCall], last_millisecond: int, blamed: Callable[[int], BlamedStack]
    ) -> list[tuple[PythonLine, ...]]:
        calls = python_lines.read_calls(self._calls)
        lines = self._events.lines() if calls else iter(())
        return python_lines.usual_callers(lines, calls, sites, last_millisecond, blamed)

    def chains(
        self, leaks: Sequence[GrowingStacks], last_millisecond: int, blamed: Callable[[int], BlamedStack]
    ) -> dict[int, FoundChain]:
        """By the index of the leak. `limits` says why any is missing."""
        at_work = [copy for copy in self._copier.copies if blocks.place_of(copy).millisecond < last_millisecond]
        found: dict[int, FoundChain] = {}
        cause = self._copier.fault or "no copy of the program's memory was made while it worked"
        # A program may outgrow its copies. An earlier one then shows less of the growth, but all that holds it.
        for copy in dict.fromkeys([*at_work[-1:], *[copy for copy in at_work if copy.is_whole][-1:]]):
            if missing := {index: leak for index, leak in enumerate(leaks) if index not in found}:
                found |= self._chains_in(copy, missing, last_millisecond, blamed)
        if not self._events.keep_going():
            cause = "the search was interrupted"
        elif at_work:
            cause = _TOO_LATE if at_work[-1].is_whole else _TOO_LARGE
        if len(found) < len(leaks):
            self.limits.append(f"A holder could not be named, because {cause}.")
        return found

    def _chains_in(
        self,
        copy: MemoryCopy,
        leaks: dict[int, GrowingStacks],
        last_millisecond: int,
        blamed: Callable[[int], BlamedStack],
    ) -> dict[int, FoundChain]:
        stacks = frozenset().union(*(leak.stacks for leak in leaks.values()))
        live = blocks.replay(self._events.batches(), copy, stacks, last_millisecond)
        samples = {index: sample for index, leak in leaks.items() if (sample := holders.sample(live, leak))[0]}
        if not (samples and self._events.keep_going()):
            return {}
        finder = HoldingFinder(copy, live, [block for sampled, _ in samples.values() for block in sampled], blamed)
        holdings = {index: holding for index, sample in samples.items() if (holding := finder.holding(*sample))}
        questions = {index: _question(h, h.root, finder, live) for index, h in holdings.items() if h.root}
        answers = debugger.ask(copy, list(questions.values())) if questions else []
        if answers is None:
            self.limits.append("Frames and fields in a chain are named by gdb, which is missing or gave no answer.")
        names = dict(zip(questions, answers or [], strict=False))
        return {index: _chain(h, names.get(index, PathNames()), finder, live) for index, h in holdings.items()}


def _question(holding: Holding, root: NativeRoot, finder: HoldingFinder, live: LiveBlocks) -> PathQuestion:
    path = holding.path[:_MOST_TYPED_HOPS]
    places = [[root.address], *map(finder.search.places, path, path[1:])]
    hops = [Hop(words, *live.extent(block)) for words, block in zip(places, path, strict=True)]
    thread = root.area.thread if root.area.storage is Storage.STACK else 0
    return PathQuestion(thread, chains.variable(root), root.symbol()[1], hops)


def _chain(holding: Holding, names: PathNames, finder: HoldingFinder, live: LiveBlocks) -> FoundChain:
    links = chains.links(holding, names, finder, live)
    is_counted = any(finder.made(block).is_counted for block in holding.path)
    return FoundChain(holding, links, is_counted, chains.holder(links))
