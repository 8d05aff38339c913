"""The `unleak` command."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import unleak
from unleak.cli import native, report, run, signals
from unleak.cli.errors import Parser, UsageError

USAGE_STATUS = 2
_COMMANDS = {"run": run, "native": native, "report": report}


def main(arguments: Sequence[str]) -> int:
    """The exit status, which is negative if the watched program was ended by that signal."""
    parser = Parser(prog="unleak", description=unleak.__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.configure(
            commands.add_parser(name, help=summary, description=summary, usage=command.USAGE, allow_abbrev=False)
        )
    try:
        options = parser.parse_args(arguments)
        status: int = _COMMANDS[options.command].execute(options)
    except UsageError as error:
        print(f"unleak: {error}", file=sys.stderr)
        return USAGE_STATUS
    return status


def entry_point() -> NoReturn:
    status = main(sys.argv[1:])
    if status < 0:
        signals.end_by(-status)
    sys.exit(status if status >= 0 else 128 - status)
