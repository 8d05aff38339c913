"""From the recordings of a job to its report."""

import itertools
from collections.abc import Iterator, Sequence

from unleak.device_memory import Measure
from unleak.findings import DeviceLevels, Location, Loop, WatchedLoop
from unleak.heap.shape import HOST
from unleak.journal import source
from unleak.judge.exhaustion import explained
from unleak.peak.parts import DevicePeak
from unleak.peak.results import PeakReport
from unleak.peak.savings import Savings
from unleak.peak.timeline import Timeline
from unleak.peak_data import PeakRecording, StepKind
from unleak.report import words
from unleak.sizes import size
from unleak.thresholds import peak as thresholds

_NOTHING = (
    "No step was found. unleak looks for a loop or a model call. The program must import a supported framework, "
    "and run on Python 3.11 or later without a debugger or coverage tool."
)
_ENDINGS = {
    StepKind.LOOP: "an iteration of the loop",
    StepKind.FORWARD: "a call of the model",
    StepKind.BACKWARD: "backward",
    StepKind.OPTIMIZER: "the optimizer's step",
    StepKind.CHOSEN_LOOP: "an iteration of the loop",
}


def report(recordings: Sequence[PeakRecording], problems: Sequence[str], has_failed: bool) -> PeakReport:
    """Report the highest peak among the recordings with the best kind of step.

    An out-of-memory error counts only if the job did not recover from it.
    """
    usable = [recording for recording in recordings if has_failed or not recording.failure]
    best = max(map(_rank, usable), default=None)
    timelines = (Timeline(recording) for recording in usable if _rank(recording) == best and recording.marks)
    found = [peaks for timeline in timelines if (peaks := _peaks(timeline))]
    if not found:
        return PeakReport(None, reason=" ".join(problems) or _NOTHING)
    found.sort(key=lambda peaks: peaks[0].bytes)
    main, *others = found[-1]
    recording = main.timeline.recording
    findings, saving = Savings(main).findings()
    processes = {peaks[0].timeline.recording.process: peaks[0].bytes for peaks in found}
    return PeakReport(
        main.described(),
        tuple(other.described() for other in others),
        tuple(findings),
        saving,
        failure=recording.failure,
        out_of_memory=recording.out_of_memory and explained(recording.out_of_memory, (), _levels(main)),
        measured="" if recording.failure else _measured(main.timeline),
        processes=dict(sorted(processes.items())) if len(processes) > 1 else {},
        limits=(*_remarks(main), *recording.limits, *problems),
    )


def _levels(peak: DevicePeak) -> list[WatchedLoop]:
    """The memory at the ends of the measured steps, in the form that `unleak run` has it."""
    history = tuple(enumerate(peak.levels[end - peak.timeline.start] for end in peak.timeline.ends))
    devices = (DeviceLevels(peak.device, Measure.ALLOCATED, history),)
    return [WatchedLoop(Loop(Location("", 0), len(history)), history, devices=devices)]


def _rank(recording: PeakRecording) -> tuple[bool, int]:
    return bool(recording.failure), recording.kind


def _peaks(timeline: Timeline) -> list[DevicePeak]:
    peaks = (DevicePeak(timeline, device) for device in {block.address[0] for block in timeline.blocks})
    return sorted((peak for peak in peaks if peak.bytes), key=lambda peak: (peak.device == HOST, -peak.bytes))


def _measured(timeline: Timeline) -> str:
    recording = timeline.recording
    if len(recording.ends) < 2:
        return "The program did not finish a second step, so everything from its first step on was measured."
    last = len(recording.ends)
    first = last - len(timeline.ends) + 2
    steps = f"Step {last} was" if first == last else f"Steps {first} to {last} were"
    place = f" at {words.place(source.locate(*recording.step_place))}" if recording.step_place else ""
    return f"{steps} measured. A step ends with {_ENDINGS[recording.kind]}{place}."


def _remarks(peak: DevicePeak) -> Iterator[str]:
    timeline, least = peak.timeline, thresholds.LEAST_SHARE * peak.bytes
    lasting = (b for b in peak.blocks if b.born < timeline.start < timeline.end < b.freed)
    if (unseen := sum(block.nbytes for block in lasting if block not in timeline.sightings)) > least:
        yield f"{size(unseen)} of the temporaries is never freed between steps. A library or native code holds it."
    if (earlier := timeline.highest_before(peak.device)) > peak.bytes + least:
        yield f"Memory was higher before the measured steps: it reached {size(earlier)}."
    levels = [peak.levels[end - timeline.start] for end in timeline.ends]
    if len(levels) > 2 and min(later - before for before, later in itertools.pairwise(levels)) > least:
        yield "Memory rose with each step, so a later peak may be higher. Use `unleak run` to find what grows."
