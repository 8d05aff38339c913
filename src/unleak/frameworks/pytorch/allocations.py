"""Every allocation and release of PyTorch's allocators, from its profiler."""

import os
from collections.abc import Iterator
from typing import Any

from unleak.heap.shape import HOST
from unleak.peak_data import Allocation, NodeEvent, Signal

# A mark is a block of this size that is freed at once. It lands among the events in order, which no clock would do.
_MARK_BYTES = 7919
_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "9"


class AllocationLog:
    """Of the calling thread, and of those that run its backward. It records from the moment that it is made."""

    def __init__(self, torch: Any) -> None:
        self._profiler, self._autograd = torch._C._profiler, torch._C._autograd
        self._new_storage = torch.UntypedStorage
        if self._autograd._profiler_enabled():
            raise RuntimeError("the program's own profiler is running")
        was_set = _LOG_LEVEL in os.environ
        os.environ.setdefault(_LOG_LEVEL, _SILENT)  # it is read once, and each start would otherwise print a line
        try:
            self._start()
        finally:
            if not was_set:
                del os.environ[_LOG_LEVEL]

    def _start(self) -> None:
        profiler = self._profiler
        # Shapes are left out: recording them takes references to the tensors.
        config = profiler.ProfilerConfig(
            profiler.ProfilerState.KINETO, False, True, False, False, False, profiler._ExperimentalConfig()
        )
        activities = {profiler.ProfilerActivity.CPU}
        self._autograd._prepare_profiler(config, activities)
        # Any other scope could be open while the log is read, and would then close into freed memory.
        self._autograd._enable_profiler(config, activities, {profiler.RecordScope.BACKWARD_FUNCTION})

    def mark(self) -> None:
        self._new_storage(_MARK_BYTES, device=HOST)

    def close(self) -> None:
        """Left open, it crashes the interpreter's exit."""
        self._autograd._disable_profiler()

    def read(self) -> Iterator[Allocation | NodeEvent | Signal]:
        """What has happened since the last reading. Never call it inside backward, which restores the old log."""
        result = self._autograd._disable_profiler()
        self._start()
        timed: list[tuple[int, Allocation | NodeEvent | Signal]] = []
        pending = list(result.experimental_event_tree())[::-1]
        while pending:
            event = pending.pop()
            pending += event.children[::-1]
            if event.name == "[OutOfMemory]":
                timed.append((event.start_time_ns, Signal.FAILURE))
            elif event.tag == self._profiler._EventType.Allocation:
                fields = event.extra_fields
                timed.append((event.start_time_ns, Allocation((str(fields.device), fields.ptr), fields.alloc_size)))
            elif event.tag == self._profiler._EventType.TorchOp and event.extra_fields.sequence_number >= 0:
                timed.append((event.end_time_ns, NodeEvent(event.extra_fields.sequence_number)))
        timed.sort(key=lambda entry: entry[0])
        return _with_marks([event for _, event in timed])


def _with_marks(events: list[Allocation | NodeEvent | Signal]) -> Iterator[Allocation | NodeEvent | Signal]:
    rest = events[::-1]
    while rest:
        match event := rest.pop():
            case Allocation(address, nbytes) if nbytes == _MARK_BYTES and rest[-1:] == [Allocation(address, -nbytes)]:
                rest.pop()
                yield Signal.MARK
            case _:
                yield event
