"""Takes a snapshot, in a copy of the process where that is possible."""

import contextlib
import os
import sys
import threading
import traceback
from types import FrameType

from unleak import frameworks
from unleak.diagnosis.explain import Draft, Evidence, Explainer
from unleak.diagnosis.growth import Growth
from unleak.diagnosis.snapshot import Snapshot
from unleak.frameworks.reader import Activity
from unleak.heap import frames, passive
from unleak.heap.young import Marker
from unleak.watcher import fork, meters
from unleak.watcher.channel import Line, SnapshotTaken, Stream, stream_pair

_MOST_WAITING = 24


class Camera:
    def __init__(self, line: Line, gauges: meters.Meters, limits: set[str], sibling: bool) -> None:
        self.waiting = 0  # snapshots that the supervisor has yet to judge
        self._line = line
        self._limits = limits
        self._meters = gauges
        self._forker: fork.Forker | None = None
        with contextlib.suppress(OSError):
            self._forker = fork.Forker(sibling)

    def take(self, evidence: Evidence, marker: Marker) -> bool:
        """Whether a snapshot was taken. None is while too many wait, since each holds on to memory."""
        has_room = self._meters.free > self._meters.resident * (self.waiting + 1) / 2
        if self.waiting >= _MOST_WAITING or (self.waiting and not has_room):
            return False
        ours, theirs = stream_pair()
        with ours, theirs:
            copy = self._fork() if has_room else None
            if copy is None and _backward_is_running():
                return False
            if copy is not None and copy.pid == 0:
                try:
                    fork.isolate(keep=ours.fileno())
                    self._converse(Stream(ours), evidence, marker, copy.frames)
                finally:
                    os._exit(0)
            self._line.send(SnapshotTaken(copy and copy.pid), theirs.fileno())
            self.waiting += 1
            if copy is None:
                theirs.close()
                with passive.collector_off():
                    self._converse(Stream(ours), evidence, marker, None)
        return True

    def _fork(self) -> fork.Copy | None:
        copy = self._forker and self._forker.fork()
        if copy is None:
            self._limits.add("The process could not be forked, so it was paused for each snapshot.")
        return copy

    def _converse(
        self, stream: Stream, evidence: Evidence, marker: Marker, copied: dict[int, FrameType] | None
    ) -> None:
        readings = meters.readings(in_copy=copied is not None)
        young = marker.younger(alone=copied is not None)
        stream.receive()  # our turn
        threads = copied or sys._current_frames()
        paused = [frame for thread, frame in threads.items() if copied or thread == threading.get_ident()]
        running = [frame for frame in threads.values() if frame not in paused]
        del threads
        readers = frameworks.Readers()
        try:
            with readers.reading(forked=copied is not None):
                snapshot = Snapshot(readers, young, paused, running)
                stream.send(snapshot.summary(evidence.moment, readings))
                explainer = Explainer(snapshot, evidence)
                growths, wants_notes = stream.receive()
                drafts = [_explain(explainer, growth) for growth in growths]
                stream.send((drafts, explainer.notes() if wants_notes else []))
                if copied:
                    os._exit(0)  # before anything is freed: a walked graph may be too deep for that
        except Exception as error:
            if frameworks.AUTHORS.program_frames(error):
                raise
            stream.send(describe_failure(error))
        finally:
            paused.clear()  # it holds this very frame


def describe_failure(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"


def _explain(explainer: Explainer, growth: Growth) -> Draft | str | None:
    try:
        return explainer.explain(growth)
    except Exception as error:  # the other growths can still be explained
        return describe_failure(error)


def _backward_is_running() -> bool:
    """Another thread's backward frees saved tensors without the GIL, so they cannot be read safely."""
    others = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    calls = ((frame.f_globals.get("__name__", ""), frame.f_code) for top in others for frame in frames.stack(top))
    return any(frameworks.activity(*call) is Activity.BACKWARD for call in calls)
