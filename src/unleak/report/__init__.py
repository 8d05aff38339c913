"""Reports as text and as HTML."""

import contextlib
import sys

from unleak.findings import Finding


def announce(finding: Finding) -> None:
    from unleak.report import terminal  # rich is slow to load, and the program is waiting to start

    with contextlib.suppress(OSError):
        terminal.print_alert(finding, sys.stderr)
