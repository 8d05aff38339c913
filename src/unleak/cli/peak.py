"""`unleak peak`: what uses the memory at its peak, and what could be freed earlier."""

import argparse
import contextlib
import sys

from unleak.cli import arguments, outputs, run
from unleak.session import Session
from unleak.thresholds.peak import MEASURED_STEPS

SUMMARY = "measure a few steps, and show what uses the memory at its peak and what could be freed earlier"
USAGE = "unleak peak [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS...]"
EXAMPLE = "unleak peak --html peak.html train.py --batch-size 64"


def configure(parser: argparse.ArgumentParser) -> None:
    outputs.add_files(parser)
    outputs.add_log(parser)
    parser.add_argument(
        "--steps", metavar="N", type=_steps, default=MEASURED_STEPS, help="measure N steps after warm-up"
    )
    arguments.add_isolation(parser)
    run.add_program(parser)


def execute(options: argparse.Namespace) -> int:
    command, is_command = run.program(options, "peak")
    loop = run.chosen_loop(options)
    destination = outputs.Outputs(options)
    from unleak.peak import measuring, page, showing
    from unleak.peak_data import PeakSettings

    job = measuring.PeakJob(command, is_command, PeakSettings(options.steps, loop))
    with Session(arguments.reach(options)) as session:
        report, ending = measuring.measure(job, session, destination.log)
        problems = destination.write(report.to_json, lambda: page.page(report))
        with contextlib.suppress(OSError):
            showing.print_report(report, sys.stderr)
            sys.stderr.write(problems)
    return ending.status or outputs.UNWRITTEN_STATUS * bool(problems)


def _steps(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number, 1 or more, not {text}")
    return int(text)
