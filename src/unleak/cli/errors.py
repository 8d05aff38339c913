"""Usage errors, which are reported in one line before anything runs."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

_UNKNOWN = re.compile(r"invalid choice: '([^']*)'|unrecognized arguments: (-[^ =]*)")


class UsageError(Exception):
    pass


class Parser(argparse.ArgumentParser):
    known: Sequence[str] = ()  # commands and options to suggest for a mistyped one

    def error(self, message: str) -> NoReturn:
        import difflib

        unknown = _UNKNOWN.search(message)
        nearest = difflib.get_close_matches(unknown[1] or unknown[2] or "", self.known, 1) if unknown else []
        hint = f". Did you mean `{nearest[0]}`?" if nearest else f" (see `{self.prog} --help`)"
        raise UsageError(message + hint)
