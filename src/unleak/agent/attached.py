"""The agent that `unleak attach` brings into a running program. It leaves when the supervisor disconnects.

On that connection it sends an empty line once it has started, or else the reason why it cannot. One byte from the
supervisor then ends the watching, and another empty line confirms that.
"""

import _thread
import atexit
import contextlib
import json
import os
import sys
import threading
import time
from dataclasses import replace
from types import FrameType

from unleak import frameworks
from unleak.agent import base, hooks
from unleak.agent.loop_agent import OTHER_TRACER, LoopAgent
from unleak.agent.pauses import PauseLimit
from unleak.agent.tracer import FrameTracer
from unleak.agent.unmute import Unmute
from unleak.heap import frames, interpreter
from unleak.heap.authors import Author
from unleak.heap.young import Marker
from unleak.process import channel
from unleak.process.copies import describe_failure
from unleak.protocol import Settings
from unleak.snapshot.explain import Evidence
from unleak.thresholds.attach import BUSY_SHARE
from unleak.thresholds.pacing import BURST_SNAPSHOTS, FEWEST_STEPS

_WATCHED = "unleak is watching it already, by another `unleak attach` or from within the program"
_COLLECTING = "unleak.agent.collecting"  # its thread is meant to stay
_CALLBACK_SECONDS, _POLL_SECONDS = 10.0, 0.005
_descriptors: dict[int, os.stat_result] = {}  # the program may close one, and reuse its number
_turn = [_thread.allocate_lock()]


class _BusyTimer:
    """How long a thread has run or waited for a core, which does not depend on the machine's load."""

    def __init__(self, thread: int, native_id: int) -> None:
        self._clock, self._path = time.pthread_getcpuclockid(thread), f"/proc/self/task/{native_id}/schedstat"
        self._first = self._total()

    def seconds(self) -> float:
        return self._total() - self._first

    def _total(self) -> float:
        waited = 0.0  # where the kernel does not say
        with frameworks.AUTHORS.suppress(OSError, IndexError, ValueError), open(self._path, "rb") as file:
            waited = int(file.read().split()[1]) / 1e9
        return time.clock_gettime(self._clock) + waited


class AttachedAgent(LoopAgent):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, sibling=False)
        self.connection.snapshots.outlive_process()
        self.connection.snapshots.pause_limit = PauseLimit(self.meters, self._leave_out_snapshots)
        self._has_stopped = False
        self._collects_first = settings.collects_first
        self._started = time.monotonic()
        main = threading.main_thread()
        self._timers = {main.ident: _BusyTimer(main.ident or 0, main.native_id or 0)}  # by thread

    def enter(self) -> None:
        atexit.register(self._at_exit)
        self._start_looking()
        if not self._collects_first:
            self._watch()

    def after_first_collection(self) -> None:
        """Watch only now, since the memory that it freed would make a leak look like a sawtooth."""
        if self._collects_first:
            self._collects_first = False
            self.windows.forget_peaks()
            self._watch()

    def take_snapshot(self, evidence: Evidence, marker: Marker) -> bool:
        return not self.asked_collections and super().take_snapshot(evidence, marker)

    def _watch(self) -> None:
        with self.guarded():
            if hooks.on_running_threads(self._greet):
                hooks.on_new_threads(self._trace_this_thread)
            else:
                self.connection.gave_up(OTHER_TRACER)

    def stop_watching(self) -> None:
        """Remove the tracers. The snapshots that are waiting can still be judged."""
        if self._has_stopped:
            return
        self._has_stopped = True
        atexit.unregister(self._at_exit)
        self._stop_looking()
        for _ in range(2):  # a callback that was under way may have opened a window again
            self.stop()
            self._remove_hooks()
            _await_callbacks()
        hooks.release()
        self._note_imports()
        for loop in filter(None, (self._marked, *(recorder.root for recorder in self._recorders))):
            self.connection.saw(loop)
        for nest in [self._marked.nest] if self._marked else list(self._tree.nests.values()):
            self.connection.send_counts(nest)
        self.connection.update(flat_seconds=int(self.windows.flat_seconds), has_long_step=self._has_long_step())

    def _leave_out_snapshots(self, reason: str) -> None:
        self.connection.left_out_snapshot()
        self.connection.limit(reason)

    def _at_exit(self) -> None:
        if not self._has_stopped:
            self.finish(vars(sys).get("last_value"))

    def _greet(self, top: FrameType) -> None:
        if not any(_module(frame).startswith("unleak.agent.") for frame in frames.stack(top)):
            with self.guarded():
                self._timers[_thread.get_ident()] = _BusyTimer(_thread.get_ident(), _thread.get_native_id())
                self._trace_this_thread(top)

    def _has_long_step(self) -> bool:
        """Whether some thread was busy in the user's code, but ended too few steps to be judged."""
        nests = {recorder.hook.thread: recorder.root.nest for recorder in self._recorders if recorder.root}
        for thread, top in {} if self._marked else frames.other_tops().items():
            loops = list(nests[thread].loops.values()) if thread in nests else []
            if any(loop.iterations >= FEWEST_STEPS or loop.snapshots >= BURST_SNAPSHOTS for loop in loops):
                continue
            with contextlib.suppress(KeyError, OSError):  # it is new, or has ended
                is_busy = self._timers[thread].seconds() > BUSY_SHARE * (time.monotonic() - self._started)
                if is_busy and any(self.codes.of(frame).author is Author.USER for frame in frames.stack(top)):
                    return True
        return False

    def _remove_hooks(self) -> None:
        hooks.on_new_threads(None)
        hooks.remove_all({recorder.hook: recorder.tracer.callback for recorder in self._recorders})
        for frame in frames.of_other_threads():
            if type(local := frame.f_trace) is FrameTracer or type(local) is Unmute:
                frame.f_trace = local.debuggers if type(local) is Unmute else None


def serve(line: int, encoded_settings: str) -> None:
    """Nothing may escape, since Python would print it on the program's stderr."""
    turn = _turn[0]
    if not turn.acquire(blocking=False):
        with contextlib.suppress(OSError), open(line, "wb") as stream:
            stream.write(f"{_WATCHED}\n".encode())
        return
    with contextlib.suppress(BaseException), contextlib.ExitStack() as leaving:
        leaving.callback(turn.release)
        leaving.callback(_close_descriptors)
        with open(line, "rb"):  # which closes the low number
            line = _own(channel.out_of_the_way(line))
        try:
            agent = _start(Settings(**json.loads(encoded_settings)), leaving)
        except Exception as error:
            os.write(line, f"{error if type(error) is _AttachRefused else describe_failure(error)}\n".encode())
            return
        os.write(line, b"\n")
        while os.read(line, 1) and _is_own(line):
            agent.stop_watching()
            os.write(line, b"\n")


class _AttachRefused(Exception):
    pass


def _start(settings: Settings, leaving: contextlib.ExitStack) -> AttachedAgent:
    if refusal := interpreter.UNSUPPORTED or frameworks.refusal() or (_WATCHED if base.is_any_running() else ""):
        raise _AttachRefused(refusal)
    agent = AttachedAgent(replace(settings, descriptor=_own(channel.join(settings.address))))
    leaving.callback(agent.connection.snapshots.discard_all)
    leaving.callback(agent.stop_watching)
    agent.enter()
    return agent


def _own(descriptor: int) -> int:
    os.set_inheritable(descriptor, False)
    _descriptors[descriptor] = os.fstat(descriptor)
    return descriptor


def _is_own(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), _descriptors[descriptor])
    return False


def _close_descriptors() -> None:
    """The connection goes last, since its end tells the supervisor that the agent has left."""
    for descriptor in reversed(list(_descriptors)):
        is_own = _is_own(descriptor)
        del _descriptors[descriptor]
        if is_own:
            os.close(descriptor)


def _after_fork() -> None:
    _close_descriptors()
    _turn[0] = _thread.allocate_lock()


def _await_callbacks() -> None:
    deadline = time.monotonic() + _CALLBACK_SECONDS
    while time.monotonic() < deadline and any(
        name.startswith("unleak.agent.") and name not in (_COLLECTING, __name__)
        for name in map(_module, frames.of_other_threads())
    ):
        time.sleep(_POLL_SECONDS)


def _module(frame: FrameType) -> str:
    name = dict.get(frame.f_globals, "__name__")
    return name if type(name) is str else ""


os.register_at_fork(after_in_child=_after_fork)
