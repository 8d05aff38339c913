"""Keeps a program that unleak has stopped from being started again.

An elastic launcher or a retry loop takes the stop for a crash. The new run would be stopped at its first step, and
could save that over the checkpoint of the first. Every Python of a job loads this, so it imports nothing slow.
"""

import os
import sys

STOPPED_STATUS = 130  # as a shell reports Ctrl-C
_STOPPED = "stopped"  # in the folder of the `StopBoard`: a line for each command


def note_stop(folder: str) -> None:
    with open(os.path.join(folder, _STOPPED), "ab") as file:
        file.write(_command())


def exit_if_restarted(folder: str) -> None:
    """Exit if unleak has already stopped this same command. Called before any of the program runs."""
    try:
        with open(os.path.join(folder, _STOPPED), "rb") as file:
            is_restart = _command() in file
    except OSError:
        return
    if is_restart:
        os._exit(STOPPED_STATUS)


def _command() -> bytes:
    return f"{sys.orig_argv!a}\n".encode()
