"""`unleak native`: watch a compiled program."""

import argparse
import math
import os
from dataclasses import replace
from pathlib import Path

from unleak import accepted
from unleak.cli import outputs
from unleak.cli.errors import UsageError
from unleak.session import Session

SUMMARY = "find leaks in a compiled program or extension, by recording its allocations with heaptrack"
USAGE = "unleak native [OPTIONS] -- COMMAND [ARGS...]"
EXAMPLE = "unleak native --seconds 30 -- cargo run --release"
_MOST_SECONDS = 10**8


def configure(parser: argparse.ArgumentParser) -> None:
    outputs.add_options(parser)
    outputs.add_log(parser)
    parser.add_argument("--seconds", metavar="N", type=_seconds, help="stop the program after N seconds")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the command and its arguments")


def execute(options: argparse.Namespace) -> int:
    # Imported late, since `unleak run` loads this module too, before it starts the program.
    from unleak.native import CannotRecord, heaptrack, program
    from unleak.native.judge.assessment import judge
    from unleak.native.supervisor import NativeSupervisor
    from unleak.report import words

    command: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not command:
        raise UsageError("name the program to run: unleak native -- COMMAND")
    try:
        target = program.resolve(command, os.environ)
        destination = outputs.Outputs(options)
        recorder = heaptrack.find()
        with Session() as session:
            supervisor = NativeSupervisor(recorder, target, options.seconds, session)
            run, ending = supervisor.run(accepted.fingerprints(Path.cwd()))
            if destination.log:
                destination.log.add(run)
            status = destination.deliver(replace(judge(run), command=tuple(command)))
    except (CannotRecord, accepted.BadSettings) as error:
        raise UsageError(words.printable(str(error))) from None
    return ending.status or status


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"takes a number above 0, such as 30, not {text!r}")
    return seconds
