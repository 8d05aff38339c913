"""Takes a closer look at each suspected leak: the ages of its blocks, what holds them, and its Python lines."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import IO

from unleak.native import ages, blocks, chains, debugger, holders, python_lines
from unleak.native.blocks import LiveBlocks
from unleak.native.copier import Copier
from unleak.native.copies import MemoryCopy
from unleak.native.debugger import Hop, PathNames, PathQuestion
from unleak.native.events import BlockAges, FoundChain, Inspection, NativeCall
from unleak.native.history import CondensedRecording
from unleak.native.holders import GrowingStacks, Holding, HoldingFinder
from unleak.native.judge.suspects import SuspectedLeak, last_working_millisecond
from unleak.native.recording import RawEvents
from unleak.native.roots import NativeRoot, Storage
from unleak.process.copies import describe_failure

_MOST_TYPED_HOPS = 12
_NO_GDB = "gdb is missing or gave no answer, so local variables and fields have no names. Install gdb to see them."


class MemoryScan:
    """Reads heaptrack's raw events and the copies of the program's memory, after the program has ended."""

    def __init__(self, recording: CondensedRecording, copier: Copier, events: RawEvents, calls: IO[bytes]) -> None:
        self._recording, self._copier, self._events, self._calls = recording, copier, events, calls
        self._blamed = functools.cache(recording.stacks.blamed)
        self._end = last_working_millisecond(recording.history)

    def inspect(self, suspects: Sequence[SuspectedLeak]) -> tuple[Inspection, ...]:
        growing = {
            suspect.call: GrowingStacks(self._recording.original_stacks(suspect.stacks), suspect.allocations)
            for suspect in suspects
            if suspect.stacks
        }
        try:
            found = self._with_python_frames(self._find_holders(growing)) if growing else {}
        except Exception as error:  # the run may have taken hours, and its report is useful without a holder
            limit = f"The search for what holds the memory failed: {describe_failure(error)}."
            found = {call: Inspection(call, limit=limit) for call in growing}
        return tuple(
            replace(found.get(suspect.call, Inspection(suspect.call)), ages=self._ages(suspect)) for suspect in suspects
        )

    def _ages(self, suspect: SuspectedLeak) -> BlockAges | None:
        if not suspect.pool:
            return None
        stacks, start, end = suspect.pool
        return ages.block_ages(self._events.lines(), self._recording.original_stacks(stacks), start, end)

    def _with_python_frames(self, found: dict[NativeCall, Inspection]) -> dict[NativeCall, Inspection]:
        if not (calls := python_lines.read_calls(self._calls)):
            return found
        callers = python_lines.usual_callers(self._events.lines(), calls, list(found), self._end, self._blamed)
        return {
            call: replace(inspection, python_frames=tuple(line.frame() for line in lines))
            for (call, inspection), lines in zip(found.items(), callers, strict=True)
        }

    def _find_holders(self, leaks: dict[NativeCall, GrowingStacks]) -> dict[NativeCall, Inspection]:
        at_work = [copy for copy in self._copier.copies if blocks.place_of(copy).millisecond < self._end]
        found: dict[NativeCall, Inspection] = {}
        # A program may get too large to copy whole. An earlier copy then has less of the leak, but all of its holders.
        for copy in dict.fromkeys([*at_work[-1:], *[copy for copy in at_work if copy.is_whole][-1:]]):
            if missing := {call: leak for call, leak in leaks.items() if call not in found}:
                found |= self._search(copy, missing)
        limit = f"unleak cannot say what holds the memory, because {self._why_not_found(at_work)}."
        return {call: found.get(call, Inspection(call, limit=limit)) for call in leaks}

    def _why_not_found(self, at_work: list[MemoryCopy]) -> str:
        if not self._events.keep_going():
            return "the search was interrupted"
        if not at_work:
            return self._copier.fault or "it made no copy of the program's memory between start-up and exit"
        if at_work[-1].is_whole:
            return "the growth began after its last copy of the program's memory"
        return "the program had too much memory to copy in one short pause. Try it with less data"

    def _search(self, copy: MemoryCopy, leaks: dict[NativeCall, GrowingStacks]) -> dict[NativeCall, Inspection]:
        stacks = frozenset().union(*(leak.stacks for leak in leaks.values()))
        live = blocks.replay(self._events.batches(), copy, stacks, self._end)
        samples = {call: sample for call, leak in leaks.items() if (sample := holders.sample(live, leak))[0]}
        if not (samples and self._events.keep_going()):
            return {}
        targets = [block for sampled, _ in samples.values() for block in sampled]
        finder = HoldingFinder(copy, live, targets, self._blamed)
        holdings = {call: holding for call, sample in samples.items() if (holding := finder.holding(*sample))}
        questions = {call: _question(h, h.root, finder, live) for call, h in holdings.items() if h.root}
        answers = debugger.ask(copy, list(questions.values())) if questions else []
        names, limit = dict(zip(questions, answers or [], strict=False)), _NO_GDB if answers is None else ""
        return {
            call: Inspection(call, chain=_chain(holding, names.get(call, PathNames()), finder, live), limit=limit)
            for call, holding in holdings.items()
        }


def _question(holding: Holding, root: NativeRoot, finder: HoldingFinder, live: LiveBlocks) -> PathQuestion:
    path = holding.path[:_MOST_TYPED_HOPS]
    places = [[root.address], *map(finder.search.places, path, path[1:])]
    hops = [Hop(words, *live.extent(block)) for words, block in zip(places, path, strict=True)]
    thread = root.area.thread if root.area.storage is Storage.STACK else 0
    return PathQuestion(thread, chains.variable(root), root.symbol()[1], hops)


def _chain(holding: Holding, names: PathNames, finder: HoldingFinder, live: LiveBlocks) -> FoundChain:
    links = chains.links(holding, names, finder, live)
    is_counted = any(finder.made(block).is_counted for block in holding.path)
    return FoundChain(holding.fate, links, chains.holder(links), holding.share, holding.is_doubtful, is_counted)
