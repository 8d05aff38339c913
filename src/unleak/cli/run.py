"""`unleak run`: watch a Python program."""

import argparse
import contextlib
import os
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from unleak import accepted, render
from unleak.cli import outputs
from unleak.cli.errors import UsageError
from unleak.cli.signals import Relay
from unleak.cli.supervisor import Job, Supervisor

SUMMARY = "run a Python program, and report what leaks in it"
USAGE = "unleak run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"


def configure(parser: argparse.ArgumentParser) -> None:
    outputs.add_options(parser)
    parser.add_argument("--stop-on-leak", action="store_true", help="end the program as soon as a leak is certain")
    parser.add_argument("--collect", action="store_true", help="free hidden cycles as they pile up")
    parser.add_argument("--loop", metavar="FILE:LINE", help="the loop whose iterations are the steps")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run MODULE, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or the module, and its arguments")


def execute(options: argparse.Namespace) -> int:
    program: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise UsageError("name the program to run: unleak run SCRIPT, or unleak run -m MODULE")
    (_check_module if options.is_module else _check_script)(program[0])
    loop = _parse_loop(options.loop, program[0]) if options.loop else None
    destination = outputs.Outputs(options, inputs=program[:1])
    prefix = ["-m"] if options.is_module else ["--"] if program[0].startswith("-") else []
    job = Job([*prefix, *program], loop, options.stop_on_leak, options.collect, _accepted())
    with contextlib.closing(Relay()) as relay:  # until the report is written, no signal ends this process
        supervisor = Supervisor(job, relay)
        status = destination.deliver(supervisor.run(render.announce))
    if status and not (supervisor.status or supervisor.was_stopped):
        from unleak.cli import ranks

        ranks.wait_for_others()
    return supervisor.status or status


def _accepted() -> frozenset[str]:
    try:
        return accepted.fingerprints(Path.cwd())
    except accepted.BadSettings as error:
        raise UsageError(str(error)) from None


def _check_script(script: str) -> None:
    if not os.path.exists(script):
        raise UsageError(f"cannot run {script}: no such file")
    if not os.access(script, os.R_OK):
        raise UsageError(f"cannot run {script}: permission denied")
    if os.path.isdir(script) and PathFinder.find_spec("__main__", [script]) is None:
        raise UsageError(f"cannot run {script}: it is a directory with no __main__.py")


def _check_module(name: str) -> None:
    """Finds it without importing its packages, which would run the user's code here."""
    package, *inner = name.split(".")
    spec = PathFinder.find_spec(package, [os.getcwd()]) or (find_spec(package) if package else None)
    for part in inner:
        if spec is None or spec.submodule_search_locations is None:
            break
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    if spec is None:
        raise UsageError(f"cannot run {name}: no such module")


def _parse_loop(text: str, script: str) -> tuple[str, int]:
    from unleak.watcher import spans

    file, _, line = text.rpartition(":")
    if not file or not line.isdecimal():
        raise UsageError(f"--loop takes FILE:LINE, such as train.py:42, not {text}")
    path = next(filter(os.path.isfile, (file, os.path.join(os.path.dirname(script), file))), None)
    if path is None:
        raise UsageError(f"--loop {text}: no such file")
    if spans.innermost(os.path.realpath(path), int(line)) is None:
        raise UsageError(f"--loop {text}: there is no loop at that line")
    return os.path.realpath(path), int(line)
