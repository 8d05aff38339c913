"""Starts watching from inside the program, which has to go on if that fails."""

from collections.abc import Callable, Collection
from typing import TypeVar

from unleak.api.results import ShownReport
from unleak.findings import Verdict
from unleak.frameworks import AUTHORS
from unleak.watcher.assistant import Assistant
from unleak.watcher.copies import describe_failure
from unleak.watcher.host import Host

H = TypeVar("H", bound=Host)


def start(
    host: Callable[[int], H], fingerprints: Collection[str], announces: bool
) -> tuple[H, Assistant] | ShownReport:
    """`host` is given the descriptor of the line to the assistant. A report says why there are neither."""
    assistant = None
    try:
        assistant = Assistant(fingerprints, announces)
        return host(assistant.line.fileno()), assistant
    except Exception as error:
        if assistant:
            assistant.finish()
        if AUTHORS.program_frames(error):
            raise
        return ShownReport(Verdict.INCONCLUSIVE, reason=f"unleak could not start watching: {describe_failure(error)}.")
