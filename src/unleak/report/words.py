"""The text that the terminal, the HTML page and the annotations share."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from unleak.findings import (
    DeviceLevels,
    Finding,
    Frame,
    Holder,
    Kind,
    Link,
    Location,
    Loop,
    OutOfMemory,
    Report,
    Verdict,
    WatchedLoop,
)
from unleak.report import process_names
from unleak.sizes import size
from unleak.thresholds.growth import LARGE_GAIN
from unleak.thresholds.judging import LEAST_DATA_RATE

LAST_RISE = "When its memory last rose, it was at "
_AT_EXHAUSTION = "What held the most memory when it ran out:"
_HOLDERS_NOW = "What holds the most memory now:"
_ACCOUNT_ROWS = {
    "charged": "Charged by the system",
    "held": "  held by variables",
    "unknown": "  in use, holder unknown",
    "free": "  free, but kept by the allocator",
    "outside": "  outside the allocator",
    "segments": "  shared segments, not in `top`",
    "files": "Mapped files, which `top` adds",
}


def place(location: Location) -> str:
    """Relative to the working directory or the installed package, or else just the file's name."""
    file = location.file.rpartition("-packages" + os.sep)[2]
    if os.path.basename(os.path.dirname(file)).startswith("ipykernel_"):  # where a notebook pretends its cells are
        file = "<cell>"
    elif os.path.isabs(file):
        relative = os.path.relpath(file)
        file = os.path.basename(file) if relative.startswith(os.pardir) else relative
    return f"{file}:{location.line}"


def printable(text: str) -> str:
    """The program's text must not be able to move the cursor or change the terminal."""
    return "".join(
        " " if char == "\t" else "?" if unicodedata.category(char) in ("Cc", "Cs") else char for char in text
    )


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{_rounded(seconds / length)} {unit}"
    return f"{_rounded(seconds)} s"


def _rounded(number: float, digits: int = 2) -> str:
    return f"{float(f'{number:.{digits}g}'):,.12g}"


def _per_second(measured: Finding | Report) -> str:
    text = f"{size(measured.bytes_per_second)} per second"
    count = _rounded(measured.allocations_per_second, 3)
    return f"{text}, in {count} allocation{'' if count == '1' else 's'} per second" if count != "0" else text


def function(frame: Frame) -> str:
    if frame.function:
        return frame.function
    return f"code in {frame.module or 'no module'}" if frame.offset is None else f"{frame.module}+{frame.offset:#x}"


def calls(stack: Sequence[Frame]) -> list[tuple[str, str, str]]:
    """A preposition, a function and a place for each. Without a line, the place is the module, where that changes."""
    rows = []
    for index, frame in enumerate(stack):
        is_new = frame.function and (index == 0 or frame.module != stack[index - 1].module)
        where = place(frame.location) if frame.location else frame.module if is_new else ""
        rows.append(("from" if index else "in", function(frame), where))
    return rows


def rate(finding: Finding) -> str:
    if finding.bytes_per_second:
        return _per_second(finding)
    return by_memory(finding.devices, finding.bytes_per_step, f" {per_step(finding.loop)}")


def by_memory(devices: Mapping[str, int], total: int, unit: str = "") -> str:
    """`total` if it is all on the host. Otherwise each memory's share, since their sum says nothing of either."""
    shares = sorted(((nbytes, device) for device, nbytes in devices.items() if nbytes), reverse=True)
    if all(device == "cpu" for _, device in shares):
        return f"{size(total)}{unit}"
    parts = (f"{size(nbytes)}{unit * (not at)} on {memory(device)}" for at, (nbytes, device) in enumerate(shares))
    return " and ".join(parts)


def memory(device: str) -> str:
    return "the host" if device == "cpu" else device


def ran_out(error: OutOfMemory) -> str:
    return f"Memory ran out on {memory(error.device)}." if error.resident is None else "The process was killed."


def against_exhaustion(report: Report) -> str:
    """The cure for running out of memory, unless a finding has the same."""
    fix = report.out_of_memory.fix if report.out_of_memory else ""
    return "" if any(finding.fix == fix for finding in report.findings) else fix


def per_step(loop: Loop | None) -> str:
    return f"per call of `{loop.function}`" if loop and loop.function else "per step"


def pace(finding: Finding, report: Report) -> str:
    """The rate, followed by its loop if that is not the report's loop. Empty for a note that has no rate."""
    loop = f" ({loop_place(finding.loop)})" if finding.loop and finding.loop != report.loop else ""
    return rate(finding) + loop if finding.bytes_per_step or finding.bytes_per_second else ""


def pace_beside(finding: Finding, report: Report, gravest: Finding) -> str:
    """One report's row under a finding that several share."""
    severity = "" if finding.severity is gravest.severity else finding.severity.value
    return ", ".join(filter(None, (pace(finding, report), severity)))


def holder(finding: Finding) -> str:
    """The variable at the head of the chain, or the reference that closes the cycle, or the function that allocates."""
    if finding.timeline:
        return function(finding.stack[0]) if finding.stack else "Python code"
    if not finding.chain:
        return finding.library or ("native code" if finding.kind is Kind.NATIVE_GROWTH else "an unknown holder")
    first = finding.chain[0]
    if finding.cycle:
        # Without its shape, which may differ from rank to rank.
        start = first.object.partition("[")[0]
        return " ".join(("cycle through", start, *(link.via for link in finding.chain[1:2])))
    return first.via or first.object


def explanation(finding: Finding) -> str:
    """An explanation's subject is the blamed line. This supplies a subject if there is no such line."""
    if not (finding.blame or finding.stack) and finding.explanation[:1].islower():
        return f"A line that unleak could not identify {finding.explanation}"
    return finding.explanation


def verdict(report: Report) -> str:
    return report.verdict.upper() if report.verdict in (Verdict.LEAK, Verdict.GROWTH) else report.verdict.value


def tally(reports: Collection[Report]) -> str:
    counts = Counter(report.verdict for report in reports)
    return f"{len(reports)} reports ({', '.join(f'{counts[each]} {each}' for each in Verdict if counts[each])})"


def headings(reports: Collection[Report]) -> list[str]:
    """The columns of figures in a table of reports: those for steps, those for seconds, or both."""
    columns = {report.seconds is not None: list(_own_figures(report)) for report in reports}
    return [heading for is_native in sorted(columns) for heading in columns[is_native]]


def figures(report: Report, columns: list[str]) -> list[str]:
    own = _own_figures(report)
    return [own.get(heading) or "-" for heading in columns]


def _own_figures(report: Report) -> dict[str, str]:
    if report.seconds is None:
        rates = by_memory(report.rates_by_device, report.bytes_per_step) if report.bytes_per_step else ""
        return {"Per step": rates, "Steps": steps(report.loop) if report.loop else ""}
    return {
        "Per second": size(report.bytes_per_second) if report.bytes_per_second else "",
        "Allocations/s": _rounded(report.allocations_per_second, 3) if report.bytes_per_second else "",
        "Time": duration(report.seconds),
    }


def headline(report: Report) -> str:
    """What follows the verdict on the first line."""
    if report.verdict is Verdict.INCONCLUSIVE:
        return f". {report.reason}"
    if report.seconds is not None:
        return _native_headline(report, report.seconds)
    where = f" ({loop_place(report.loop)})" if report.loop else ""
    if report.loop and report.loop.function and report.verdict is not Verdict.CLEAN:
        where = f" ({place(report.loop.location)})"
    if report.verdict is Verdict.CLEAN:
        return _clean_headline(report, where)
    if not report.bytes_per_step and report.out_of_memory:
        return f", by {report.out_of_memory.cause}{where}."
    rates = by_memory(report.rates_by_device, report.bytes_per_step, f" {per_step(report.loop)}")
    is_beside_gpu = report.runs_out_on != "cpu" and report.rates_by_device.keys() == {"cpu"}
    text = f", {rates}{' on the host' * is_beside_gpu}{where}."
    if report.steps_left is not None:
        which = "memory" if report.runs_out_on == "cpu" else f"the memory of {report.runs_out_on}"
        time = "" if report.seconds_left is None else f" ({duration(report.seconds_left)})"
        text += f" At this rate {which} runs out in about {_rounded(report.steps_left)} steps{time}."
    return text


def loop_place(loop: Loop) -> str:
    name = f"`{loop.function}`" if loop.function else "the function"
    return f"{f'calls of {name}' if loop.is_call else 'loop'} at {place(loop.location)}"


def steps(loop: Loop) -> str:
    return f"about {_rounded(loop.steps, 3)}" if loop.is_estimated else f"{loop.steps:,}"


def _clean_headline(report: Report, where: str) -> str:
    seen = f"{steps(report.loop)} steps{where}" if report.loop else "the run"
    rest = f", and memory stayed flat for another {duration(report.flat_seconds)}" if report.flat_seconds else ""
    watched = next(iter(report.watched), None)
    if watched is None or watched.bound is None:
        return f". Nothing grew steadily in {seen}{rest}."
    if watched.fastest_rate >= LEAST_DATA_RATE:
        return f". Nothing leaks in {seen}{rest}. Memory grew, but in single jumps, to a limit, or as it is needed."
    bounds = {"cpu": watched.bound}
    for levels in watched.devices:
        bounds[levels.device] = max(bounds.get(levels.device, 1), levels.bound or 0)
    rise = watched.charged[-1][1] - watched.charged[0][1] if watched.charged else 0
    is_beyond_bound = rise - watched.bound * watched.loop.steps >= LARGE_GAIN
    before = f" That is after it had risen by {size(rise)}, and levelled off." if is_beyond_bound else ""
    return f". Growth is under {by_memory(bounds, watched.bound, ' per step')} over {seen}{rest}.{before}"


def evidence(report: Report) -> list[list[str]]:
    """For a report without findings: a table of the resident memory in each loop. The first row has the headings."""
    if report.verdict not in (Verdict.CLEAN, Verdict.INCONCLUSIVE) or not report.watched:
        return []
    rows = [["Loop", "Steps", "Start", "Peak", "End", "Growth/step"]]
    for watched in report.watched:
        loop = [place(watched.loop.location), steps(watched.loop)]
        if watched.devices:
            rows += [[*loop, *[""] * 4], ["  host", "", *_levels(watched)]]
            rows += [[f"  {each.device} {each.measure}", "", *_levels(each)] for each in watched.devices]
        else:
            rows.append([*loop, *_levels(watched)])
    return rows


def _levels(series: WatchedLoop | DeviceLevels) -> list[str]:
    levels = [level for _, level in (isinstance(series, WatchedLoop) and series.charged) or series.history]
    sizes = [size(level) for level in (levels[0], max(levels), levels[-1])] if levels else ["-"] * 3
    return [*sizes, "-" if series.bound is None else f"< {size(series.bound)}"]


def account(report: Report) -> list[list[str]]:
    """A table of the host's memory at the first snapshot and the last. The first row has the headings."""
    if not report.accounts:
        return []
    rows = [["Host memory", "First snapshot", "Last", "Change"]]
    for field, name in _ACCOUNT_ROWS.items():
        first, last = (getattr(each, field) for each in (report.accounts[0], report.accounts[-1]))
        if first is not None and last is not None and (first or last or field != "segments"):
            rows.append([name, size(first), size(last), ("-" if last < first else "+") + size(abs(last - first))])
    return rows


def _native_headline(report: Report, seconds: float) -> str:
    if report.verdict is Verdict.CLEAN:
        most = report.most_bytes_per_second
        bound = f" No call stack grows by more than {size(most)} per second." if most else ""
        return f". Nothing grew steadily in {duration(seconds)}.{bound}"
    text = f", {_per_second(report)}."
    if report.seconds_left is not None:
        text += f" At this rate memory runs out in about {duration(report.seconds_left)}."
    return text


def details(link: Link) -> str:
    made_at = link.made_at and f"made at {place(link.made_at)}"
    return ", ".join(filter(None, (link.remark, size(link.bytes) if link.bytes else "", made_at)))


def held(finding: Finding) -> str:
    amount = size(finding.held_bytes or 0)
    return (
        f"at least {amount}. Only what was added while unleak watched could be counted."
        if finding.held_is_partial
        else f"{amount}."
    )


def holder_lists(report: Report) -> list[tuple[str, Sequence[Holder]]]:
    """The report's lists of what holds the most memory, each with its heading."""
    lists = (_AT_EXHAUSTION, report.largest_holders), (_HOLDERS_NOW, report.holders_now)
    return [(heading, holders) for heading, holders in lists if holders]


def also_held(holder: Holder) -> str:
    also = f"keeps the same memory in `{holder.name}`" if holder.blame else f"`{holder.name}` keeps the same memory"
    return f"{also}. Change both, because either one alone keeps it."


def contents(holder: Holder) -> str:
    """What a holder is, what takes up most of it, and where."""
    first, last = holder.chain[0], holder.chain[-1]
    text = ", ".join(filter(None, (first.object, first.remark)))
    if len(holder.chain) > 1 and not holder.cycle:
        text += f". Largest part: {last.via} {last.object}" if last.bytes else f". It keeps {last.object}"
    if set(holder.devices) - {"cpu"}:
        text += ". " + ", ".join(f"{size(nbytes)} on {memory(device)}" for device, nbytes in holder.devices.items())
    return f"{text}. {holder.hint}".rstrip()


def remarks(report: Report) -> list[str]:
    """The sentences at the end of the report."""
    collected, freed = report.collected, ""
    if collected and collected.runs:
        freed = f"--collect freed {size(collected.bytes)} in {collected.cycles:,} hidden cycles"
        freed += f" ({collected.runs:,} collection{'s' if collected.runs > 1 else ''})."
    elif collected and report.verdict is not Verdict.INCONCLUSIVE:  # or it may not have been watching
        freed = "--collect had nothing to do: memory never grew enough to start a collection."
    return [remark for remark in (process_names.summary(report), freed, *report.limits, report.ending) if remark]
