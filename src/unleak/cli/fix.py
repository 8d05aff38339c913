"""`unleak fix`: write the patch, and prove it by running it."""

import argparse
import importlib.util
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from unleak.cli import arguments, outputs, run
from unleak.cli.errors import UsageError
from unleak.cli.output_files import PATCH, OutputFile
from unleak.session import say
from unleak.supervisor.job import Job
from unleak.thresholds.fixing import PEAK_TRIAL_STEPS
from unleak.thresholds.peak import MEASURED_STEPS

if TYPE_CHECKING:
    from unleak.fix.lowering import Lowered
    from unleak.fix.search import FixOutcome

SUMMARY = "find the leaks of a Python program, and print a patch that trial runs have verified"
USAGE = "unleak fix [--patch PATH] [--write] [--peak] [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS...]"
EXAMPLE = "unleak fix --patch cure.diff train.py --epochs 3"
_ISOLATED = "The program will be run several times. It is isolated, so it changes no file{}."
_IN_PLACE = "The program will be run several times, with all its side effects, such as the files that it writes."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--patch", metavar="PATH", type=Path, help="also save the diff, for `git apply`")
    parser.add_argument("--write", action="store_true", help="edit the source files, if the edits are verified")
    parser.add_argument("--peak", action="store_true", help="lower peak memory instead, as `unleak peak` suggests")
    parser.add_argument("--steps", metavar="N", type=run.steps, default=0, help="end each run after N steps")
    arguments.add_isolation(parser)
    run.add_program(parser)


def execute(options: argparse.Namespace) -> int:
    command, is_command = run.program(options, "fix")
    if importlib.util.find_spec("libcst") is None:
        raise UsageError("`unleak fix` edits source with LibCST. Run `pip install libcst`")
    options.patch = options.patch and OutputFile(options.patch, PATCH)
    search = _search(options, command, is_command)
    say(_IN_PLACE if options.in_place else _ISOLATED.format("" if options.allow_network else " and has no network"))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        outcome = search()
    except KeyboardInterrupt:
        say("Interrupted. No file was edited.")
        return -signal.SIGINT
    return _deliver(outcome, options)


def _search(options: argparse.Namespace, command: list[str], is_command: bool) -> Callable[[], "FixOutcome | Lowered"]:
    from unleak.fix.lowering import PeakSearch
    from unleak.fix.search import FixSearch
    from unleak.fix.trials import TrialRunner
    from unleak.peak.measuring import PeakJob
    from unleak.peak_data import PeakSettings

    def tell(progress: str) -> None:
        say(f"{progress}.")

    loop, runner = run.chosen_loop(options), TrialRunner(arguments.reach(options))
    if options.peak:
        settings = PeakSettings(MEASURED_STEPS, loop, options.steps or PEAK_TRIAL_STEPS)
        return PeakSearch(PeakJob(command, is_command, settings), runner, tell).run
    accepted = arguments.accepted_in(Path.cwd())
    return FixSearch(Job(command, is_command, loop, False, False, accepted, options.steps), runner, tell).run


def _deliver(outcome: "FixOutcome | Lowered", options: argparse.Namespace) -> int:
    from unleak.fix import showing
    from unleak.fix.lowering import Lowered
    from unleak.peak import showing as peak_showing
    from unleak.report import terminal, withheld

    if not isinstance(outcome, Lowered):
        if outcome.treatments:
            showing.print_outcome(outcome, sys.stderr)
            return _write(outcome, all(treatment.is_cured for treatment in outcome.treatments), options)
        remarks = withheld.remarks(outcome.withheld, has_failed=bool(outcome.status))
        terminal.print_report(
            replace(outcome.before, ending=" ".join((outcome.before.ending, *remarks)).strip()), sys.stderr
        )
        reason = "unleak found no leak to fix"
    elif outcome.accepted or outcome.rejected:
        showing.print_lowering(outcome, sys.stderr)
        return _write(outcome, not outcome.rejected, options)
    else:
        peak_showing.print_report(outcome.before, sys.stderr)
        reason = (
            "The program ran out of memory, which leaves no results to verify an edit against"
            if outcome.before.failure
            else "unleak knows no edit that would lower the peak"
        )
    if outcome.status and outcome.last_error:
        say(f"The program failed with: {outcome.last_error}")
    say(f"{reason}, so there is no patch.")
    return outcome.status


def _write(outcome: "FixOutcome | Lowered", is_complete: bool, options: argparse.Namespace) -> int:
    from unleak.fix import files

    diff = files.diff(outcome.originals, outcome.edited)
    sys.stdout.buffer.write(diff)
    sys.stdout.flush()
    is_verified = bool(diff) and not outcome.doubt
    if diff and not is_verified and (options.patch or options.write):
        say("The edit is unverified, so no file was written.")
    if is_verified and options.patch and (problem := options.patch.write(diff)):
        sys.stderr.write(problem)
        say("No file was edited.")
        return outputs.UNWRITTEN_STATUS
    try:
        if is_verified and options.write:
            files.write(outcome.originals, outcome.edited)
            say("The edits were written to your files.")
    except (OSError, files.NotWritten) as error:
        say(f"No file was edited: {error}.")
        return outputs.UNWRITTEN_STATUS
    return 0 if is_verified and is_complete else outputs.LEAK_STATUS
