"""The `unleak` command."""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

import unleak
from unleak.cli import attach, fix, native, peak, report, run
from unleak.cli.errors import Parser, UsageError
from unleak.session import signals
from unleak.session.launch import NotIsolated, NotStarted

USAGE_STATUS = 2
_HELP_WIDTH = 78
_NOT_ISOLATED = (
    "the job was not run, since it cannot be isolated: {}. Add --in-place to run it on your real files, which it may "
    "then overwrite or remove."
)
_COMMANDS = {"run": run, "fix": fix, "peak": peak, "attach": attach, "native": native, "report": report}


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib import metadata  # it is slow to import

        print(f"unleak {metadata.version('unleak')}")
        parser.exit()


def main(arguments: Sequence[str]) -> int:
    """The exit status, which is negative if the watched program was ended by that signal."""
    summary = (unleak.__doc__ or "").partition("\n")[0]
    parser = Parser(prog="unleak", description=summary, allow_abbrev=False, epilog=f"Example: {run.EXAMPLE}")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    parser.known = [*_COMMANDS, "--version", "--help"]
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        own = commands.add_parser(
            name,
            help=command.SUMMARY,
            description=textwrap.fill(command.SUMMARY, _HELP_WIDTH),
            usage=command.USAGE,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,  # so that the example stays on one line
        )
        command.configure(own)
        own.epilog = "\n\n".join(filter(None, (own.epilog, f"Example: {command.EXAMPLE}")))
        if name in arguments[:1]:
            parser.known = [option for action in own._actions for option in action.option_strings]
    try:
        options = parser.parse_args(arguments)
        if options.command is None:  # argparse would say this before it names a mistyped option
            parser.error("the following arguments are required: COMMAND")
        status: int = _COMMANDS[options.command].execute(options)
    except NotIsolated as error:
        print(f"unleak: {_NOT_ISOLATED.format(error)}", file=sys.stderr)
        return USAGE_STATUS
    except (UsageError, NotStarted) as error:
        print(f"unleak: {error}", file=sys.stderr)
        return USAGE_STATUS
    return status


def entry_point() -> NoReturn:
    status = main(sys.argv[1:])
    if status < 0:
        signals.end_by(-status)
    sys.exit(status if status >= 0 else 128 - status)
