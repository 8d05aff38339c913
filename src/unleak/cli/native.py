"""`unleak native`: watch a compiled program."""

import argparse
import contextlib
import math
import os
from pathlib import Path

from unleak import accepted
from unleak.cli import outputs
from unleak.cli.errors import UsageError
from unleak.supervisor.signals import Relay

SUMMARY = "run any program under heaptrack, and report the memory that keeps growing and its holder"
USAGE = "unleak native [OPTIONS] -- COMMAND [ARGS...]"
EXAMPLE = "unleak native --seconds 30 -- cargo run --release"
_MOST_SECONDS = 10**8


def configure(parser: argparse.ArgumentParser) -> None:
    outputs.add_options(parser)
    parser.add_argument("--seconds", metavar="N", type=_seconds, help="stop the program after this long")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the command and its arguments")


def execute(options: argparse.Namespace) -> int:
    # Imported late, since `unleak run` loads this module too, before it starts the program.
    from unleak.native import CannotRecord, heaptrack, program
    from unleak.native.supervisor import NativeSupervisor
    from unleak.report import words

    command: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command:
        raise UsageError("name the program to run: unleak native -- COMMAND")
    try:
        target = program.resolve(command, os.environ)
        destination = outputs.Outputs(options)
        supervisor = NativeSupervisor(heaptrack.find(), target, options.seconds)
        with contextlib.closing(Relay()) as relay:  # until the report is written, no signal ends this process
            status = destination.deliver(supervisor.run(command, relay, accepted.fingerprints(Path.cwd())))
    except (CannotRecord, accepted.BadSettings) as error:
        raise UsageError(words.printable(str(error))) from None
    return supervisor.status or status


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"takes a number above 0, such as 30, not {text!r}")
    return seconds
