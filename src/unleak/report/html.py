"""Reports as one page, which loads nothing and runs nothing."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from unleak.findings import Finding, Location, Report
from unleak.report import chart, grouping, process_names, words
from unleak.sizes import size


@dataclass(frozen=True)
class _SourceLine:
    location: Location
    role: str
    is_blamed: bool = False


def page(reports: Mapping[str, Report]) -> str:
    """The keys name the reports, and tell several of them apart."""
    groups = grouping.group_findings(reports)
    only = next(iter(reports.values())) if len(reports) == 1 else None
    evidence = words.evidence(only) if only else []
    levels = (
        [chart.level_chart(watched) for watched in only.watched[:1] if watched.history] if only and evidence else []
    )
    levels += [found for watched in (only.watched[:1] if only else ()) for found in chart.device_charts(watched)]
    return (
        environment()
        .get_template("page.html")
        .render(
            reports=reports,
            only=only,
            groups=groups,
            evidence=evidence,
            charts=levels + chart.charts(groups),
            remarks=words.remarks(only) if only else grouping.group_remarks(reports),
        )
    )


def environment() -> Environment:
    found = Environment(
        loader=PackageLoader("unleak.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    found.globals.update(words=words, process_names=process_names, size=size, frame=chart, source_lines=_source_lines)
    found.filters.update(split_at_code=re.compile(r"`([^`]*)`").split, command_line=shlex.join)
    return found


def _printable(value: object) -> object:
    """A file name can hold bytes that UTF-8 cannot encode. `Markup` is what our own macros return."""
    return words.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _source_lines(finding: Finding) -> list[_SourceLine]:
    """The source lines that a finding mentions. A line with several roles is shown once, with the last."""
    lines = [_SourceLine(finding.loop.location, "the loop")] if finding.loop else []
    lines += [_SourceLine(link.made_at, "creates the kept value") for link in finding.chain if link.made_at]
    role = "the line that allocates" if finding.stack else "the line to change"
    lines += [_SourceLine(finding.blame, role, is_blamed=True)] if finding.blame else []
    by_place = {(line.location.file, line.location.line): line for line in lines}
    return [by_place[place] for place in sorted(by_place)]
