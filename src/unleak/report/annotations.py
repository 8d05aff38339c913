"""Under GitHub Actions, a finding is also an annotation on its line."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TextIO

from unleak.findings import Finding, Report, Severity
from unleak.report import words

_LEVELS = {Severity.LEAK: "error", Severity.GROWTH: "warning", Severity.NOTE: "notice"}
_IN_MESSAGE = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


@contextlib.contextmanager
def annotated(reports: Iterable[Report], stream: TextIO) -> Iterator[None]:
    """Print the reports inside this context. It stops the runner from obeying commands in quoted source lines."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        yield
        return
    token = os.urandom(16).hex()
    stream.write(f"\n::stop-commands::{token}\n")
    yield
    commands = (_command(finding, report) for report in reports for finding in report.findings)
    stream.write("".join(f"{line}\n" for line in (f"::{token}::", *dict.fromkeys(commands))))
    stream.flush()


def _command(finding: Finding, report: Report) -> str:
    properties = {"title": ", ".join(filter(None, (f"unleak: {finding.severity}", words.pace(finding, report))))}
    if finding.blame:
        file = os.path.relpath(os.path.abspath(finding.blame.file), os.environ.get("GITHUB_WORKSPACE", "."))
        properties = {"file": file, "line": str(finding.blame.line)} | properties
    subject = "This line " if finding.blame else f"{words.function(finding.stack[0])} " if finding.stack else ""
    explanation = words.explanation(finding)
    message = f"{subject * explanation[:1].islower()}{explanation}\nFix: {finding.fix}"
    listed = ",".join(f"{name}={_escaped(value, _IN_PROPERTY)}" for name, value in properties.items())
    return f"::{_LEVELS[finding.severity]} {listed}::{_escaped(message, _IN_MESSAGE)}"


def _escaped(text: str, table: dict[str, str]) -> str:
    return words.printable(text.translate({ord(char): code for char, code in table.items()}))
