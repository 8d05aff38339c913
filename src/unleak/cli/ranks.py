"""torchrun stops every rank as soon as one exits with a status, so a mere finding must wait for the others."""

import contextlib
import os
import time

import psutil

_GLANCE_SECONDS = 0.1


def wait_for_others() -> None:
    """Until the other ranks on this machine have run their programs and written their reports.

    Each is a sibling of this process, and has children until then.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher = psutil.Process().parent()
    while launcher and launcher.pid == os.getppid() and any(map(_is_busy_rank, launcher.children())):
        time.sleep(_GLANCE_SECONDS)


def _is_busy_rank(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.environ().get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK")) and bool(
            process.children()
        )
    return False
