"""`python -m unleak.stand_in COMMAND...` runs a command against pretended GPUs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from unleak import stand_in

_CALLED_FROM_FORK = 97


def main(command: list[str]) -> int | str:
    """The command's status, or 97 if that is 0 and a forked child has called CUDA."""
    if not command:
        return "usage: python -m unleak.stand_in COMMAND..."
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        log = stand_in.CallLog(folder / "log")
        try:
            stand_in.build(folder)
            status = subprocess.call(
                command, env=os.environ | stand_in.loading_from(folder, os.environ) | log.variables
            )
        except FileNotFoundError as error:
            return f"The stand-in cannot run `{error.filename}`: there is no such command."
        lines = log.lines()
    for line, count in sorted(lines.items()):
        print(f"{count:7} {line}", file=sys.stderr)
    if status < 0:
        return 128 - status  # as a shell reports a signal
    return status or _CALLED_FROM_FORK * any(stand_in.FORKED_CALL in line for line in lines)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
