"""`unleak run`: watch a Python program."""

import argparse
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from unleak import report
from unleak.cli import arguments, commands, outputs
from unleak.cli.errors import UsageError
from unleak.findings import Loop, Report, Severity
from unleak.heap import interpreter
from unleak.session import Session
from unleak.supervisor.job import Job, Supervisor
from unleak.thresholds.pacing import FEWEST_STEPS

SUMMARY = "run a Python program or a whole job, and report what leaks in it"
USAGE = "unleak run [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS...]"
EXAMPLE = "unleak run --steps 200 --html report.html train.py --epochs 3"


def configure(parser: argparse.ArgumentParser) -> None:
    outputs.add_options(parser)
    outputs.add_log(parser)
    parser.add_argument(
        "--stop-on-leak", action="store_true", help="end the program between steps once a leak is certain"
    )
    parser.add_argument("--steps", metavar="N", type=steps, default=0, help="end the program after N steps")
    parser.add_argument(
        "--seconds", metavar="N", type=arguments.seconds, default=0, help="send the job Ctrl-C after N seconds"
    )
    parser.add_argument("--folder", metavar="DIR", type=Path, help="keep the report up to date in a shared folder")
    parser.add_argument("--max-growth", metavar="SIZE", type=_size, help="exit with 3 above this growth per step")
    parser.add_argument("--collect", action="store_true", help="free the reference cycles that gc.collect() misses")
    add_program(parser)


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--loop", metavar="FILE:LINE", help="the loop whose iterations are the steps")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run MODULE, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script, module or command, and its arguments")


def program(options: argparse.Namespace, name: str) -> tuple[list[str], bool]:
    """The arguments for this Python, or else a command. Also whether it is one."""
    if interpreter.UNSUPPORTED:
        raise UsageError(interpreter.UNSUPPORTED)
    if not (given := _given(options)):
        ours = f"unleak {name}"
        raise UsageError(f"name the program to run: {ours} SCRIPT, {ours} -m MODULE, or {ours} -- COMMAND")
    is_command = options.program[0] == "--" and not options.is_module and commands.is_command(given[0])
    check = commands.check_module if options.is_module else commands.check_script
    (commands.check_command if is_command else check)(given[0])
    prefix = ["-m"] if options.is_module else ["--"] if given[0].startswith("-") else []
    return [*prefix, *given], is_command


def _given(options: argparse.Namespace) -> list[str]:
    return list(options.program[1:] if options.program[:1] == ["--"] else options.program)


def execute(options: argparse.Namespace) -> int:
    command, is_command = program(options, "run")
    loop = chosen_loop(options)
    destination = outputs.Outputs(options)
    job = Job(
        command,
        is_command,
        loop,
        options.stop_on_leak,
        options.collect,
        arguments.accepted_in(Path.cwd()),
        options.steps,
        options.seconds,
        options.max_growth,
        options.folder and outputs.make_folder(options.folder),
    )
    with Session() as session:
        result, ending = Supervisor(job, session, destination.log).run(report.announce)
        excess = _excess(result, options.max_growth)
        from unleak.supervisor import ranks

        is_failure = bool(excess or outputs.exit_status([result], options.strict, has_failed=False))
        is_withheld = is_failure and not (ending.status or ending.stop_reason or ranks.may_fail())
        closing = " ".join(filter(None, (result.ending, excess, ranks.WITHHELD if is_withheld else "")))
        status = destination.deliver(replace(result, ending=closing))
    status = outputs.LEAK_STATUS if excess else status
    if ending.status or ending.stop_reason or not status:
        return ending.status or status
    if not ranks.may_fail():
        return 0
    ranks.wait_for_others()
    return status


def _excess(result: Report, limit: int | None) -> str:
    """What to say if --max-growth is passed. A loop that is too idle for snapshots has only its meter."""
    if limit is None:
        return ""
    from unleak.series import Point, estimate
    from unleak.sizes import size

    rates = Counter[Loop | None]()
    for finding in result.findings:
        rates[finding.loop] += 0 if finding.severity is Severity.NOTE else finding.bytes_per_step
    # The meter also has the few kB that each snapshot leaves, so only the low end of its rate is the program's.
    loops = [] if result.findings else result.watched[:1]
    on_devices = [each.history for loop in loops for each in loop.devices if each.measure == "allocated"]
    meters = [[Point(*reading) for reading in history] for history in [*(w.history for w in loops), *on_devices]]
    rate = max([*rates.values(), *(round(estimate(readings).low) for readings in meters)], default=0)
    return f"Memory grew by {size(rate)} per step, and --max-growth allows {size(limit)}." if rate > limit else ""


def steps(text: str) -> int:
    if not text.isdecimal() or int(text) < FEWEST_STEPS:
        raise argparse.ArgumentTypeError(f"give a whole number, {FEWEST_STEPS} or more, not {text}")
    return int(text)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmg])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"give a size, such as 500, 4kB or 1.5MiB, not {text}")
    number, prefix, is_binary = match.groups()
    return round(float(number) * int((1024 if is_binary else 1000) ** " kmg".index(prefix or " ")))


def chosen_loop(options: argparse.Namespace) -> tuple[str, int]:
    if not options.loop:
        return "", 0
    from unleak.agent import spans

    text, script = options.loop, _given(options)[0]
    file, _, line = text.rpartition(":")
    if not file or not line.isdecimal():
        raise UsageError(f"--loop takes FILE:LINE, such as train.py:42, not {text}")
    path = next(filter(os.path.isfile, (file, os.path.join(os.path.dirname(script), file))), None)
    if path is None:
        raise UsageError(f"--loop {text}: no such file")
    if spans.innermost(os.path.realpath(path), int(line)) is None:
        raise UsageError(f"--loop {text}: there is no loop at that line")
    return os.path.realpath(path), int(line)
