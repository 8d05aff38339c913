"""What the tracer tells a recorder. Each command plugs in its own.

| Command                  | Recorder                                | It records                                    |
|--------------------------|-----------------------------------------|-----------------------------------------------|
| `run`, `attach`, the API | `leak_recorder.LeakRecorder`            | The journal of lines, and snapshots at steps  |
| `peak`                   | `peak.allocations.AllocationRecorder`   | Every allocation, and who holds each          |
| `native`                 | `line_marks.LineMarker`                 | The running line, in heaptrack's recording    |
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from types import CodeType, FrameType, TracebackType

    from unleak.agent.codes import Code
    from unleak.agent.loops import TracedLoop
    from unleak.agent.timing import Progress
    from unleak.heap.authors import Authors

HOT_ITERATIONS = 200  # after which the recorder is asked whether a loop is idle
Notes = TypeVar("Notes")


class TraceRecorder(Generic[Notes]):
    """Belongs to one thread's tracer. `Notes` is what it keeps for each frame that it records."""

    authors: Authors  # to tell an error of unleak's from one that the program's signal handler raised
    may_skip = False  # whether the tracer may save time by not following imports and long idle loops
    callees: dict[int, CodeType] | None = None  # if set, the tracer adds the library code that is called, by id

    def on_call(self, frame: FrameType, code: Code | None) -> Notes | None:
        """A frame of the user's code, or of code that `is_reported`, has begun or is on the stack when a window opens.

        Returns its notes, or None to hear no more of the frame.
        """
        raise NotImplementedError

    def on_resume(self, frame: FrameType, code: Code, notes: Notes) -> Notes:
        """A generator or coroutine continues, perhaps for another caller."""
        return notes

    def on_line(self, frame: FrameType, notes: Notes) -> None:
        """A line is about to run."""

    def on_return(self, frame: FrameType, notes: Notes, value: object) -> None:
        """The frame returns, yields, or is left by an error. Only a plain `Hook` passes the `value`."""

    def on_error(self, error: BaseException, entry: TracebackType) -> None:
        """An error passes through a recorded frame. Only a plain `Hook` reports that."""

    def on_step(self, loop: TracedLoop, frame: FrameType) -> None:
        """An iteration of `loop` has ended. The recorder must count it, with `loop.count_step`."""

    def on_loop_exit(self, loop: TracedLoop) -> None:
        """The thread has left `loop`."""

    def on_busy(self, frame: FrameType) -> None:
        """Called after every few thousand events, so that the recorder can limit what tracing costs."""

    def on_open(self, is_new_stretch: bool) -> None:
        """A window is about to open. Another thread may call this."""

    def on_mode_change(self) -> None:
        """The tracer is about to go from tracing to counting, or back."""

    def on_unmute(self) -> None:
        """A call that the tracer skipped has ended."""

    def close(self) -> None:
        """Close the tracer, and do whatever must go with that."""
        raise NotImplementedError

    def on_failure(self, error: Exception) -> None:
        """unleak itself has failed in a callback. The tracer is closed, and the program goes on."""

    def progress(self) -> Progress:
        raise NotImplementedError

    def is_idle(self, loop: TracedLoop) -> bool:
        """Whether `loop` does too little for its iterations to be worth following."""
        return False
