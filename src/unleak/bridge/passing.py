"""Arrays on their way to the target: which are copied, which are shared, and what becomes of an edit.

Neither framework notices the other's writes. So where either side writes in place, the target gets copies. Large
arrays are shared once the function has shown, on copies, that it neither edits nor keeps what it is given.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from unleak.bridge.endpoint import Arrays, Endpoint, convert, spread


class _Record:
    """What one kind of call has done with the copies that it was given."""

    __slots__ = ("edits", "last_copies_freed")

    def __init__(self) -> None:
        self.edits = False
        self.last_copies_freed: list[Callable[[], bool]] | None = None

    def allows_sharing(self) -> bool:
        if self.edits or self.last_copies_freed is None:
            return False
        return all(is_freed() for is_freed in self.last_copies_freed)


class Route:
    """The way from a source into one function."""

    __slots__ = ("asks_for_edits", "copier", "may_share", "records", "source", "target")

    def __init__(self, source: Endpoint, target: Endpoint) -> None:
        self.source, self.target = source, target
        editors = [side for side in (source, target) if side.editing]
        self.copier = max(editors, key=lambda side: bool(side.editing and side.editing.counts_edits), default=None)
        # To write an edit back, or to refuse one that the target's own graph does not notice.
        self.asks_for_edits = bool(target.editing and (source.editing or not target.editing.counts_edits))
        # Otherwise a write from one of the sides would go unseen.
        self.may_share = len(editors) == 1 and all(side.editing and side.editing.counts_edits for side in editors)
        self.records: defaultdict[Hashable, _Record] = defaultdict(_Record)


class Passed:
    """Some of the caller's arrays, as the target gets them. Calls of one `kind` are expected to behave alike."""

    __slots__ = ("_copies", "_counts", "_editing", "_originals", "_record", "_route", "arrays", "is_shared")

    def __init__(self, route: Route, arrays: Arrays, kind: Hashable, likes: Sequence[Any] | None = None) -> None:
        source, target, copier = route.source, route.target, route.copier
        self._route = route
        self._copies: Arrays = ()
        self._counts: Sequence[int] = ()
        self._originals: Arrays = ()
        self._record = None
        self.is_shared = True
        if copier is not source:
            arrays = convert(arrays, source, target, likes)
        if copier is not None and copier.editing is not None:
            self._editing = editing = copier.editing
            self._originals = given = [array for array in arrays if array is not None]
            if route.may_share and editing.is_worth_sharing(given):
                self._record = route.records[kind]
            self.is_shared = self._record is not None and self._record.allows_sharing()
            if self.is_shared:
                self._counts = list(map(editing.edit_count, given))
            else:
                self._copies = copies = list(map(editing.copy, given))
                arrays = copies if len(copies) == len(arrays) else spread(copies, [a is not None for a in arrays])
        self.arrays = convert(arrays, source, target, likes) if copier is source else arrays

    def find_edits(self) -> list[bool]:
        """Once the target has run: which of the arrays it wrote to."""
        edited = [False] * len(self.arrays)
        if self._route.target.editing is not None:
            if self._record is not None and self.is_shared:
                self._refuse_late_edit(self._record)
            elif self._copies and (self._record is not None or self._route.asks_for_edits):
                edited = list(map(self._is_edited, self._copies, self._originals))
        if self._record is not None and not self.is_shared:
            self._record.edits |= any(edited)
            self._record.last_copies_freed = list(map(self._editing.watch, self._copies))
        return edited

    def write_back(self, edited: Sequence[bool], tracked: Sequence[bool]) -> None:
        """Where both sides write in place, the caller expects to see an edit, as it would without the bridge."""
        if not any(edited) or self._route.source.editing is None:
            return
        if any(was_edited and wanted for was_edited, wanted in zip(edited, tracked, strict=True)):
            raise RuntimeError(
                f"unleak.wrap: the function wrote to an argument that needs a gradient, and {self._route.source.name} "
                "cannot differentiate that write. The argument is unchanged. Write the result to a new array."
            )
        editing, pairs = self._editing, list(zip(self._copies, self._originals, strict=True))
        differed = [editing.differs(*pair) for pair in pairs]
        overlap = False
        for (copy, original), did_differ in zip(pairs, differed, strict=True):
            overlap |= editing.differs(copy, original) != did_differ
            if did_differ:
                editing.overwrite(original, copy)
        if overlap or any(editing.differs(*pair) for pair in pairs):
            raise RuntimeError(
                "unleak.wrap: the function wrote to an argument that overlaps another. Each is passed as a copy, so "
                "the other missed the write. Pass the whole array once, and slice it inside the function."
            )

    def later_check(self) -> Callable[[], None] | None:
        """If the caller can write to memory that the recording shares: a function that raises once it has."""
        if not self._counts or self._route.source.editing is None:
            return None
        edit_count, originals, counts, record = self._editing.edit_count, self._originals, self._counts, self._record

        def check() -> None:
            if record is not None and list(map(edit_count, originals)) != counts:
                record.edits = True
                raise RuntimeError(
                    "unleak.wrap: an argument that backward needs has been modified by an inplace operation since "
                    "the call. Pass a clone of it, or do not write to it before backward."
                )

        return check

    def _is_edited(self, copy: Any, original: Any) -> bool:
        editing = self._editing
        # An edit that happens to change nothing, such as `relu_` of positive numbers, counts for later calls.
        return (self._record is not None and editing.edit_count(copy) > 0) or editing.differs(copy, original)

    def _refuse_late_edit(self, record: _Record) -> None:
        if list(map(self._editing.edit_count, self._originals)) != self._counts:
            record.edits = True
            raise RuntimeError(
                "unleak.wrap: the function wrote to a large argument, and so changed the caller's array. The array was "
                "not copied, because earlier calls only read it. Clone it inside the function before writing to it."
            )
