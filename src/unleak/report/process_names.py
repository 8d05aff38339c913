"""Says in a line or two which of many processes a finding is in, and which of them differ."""

import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable

from unleak.findings import Finding, Report, Verdict
from unleak.sizes import size

_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)")
_MOST_KINDS, _MOST_RUNS, _MOST_OUTLIERS = 4, 6, 4
_OUTLIER_FACTOR = 1.5


def where(finding: Finding, report: Report) -> str:
    """Empty for a program of one process."""
    if len(report.processes) < 2 or not finding.shares:
        return ""
    line = finding.loop.location.line if finding.loop else 0
    rates = {share.name: share.bytes_per_step for share in finding.shares if share.loop_line == line}
    typical = statistics.median_low(list(rates.values()) or [0])
    outliers = [n for n, rate in rates.items() if not typical / _OUTLIER_FACTOR <= rate <= typical * _OUTLIER_FACTOR]
    outliers.sort(key=lambda name: -abs(rates[name] - typical))
    names = {share.name for share in finding.shares}
    kinds = set(map(_kind, names))
    spared = {
        p.name for p in report.processes if _kind(p.name) in kinds and p.verdict is not Verdict.INCONCLUSIVE
    } - names
    text = f"In {folded(share.name for share in finding.shares)}"
    text += f", but not in {folded(spared)}." if spared else "."
    if outliers:
        shown = ", ".join(f"{size(rates[name])} in {name}" for name in outliers[:_MOST_OUTLIERS])
        more = f", and {len(outliers) - _MOST_OUTLIERS:,} more differ" if len(outliers) > _MOST_OUTLIERS else ""
        text += f" The usual rate is {size(typical)}, against {shown}{more}."
    return text


def summary(report: Report) -> str:
    """What became of each process."""
    if len(report.processes) < 2:
        return ""
    names: dict[str, list[str]] = defaultdict(list)
    for process in sorted(
        report.processes, key=lambda process: (process.is_brief, list(Verdict).index(process.verdict), -process.work)
    ):
        names["few or no steps" if process.is_brief else process.verdict.value].append(process.name)
    machines = len({process.host for process in report.processes})
    where = f" on {machines:,} machines" if machines > 1 else ""
    parts = " ".join(f"{outcome.capitalize()}: {folded(found)}." for outcome, found in names.items())
    return f"{len(report.processes):,} processes{where}. {parts}"


def folded(names: Iterable[str]) -> str:
    """Such as `rank 0-3, 7; train.py`."""
    kinds: dict[tuple[str, str], Counter[int | None]] = defaultdict(Counter)
    for name in names:
        match = _LAST_NUMBER.fullmatch(name)
        kinds[_kind(name)][int(match[2]) if match else None] += 1
    parts = [_of_kind(*kind, counts) for kind, counts in kinds.items()]
    rest = sum(counts.total() for counts in list(kinds.values())[_MOST_KINDS:])
    return "; ".join(parts[:_MOST_KINDS]) + (f"; and {rest:,} more" if rest else "")


def _kind(name: str) -> tuple[str, str]:
    match = _LAST_NUMBER.fullmatch(name)
    return (match[1], match[3]) if match else (name, "")


def _of_kind(before: str, after: str, counts: Counter[int | None]) -> str:
    numbers = sorted(number for number in counts if number is not None)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    to = " to " if before.endswith("-") else "-"  # `Process-1-2` would read as one name
    texts = [f"{run[0]}{to}{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    is_cut = len(texts) > _MOST_RUNS
    total = f" ({counts.total():,} in all)" if is_cut or counts.total() > len(counts) else ""
    return f"{before}{', '.join(texts[:_MOST_RUNS] + ['...'] * is_cut)}{after}{total}"
