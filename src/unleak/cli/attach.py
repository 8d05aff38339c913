"""`unleak attach`: watch a Python process that is already running."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

from unleak.cli import arguments, outputs
from unleak.cli.errors import UsageError

SUMMARY = "find leaks in a Python job that is already running, without restarting it"
USAGE = "unleak attach [OPTIONS] PID"
EXAMPLE = "unleak attach --seconds 30 12345"


def configure(parser: argparse.ArgumentParser) -> None:
    outputs.add_options(parser)
    outputs.add_log(parser)
    parser.add_argument(
        "--seconds", metavar="N", type=arguments.seconds, default=60, help="watch for at most N seconds (default: 60)"
    )
    parser.add_argument(
        "--collect",
        action="store_true",
        help="free the reference cycles that gc.collect() misses, now and until the job ends",
    )
    parser.add_argument(
        "pid", metavar="PID", type=_pid, help="the job's process id. Its Python children are watched too"
    )


def execute(options: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise UsageError("`unleak attach` works only on Linux")
    from unleak.attach import target, visit

    try:
        process = target.find(options.pid)
        folder = target.folder(process)
        destination = outputs.Outputs(options)
        accepted = arguments.accepted_in(folder)
        with visit.Visit(process, accepted, destination.log) as visiting, _progress() as show:
            signal.signal(signal.SIGINT, lambda *_: visiting.hurry())
            report = visiting.run(options.seconds, options.collect, show)
    except target.Refusal as refusal:
        raise UsageError(f"cannot attach to {options.pid}: {refusal}.") from None
    except KeyboardInterrupt:
        return -signal.SIGINT
    return destination.deliver(report)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, str], None]]:
    """Yield a function that shows a phase and its details. When stderr is not a terminal, only phases are printed."""
    from unleak.report import terminal

    console, phases = terminal.console_on(sys.stderr), set[str]()

    def show(phase: str, details: str) -> None:
        if console.is_terminal:
            status.update(terminal.plain(f"{phase} {details}"))
        elif phase not in phases:
            phases.add(phase)
            console.print(terminal.plain(f"unleak: {phase}"), soft_wrap=True)

    with console.status("") as status:
        yield show


def _pid(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and 0 < len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"expected a process id, not {text}")
    return int(text)
