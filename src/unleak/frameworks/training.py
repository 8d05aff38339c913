"""Passes the questions of `unleak peak` to the reader that has a `Trainer`, which describes each of them."""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType

from unleak.frameworks import READERS
from unleak.frameworks.trainer import AllocationLog, Trainer, TrainingCall
from unleak.peak_data import HoldKind, Part, Place

__all__ = ["AllocationLog", "TrainingCall"]

# A recording has one allocation log, so it follows one framework in detail. The others are counted between lines.
LOGGED_FRAMEWORK, _TRAINER = next((reader, reader.trainer) for reader in READERS if reader.trainer)
PLAIN_ARRAYS = next(reader for reader in READERS if reader.is_plain)
CALLS = _TRAINER.calls
VOCABULARY = LOGGED_FRAMEWORK.vocabulary


def _trainer() -> Trainer:
    return _TRAINER(sys.modules.get(LOGGED_FRAMEWORK.module))


def new_log(folder: str) -> AllocationLog:
    return _trainer().new_log(folder)


def is_recording_graph() -> bool:
    return _trainer().is_recording_graph()


def subject(frame: FrameType) -> object:
    return _trainer().subject(frame)


def keeps_graph(backward: FrameType) -> bool:
    return _trainer().keeps_graph(backward)


def module_names(called: object, variables: Iterable[tuple[str, object]]) -> dict[int, str]:
    return _trainer().module_names(called, variables)


def roles(obj: object) -> Iterator[tuple[Part, object]]:
    return _trainer().roles(obj) if LOGGED_FRAMEWORK.is_loaded() else iter(())


def version(gradient: object) -> int:
    return _trainer().version(gradient) if LOGGED_FRAMEWORK.is_loaded() else 0


def hold_kind(label: str) -> HoldKind:
    return _trainer().hold_kind(label)


def stored_at(node: object, attribute: str) -> Place | None:
    return _trainer().stored_at(node, attribute)
