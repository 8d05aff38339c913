"""Decides which kind of leak a growing container is. Each kind has one recogniser, and the first that matches wins."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from unleak.findings import Advice
from unleak.heap import passive
from unleak.heap.python_shapes import CAPTURED
from unleak.heap.roots import EXIT_HANDLERS, SIGNAL_HANDLERS
from unleak.heap.shape import ITEM, KEY, Role
from unleak.heap.sites import Site
from unleak.kinds import Kind
from unleak.protocol import Gain
from unleak.snapshot import advice
from unleak.snapshot.blame import Blame, Blamer
from unleak.snapshot.samples import Sample
from unleak.snapshot.spelling import Case
from unleak.thresholds import diagnosis as thresholds

Gains = list[tuple[Site, Gain]]

_MOST_PARTS = 16
_referent: Callable[[Any], object] = weakref.ref.__call__
_callback: Callable[[object], object] = vars(weakref.ref)["__callback__"].__get__


@dataclass(frozen=True)
class Suspect:
    """What the recognisers know about a holder: the container or object that keeps more memory every step."""

    sample: Sample  # the references from a variable to the holder, and on into one of its new items
    gains: Gains  # how much each reference path below the holder has grown
    case: Case  # the program's own names for the holder and the stored value
    blame: Blame | None
    blamer: Blamer

    @property
    def holder(self) -> object:
        return self.sample.route[-1].target

    def collects(self, role: Role) -> bool:
        """Whether objects with this role accumulate below the holder. One alone could be the current step's."""
        return any(site.role is role and gain.objects >= 2 for site, gain in self.gains)

    @property
    def collects_callbacks(self) -> bool:
        """A tape can be callable too, as a pullback is, but it is no callback."""
        kept = self.sample.kept
        return bool(kept) and _is_callback(kept[0].target) and not self.collects(Role.TAPE)


def classify(suspect: Suspect) -> tuple[Kind, Advice]:
    return next((kind, words) for kind, recognise in _RECOGNISERS if (words := recognise(suspect)))


def _exit_handlers(suspect: Suspect) -> Advice | None:
    sample = suspect.sample
    return advice.EXIT_HANDLERS if sample.root.name == EXIT_HANDLERS and len(sample.route) == 1 else None


def _kept_referent(suspect: Suspect) -> Advice | None:
    """A weak reference's callback would remove the holder's entry, but that entry keeps the referent alive."""
    heap, holder = suspect.sample.heap, suspect.holder
    below = (gain.objects for site, gain in suspect.gains if site.objects and heap.holder(site.objects[0]) is holder)
    gained = max(below, default=0)  # a shared registry also has older entries, which are no part of the leak
    entries = _typical(suspect.sample, KEY, gained) + _typical(suspect.sample, ITEM, gained)
    for obj in entries + [part for entry in entries for _, part in heap.edges(entry)[:_MOST_PARTS]]:
        if issubclass(type(obj), weakref.ref) and (callback := _callback(obj)) is not None:
            referent = _referent(obj)
            to_referent, to_weakref = ([id(ref.source) for ref in heap.route(end)] for end in (referent, obj))
            if id(holder) in to_referent and id(referent) not in to_weakref:
                return advice.kept_referent(suspect.case, heap.shape(referent).name, type(callback) is weakref.finalize)
    return None


def _reused_tape(suspect: Suspect) -> Advice | None:
    is_in_tape = suspect.sample.first(Role.TAPE, suspect.sample.route) is not None
    return advice.reused_tape(suspect.case) if is_in_tape else None


def _piled_hooks(suspect: Suspect) -> Advice | None:
    """A library's registry gains callbacks. Those that the program stores itself are its data."""
    if not suspect.collects_callbacks:
        return None
    if suspect.sample.root.name == SIGNAL_HANDLERS:
        return advice.CHAINED_HANDLERS
    holder, shape = suspect.holder, suspect.sample.heap.shape(suspect.holder)
    is_alone = shape.role is Role.CONTAINER and shape.length(holder) < 2
    is_queue = type(holder) is deque  # of tasks, each of which is called once
    is_stored_by_program = suspect.blame is not None and suspect.blame.direct
    return None if is_alone or is_queue or is_stored_by_program else advice.piled_hooks(suspect.case)


def _stored_exception(suspect: Suspect) -> Advice | None:
    if not suspect.collects(Role.FRAME):
        return None
    has_traceback = any(site.name == "traceback" for site, _ in suspect.gains)
    return advice.stored_exception(suspect.case) if has_traceback else advice.stored_frames(suspect.case)


def _pending_expression(suspect: Suspect) -> Advice | None:
    node = suspect.sample.first(Role.NODE) if suspect.collects(Role.NODE) else None
    wording = suspect.sample.heap.shape(node).wording
    return advice.kept_expression(suspect.case, wording) if wording.evaluate else None


def _ctx_state(suspect: Suspect) -> Advice | None:
    """The memory is in an attribute of a graph node, which backward has run through and not released."""
    if not (suspect.collects(Role.NODE) and suspect.case.runs_backward):
        return None
    for ref in suspect.sample.kept:
        shape = suspect.sample.heap.shape(ref.source)
        if shape.role is Role.NODE and shape.namespace(ref.source) and ref.label.startswith("."):
            store = suspect.blamer.for_reference(ref, [ref.target])
            return advice.node_state(suspect.case, shape.wording, shape.spell(*ref), store and store.location.line)
    return None


def _kept_graph(suspect: Suspect) -> Advice | None:
    if not suspect.collects(Role.NODE):
        return None
    arrays = [(site, gain.own) for site, gain in suspect.gains if site.buffers]
    saved = [nbytes for site, nbytes in arrays if _is_below(site, Role.NODE)]
    values = sum(nbytes for _, nbytes in arrays) - sum(saved)
    is_mostly_values = values > sum(gain.own for _, gain in suspect.gains) / 2
    return advice.kept_graph(suspect.case, any(nbytes > 0 for nbytes in saved), is_mostly_values)


def _kept_tape(suspect: Suspect) -> Advice | None:
    return advice.kept_tape(suspect.case) if suspect.collects(Role.TAPE) else None


def _pinned_base(suspect: Suspect) -> Advice | None:
    """The arrays show much less memory than they keep, and copying them would save more than their overhead."""
    gains = suspect.gains
    # An array below another array is its base, unless it is its gradient.
    shown = sum(gain.shown for site, gain in gains if "grad" in site.label or not _is_below(site.parent, Role.ARRAY))
    held = sum(gain.own for site, gain in gains if site.buffers)
    overhead = sum(gain.own for site, gain in gains if not site.buffers)
    is_pinned = 0 < thresholds.VIEW_FACTOR * shown < held and held - shown > overhead
    return advice.pinned_base(suspect.case) if is_pinned else None


def _stored_data(suspect: Suspect) -> Advice:
    is_wrapper = type(suspect.holder) is FunctionType and suspect.collects_callbacks
    if is_wrapper and suspect.sample.kept[0].label.startswith(CAPTURED):
        return advice.NESTED_WRAPPERS
    return advice.stored_data(suspect.case)


# First those that go by what the holder is, then those that go by what it keeps. The last always matches.
_RECOGNISERS: tuple[tuple[Kind, Callable[[Suspect], Advice | None]], ...] = (
    (Kind.EXIT_HANDLERS, _exit_handlers),
    (Kind.KEPT_REFERENT, _kept_referent),
    (Kind.KEPT_TAPE, _reused_tape),
    (Kind.PILED_HOOKS, _piled_hooks),
    (Kind.STORED_EXCEPTION, _stored_exception),
    (Kind.PENDING_EXPRESSION, _pending_expression),
    (Kind.CTX_STATE, _ctx_state),
    (Kind.KEPT_GRAPH, _kept_graph),
    (Kind.KEPT_TAPE, _kept_tape),
    (Kind.PINNED_BASE, _pinned_base),
    (Kind.STORED_DATA, _stored_data),
)


def weak_key(sample: Sample) -> object:
    """The referent of a typical key of the holder, if its keys are weak references. Otherwise None."""
    return next((_referent(key) for key in _typical(sample, KEY) if issubclass(type(key), weakref.ref)), None)


def _typical(sample: Sample, label: str, latest: int = 0) -> list[object]:
    """The middle one of the holder's keys or items, or of the `latest`. A variable may still have the newest."""
    targets = [target for found, target in sample.heap.edges(sample.route[-1].target) if found == label][-latest:]
    return [targets[len(targets) // 2]] if targets else []


def _is_below(site: Site | None, role: Role) -> bool:
    """Whether this reference path ends at, or passes through, an object with the role."""
    return site is not None and any(above.role is role for above in site.lineage())


def _is_callback(obj: object) -> bool:
    """Weak references, classes, tuples and models with a `forward` can be callable too, but they are data."""
    if issubclass(type(obj), (weakref.ref, type, tuple)):
        return False
    members = [passive.class_namespace(base) for base in passive.bases(type(obj))]
    return any("__call__" in found for found in members) and not any("forward" in found for found in members)
