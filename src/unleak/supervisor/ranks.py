"""Decides whether a rank may exit with 3. A launcher takes that for a failure, and ends or restarts the job."""

import contextlib
import os
import time

import psutil

from unleak.frameworks import launchers
from unleak.heap.interpreter import libc_function

WITHHELD = (
    "unleak does not exit with 3, because the launcher would end or restart the job. `unleak report` exits with 3."
)
_POLL_SECONDS = 0.1
_SET_NAME, _FINISHED = 15, "unleak-finished"  # for `prctl`


def may_fail() -> bool:
    """Whether this process can exit with a status and do no harm, at least once it has waited for the others."""
    if launchers.restarts_failed_job():
        return False
    return launchers.ranks() == 1 or (launchers.ranks() == launchers.local_ranks() and _launcher() is not None)


def wait_for_others() -> None:
    """Until each other rank has gone, or is only waiting as this one is."""
    if launchers.ranks() > 1 and (launcher := _launcher()):
        libc_function("prctl", None)(_SET_NAME, _FINISHED.encode())
        while launcher.pid == os.getppid() and any(map(_is_busy_rank, launcher.children())):
            time.sleep(_POLL_SECONDS)


def _launcher() -> psutil.Process | None:
    """The parent, if it has started the ranks itself. A shell in between has a rank of its own."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process().parent()
        if parent and launchers.LOCAL_RANK in os.environ and launchers.LOCAL_RANK not in parent.environ():
            return parent
    return None


def _is_busy_rank(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return launchers.LOCAL_RANK in process.environ() and process.name() != _FINISHED
    return False
