"""What several commands read in the same way."""

import argparse
import re
from pathlib import Path

from unleak import accepted
from unleak.cli.errors import UsageError


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"give a number of seconds above 0, not {text}")
    return float(text)


def accepted_in(folder: Path) -> frozenset[str]:
    try:
        return accepted.fingerprints(folder)
    except accepted.BadSettings as error:
        raise UsageError(str(error)) from None
