"""A source of trace events that unleak's background thread can turn on for another thread."""

from collections.abc import Callable, Mapping
from types import FrameType

from unleak.agent.hook import Hook, TraceFunction


class RemoteHook(Hook):
    """Once a thread has called `set` itself, any other thread may call it too."""

    @staticmethod
    def on_new_threads(greet: Callable[[], None] | None) -> None:
        """Have each thread that `threading` starts call `greet` first."""
        raise NotImplementedError

    @staticmethod
    def on_running_threads(greet: Callable[[FrameType], None]) -> bool:
        """Have each thread call `greet` with its frame, as soon as it runs. False if a debugger has the source."""
        raise NotImplementedError

    @staticmethod
    def remove_all(functions: "Mapping[RemoteHook, TraceFunction]") -> None:
        """From any thread: take these functions from their threads, and the greeting from those that have not run."""
        raise NotImplementedError

    @staticmethod
    def release() -> None:
        """Give the source back to Python, once no thread is in a callback."""

    def get_id(self) -> int:
        """From any thread: the id of the thread's function, or 0."""
        raise NotImplementedError

    def end(self) -> None:
        """Called when the thread ends."""
        self.is_alive = False
