"""Numbers and places, in the words that every renderer uses."""

import os
import unicodedata

from rich.filesize import decimal

from unleak.findings import Finding, Link, Location, Report, Verdict


def size(nbytes: int) -> str:
    return decimal(nbytes, precision=1).replace(" bytes", " B")


def place(location: Location) -> str:
    """Relative to the working directory or the installed package, or else just the file's name."""
    file = location.file.rpartition("-packages" + os.sep)[2]
    if os.path.isabs(file):
        relative = os.path.relpath(file)
        file = os.path.basename(file) if relative.startswith(os.pardir) else relative
    return f"{file}:{location.line}"


def printable(text: str) -> str:
    """The program's text must not be able to move the cursor or change the terminal."""
    return "".join(
        " " if char == "\t" else "?" if unicodedata.category(char) in ("Cc", "Cs") else char for char in text
    )


def rate(finding: Finding) -> str:
    text = f"{size(finding.bytes_per_step)} per step"
    if set(finding.devices) - {"cpu"}:
        text += f" ({', '.join(f'{size(nbytes)} on {device}' for device, nbytes in finding.devices.items())})"
    return text


def headline(report: Report) -> str:
    """What follows the verdict on the first line."""
    if report.verdict is Verdict.INCONCLUSIVE:
        return f". {report.reason}"
    where = f" (loop at {place(report.loop.location)})" if report.loop else ""
    if report.verdict is Verdict.CLEAN:
        return f". Nothing grew steadily{f' in {report.loop.steps:,} steps' if report.loop else ''}{where}."
    text = f", {size(report.bytes_per_step)} per step{where}."
    if report.steps_left is not None:
        text += f" At this rate memory runs out in about {int(float(f'{report.steps_left:.2g}')):,} steps."
    return text


def details(link: Link) -> str:
    made_at = link.made_at and f"made at {place(link.made_at)}"
    return ", ".join(filter(None, (link.remark, size(link.bytes) if link.bytes else "", made_at)))


def remarks(report: Report) -> list[str]:
    """What closes the report."""
    collected, freed = report.collected, ""
    if collected and collected.runs:
        freed = f"--collect freed {size(collected.bytes)} in {collected.cycles:,} hidden cycles"
        freed += f" ({collected.runs:,} collection{'s' if collected.runs > 1 else ''})."
    elif collected:
        freed = "--collect had nothing to do: memory never grew by enough."
    return [remark for remark in (freed, *report.limits, report.ending) if remark]
