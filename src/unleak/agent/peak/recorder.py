"""Decides which steps are measured, takes their censuses, and leaves each measurement in the supervisor's folder."""

import contextlib
import functools
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from unleak import frameworks
from unleak.agent.peak.ledger import Ledger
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

_NO_CENSUS = "Some lines could not be looked at, since {}. What only they held counts among the temporaries."
_BETWEEN_LINES = (
    "{} has no log of its allocations, so its arrays were counted between the program's lines. What lives only within "
    "a line is missing, the true peak may be higher, and so a saving may be smaller."
)


class PeakRecorder:
    """A step ends at one place. A place that is met later takes over, unless its kind is a worse one."""

    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, SETTINGS), "rb") as file:
            self.settings: PeakSettings = pickle.load(file)
        self.ledger = Ledger()
        self.is_measuring = False
        self.kind = StepKind.LOOP
        self.ran: set[Place] = set()
        self.idle_optimizers: set[int] = set()  # that have yet to step
        self._board = StopBoard(folder)
        self._is_over = False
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

    def meet(self, kind: StepKind, site: Hashable, place: Place | None) -> None:
        """Before what may end a step."""
        if kind < self.kind or site in self._sites or (self.settings.loop[0] and kind < StepKind.CHOSEN_LOOP):
            return
        if not self.is_measuring or self.kind is StepKind.LOOP:
            self._forget()
        self.is_measuring, self.kind, self._place, self._steps, self._ends = True, kind, place, 0, []
        self._sites.append(site)
        if kind > StepKind.LOOP:
            self._write(MEASURING, b"")
            self._board.join(place)

    def end_step(self, site: Hashable) -> bool:
        """After it. Whether the program is to end."""
        if site not in self._sites[-1:]:
            return False
        self._steps += 1
        self._counts.clear()
        self._marks_in_step = 0
        is_final = self.kind > StepKind.BACKWARD and (self.kind is StepKind.CHOSEN_LOOP or not self.idle_optimizers)
        if self.is_measuring:
            self._ends.append(self.ledger.marks[-1])
            if self._steps == thresholds.WARM_UP_STEPS + self.settings.steps:
                self.save(SETTLED if self.kind > StepKind.LOOP or self._turns_over() else UNSETTLED)
                self.is_measuring = False
                self._forget()
        if is_final and not self.is_measuring and self._steps >= self.settings.last_step:
            self._is_over = True
            self._write(FINAL, b"")
        return self._is_over

    def at_exit(self) -> None:
        is_ours = self._path.endswith(f"{os.sep}{os.getpid()}")  # and not inherited by a fork
        if is_ours and (self._is_over or (self._sites and os.getpid() in self._board.interrupted())):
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
        """At the latest mark."""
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
                found.counted = {device: use.used for device, use in self._counters.read().items()}
            self._censuses.append((self.ledger.marks[-1], found))
        except copies.LostCopy:
            self._limits.add(_NO_CENSUS.format("the process could not be copied"))
        self._census_seconds += time.monotonic() - started

    def open_log(self) -> None:
        os.makedirs(folder := f"{self._path}.log", exist_ok=True)  # the supervisor takes files beside it for progress
        self.ledger.log = training.new_log(folder)

    def read_log(self) -> None:
        (self.ledger.read if self.is_measuring else self.ledger.forget_past)()

    def save(self, ending: str, failure: str = "") -> None:
        ledger = self.ledger
        ledger.read()
        for mark, found in self._censuses:
            found.time = mark.time
        if failure and self._censuses:
            earlier = self._censuses[-2][0].time if len(self._censuses) > 1 else 0
            self._censuses[-1][1].time = ledger.failed_at if ledger.failed_at > earlier else ledger.marks[-1].time
        known = training.LOGGED_FRAMEWORK, training.PLAIN_ARRAYS
        unlogged = (reader.title for reader in frameworks.loaded() if type(reader) not in known)
        recording = PeakRecording(
            process_name(),
            self.kind,
            self._place,
            [mark.time for mark in self._ends],
            ledger.blocks,
            ledger.marks,
            [found for _, found in self._censuses],
            ledger.node_runs,
            self.ran,
            ledger.log is not None,
            dict(ledger.highest),
            [*map(_BETWEEN_LINES.format, unlogged), *sorted(self._limits)],
            failure,
        )
        self._saved += 1
        self._write(f"-{self._saved}{ending}", pickle.dumps(recording))
        if not failure:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path + MEASURING)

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
