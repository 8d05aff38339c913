"""Decides which steps are measured, and leaves each measurement in the supervisor's folder.

A mark is a position in the program. A census says who holds each block of memory at one mark.
"""

import contextlib
import functools
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from unleak import frameworks
from unleak.agent import main_thread
from unleak.agent.peak.ledger import Ledger
from unleak.findings import OutOfMemory
from unleak.frameworks import training
from unleak.frameworks.launchers import process_name
from unleak.heap.roots import Root
from unleak.peak_data import Census, Mark, PeakRecording, PeakSettings, Place, StepKind
from unleak.process import copies
from unleak.process.stop_board import StopBoard
from unleak.snapshot import census
from unleak.thresholds import peak as thresholds

# The endings of the files in the folder. A `FINAL` recording has ended its process, and a `SETTLED` one could.
SETTINGS, MEASURING, PROBLEM = "settings", ".measuring", ".problem"
FINAL, SETTLED, UNSETTLED = ".final", ".settled", ".unsettled"

_NO_CENSUS = (
    "unleak could not check which variables hold memory at some lines, since {}. "
    "Memory that was held only there is listed under the temporaries."
)
_BETWEEN_LINES = (
    "so its arrays were counted only between the program's lines. Arrays that are made and freed within one line are "
    "missing, so the true peak may be higher and a saving smaller."
)
_UNLOGGED = "{} has no log of its allocations, " + _BETWEEN_LINES
_WITHHELD = "Another thread was blocked while it held {}'s log of allocations, " + _BETWEEN_LINES
_SEVERAL_THREADS = (
    "The steps ran in several threads, and unleak logs the allocations of one thread at a time. What the others "
    "allocated or freed meanwhile is missing, so the peak and the savings may be wrong."
)
_EARLIER_THREAD = (
    "Another thread allocated {:,} bytes before the measured steps, and no variable holds them. They are left out of "
    "the peak, although a library may still be using them."
)


class Measurement:
    """Steps end at one site: a loop, or a call with its stack. A later site takes over, unless its kind is worse."""

    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, SETTINGS), "rb") as file:
            self.settings: PeakSettings = pickle.load(file)
        self.ledger = Ledger()
        self.is_measuring = False
        self.kind = StepKind.LOOP
        self.ran: set[Place] = set()
        self.idle_optimizers: set[int] = set()  # that have yet to step
        self._board = StopBoard(folder)
        self.is_over = self._is_settled = False
        self._thread = 0  # that began the measurement
        self._rivals = Counter[Hashable]()  # steps of other threads since this one's last, by their sites
        self._path = os.path.join(folder, str(os.getpid()))
        self._counters = frameworks.device_counters()
        self._sites: list[Hashable] = []  # the last is the current one
        self._place: Place | None = None
        self._steps = self._saved = self._marks_in_step = 0
        self._ends: list[Mark] = []
        self._censuses: list[tuple[Mark, Census]] = []
        self._counts = Counter[Hashable]()  # of censuses in this step
        self._census_seconds = 0.0
        self._limits: set[str] = set()

    @property
    def marks_lines(self) -> bool:
        return self.is_measuring and self._marks_in_step < thresholds.MOST_MARKS

    @property
    def has_latest_census(self) -> bool:
        return bool(self._censuses) and self._censuses[-1][0] is self.ledger.marks[-1]

    def ends_step(self, site: Hashable) -> bool:
        return site in self._sites[-1:]

    def is_better(self, kind: StepKind, site: Hashable) -> bool:
        """Whether steps that end at this site should be measured instead."""
        is_allowed = kind is StepKind.CHOSEN_LOOP or not self.settings.loop[0]
        return is_allowed and kind >= self.kind and site not in self._sites

    def gives_way(self, kind: StepKind, site: Hashable) -> bool:
        """The same for a site in another thread. Among equal kinds, the current site keeps its turn while it steps."""
        if kind > self.kind or not self._sites:
            return True
        if not self.is_measuring:
            return main_thread.is_current() or not self._is_settled
        self._rivals[site] += 1
        return self._rivals[site] > thresholds.WARM_UP_STEPS

    def begin(self, kind: StepKind, site: Hashable, place: Place | None, thread: int) -> None:
        """Measure the steps that end at `site`."""
        if not self.is_measuring or self.kind is StepKind.LOOP:
            self._forget()
        self.is_measuring, self.kind, self._place, self._steps, self._ends = True, kind, place, 0, []
        self._thread, self._is_settled = thread, False
        self._sites.append(site)
        if kind > StepKind.LOOP:
            self._write(MEASURING, b"")
            self._board.join(place)

    def start_over(self, log: training.AllocationLog | None) -> None:
        """Another thread has taken over. A site that was being measured may get another turn."""
        if self.is_measuring:
            self._sites[-1] = None
        self.is_measuring, self._ends = False, []
        self.ledger.start_over(log)
        self._forget()

    def note_thread(self, thread: int) -> None:
        """Called for every step at the current site, in whichever thread."""
        if thread != self._thread:
            self._limits.add(_SEVERAL_THREADS)

    def end_step(self) -> bool:
        """Returns whether the program is to end."""
        self._steps += 1
        self._counts.clear()
        self._rivals.clear()
        self._marks_in_step = 0
        is_final = self.kind > StepKind.BACKWARD and (self.kind is StepKind.CHOSEN_LOOP or not self.idle_optimizers)
        if self.is_measuring:
            self._ends.append(self.ledger.marks[-1])
            if self._steps == thresholds.WARM_UP_STEPS + self.settings.steps:
                self._is_settled = self.kind > StepKind.LOOP or self._turns_over()
                self.save(SETTLED if self._is_settled else UNSETTLED)
                self.is_measuring = False
                self._forget()
        if is_final and not self.is_measuring and self._steps >= self.settings.last_step:
            self.is_over = True
            self._write(FINAL, b"")
        return self.is_over

    def at_exit(self) -> None:
        is_ours = self._path.endswith(f"{os.sep}{os.getpid()}")  # and not inherited by a fork
        if is_ours and (self.is_over or (self._sites and os.getpid() in self._board.interrupted())):
            self._board.exit_as_stopped()

    def _turns_over(self) -> bool:
        """Whether the loop replaces arrays, as one that computes does. One that prepares data only adds them."""
        sighted = [found.sighted.keys() for _, found in self._censuses]
        at_ends = [len(found.sighted) for mark, found in self._censuses if any(mark is end for end in self._ends[-2:])]
        return len(at_ends) == 2 and at_ends[1] <= at_ends[0] and any(keys != sighted[0] for keys in sighted)

    def mark(self, mark: Mark) -> None:
        self._marks_in_step += 1
        self.ledger.mark(mark)

    def take_census(
        self,
        known: Callable[[], census.Known],
        line: Hashable = None,
        subjects: Sequence[Root] = (),
        user: object = None,
    ) -> None:
        """Find out who holds each block of memory at the latest mark, in a copy of the process."""
        self._counts[line] += 1
        if line and self._counts[line] > thresholds.CENSUSES_PER_LINE:
            return
        if self._census_seconds > thresholds.CENSUS_SECONDS:
            self._limits.add(_NO_CENSUS.format("that took too long"))
            return
        started, job = time.monotonic(), functools.partial(census.take, known(), subjects, user)
        try:
            found = copies.compute_with_retries(job)
            if not self.ledger.log:
                found.counted = {device: use.allocated for device, use in self._counters.read().items()}
            self._censuses.append((self.ledger.marks[-1], found))
        except copies.LostCopy:
            self._limits.add(_NO_CENSUS.format("the process could not be copied"))
        self._census_seconds += time.monotonic() - started

    def open_log(self) -> training.AllocationLog:
        os.makedirs(folder := f"{self._path}.log", exist_ok=True)  # the supervisor takes files beside it for progress
        self.ledger.log = training.new_log(folder)
        return self.ledger.log

    def read_log(self) -> None:
        (self.ledger.read if self.is_measuring else self.ledger.forget_past)()

    def save(self, ending: str, failure: str = "", figures: OutOfMemory | None = None) -> None:
        ledger = self.ledger
        ledger.read()
        for mark, found in self._censuses:
            found.time = mark.time
        if failure and self._censuses:
            earlier = self._censuses[-2][0].time if len(self._censuses) > 1 else 0
            self._censuses[-1][1].time = ledger.failed_at if ledger.failed_at > earlier else ledger.marks[-1].time
        recording = PeakRecording(
            process_name(),
            self.kind,
            self._place,
            [mark.time for mark in self._ends],
            ledger.blocks,
            ledger.marks,
            [found for _, found in self._censuses],
            ledger.node_runs,
            self.ran.copy(),
            ledger.log is not None,
            dict(ledger.highest),
            [*self._blind_spots(), *sorted(self._limits)],
            failure,
            figures,
        )
        self._saved += 1
        self._write(f"-{self._saved}{ending}", pickle.dumps(recording))
        if not failure:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path + MEASURING)

    def _blind_spots(self) -> Iterator[str]:
        for reader in frameworks.loaded():
            if type(reader) is training.LOGGED_FRAMEWORK:
                yield from [] if self.ledger.log else [_WITHHELD.format(reader.title)]
            elif not reader.is_plain:
                yield _UNLOGGED.format(reader.title)
        dropped, sighted = self.ledger.dropped, {address for _, found in self._censuses for address in found.sighted}
        unseen = sum(nbytes for address, nbytes in dropped.items() if address not in sighted)
        if unseen > thresholds.LEAST_SHARE * sum(dropped.values()):
            yield _EARLIER_THREAD.format(unseen)

    def give_up(self, reason: str) -> None:
        with frameworks.AUTHORS.suppress(OSError):
            self._write(PROBLEM, reason.encode(errors="replace"))
            os.unlink(self._path + MEASURING)

    def _forget(self) -> None:
        self.ledger.forget_past()
        self._censuses, self._census_seconds = [], 0.0
        self._counts.clear()

    def _write(self, ending: str, content: bytes) -> None:
        with open(self._path, "wb") as file:
            file.write(content)
        os.replace(self._path, self._path + ending)
