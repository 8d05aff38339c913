"""What several commands read in the same way."""

import argparse
import re
from pathlib import Path

from unleak import accepted
from unleak.cli.errors import UsageError
from unleak.session import Reach


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"give a number of seconds above 0, not {text}")
    return float(text)


def add_isolation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-network", action="store_true", help="isolate the job's files, but not its network")
    parser.add_argument("--in-place", action="store_true", help="do not isolate the job: all its side effects are real")


def reach(options: argparse.Namespace) -> Reach:
    return Reach.EVERYTHING if options.in_place else Reach.NETWORK if options.allow_network else Reach.NOTHING


def accepted_in(folder: Path) -> frozenset[str]:
    try:
        return accepted.fingerprints(folder)
    except accepted.BadSettings as error:
        raise UsageError(str(error)) from None
