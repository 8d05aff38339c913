"""Every allocation and release of PyTorch's allocators, from its profiler."""

import json
import os
from collections.abc import Iterator
from typing import Any

from unleak.heap.shape import HOST
from unleak.peak_data import Allocation, NodeEvent, Signal

# A mark is a block of this size that is freed at once. It lands among the events in order, which no clock would do.
_MARK_BYTES = 7919
_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "9"


class ProfilerLog:
    """The `AllocationLog` of PyTorch."""

    def __init__(self, torch: Any, folder: str) -> None:
        self._profiler, self._autograd = torch._C._profiler, torch._C._autograd
        self._folder = folder
        self._unread: list[str] = []  # the paths of saved traces
        self._device_kinds = {int(kind): name.lower() for name, kind in self._autograd.DeviceType.__members__.items()}
        self._new_storage = torch.UntypedStorage
        if self.is_running():
            raise RuntimeError("the program's own profiler is running")
        was_set = _LOG_LEVEL in os.environ
        os.environ.setdefault(_LOG_LEVEL, _SILENT)  # it is read once, and each start would otherwise print a line
        try:
            self.resume()
        finally:
            if not was_set:
                del os.environ[_LOG_LEVEL]

    def resume(self) -> None:
        profiler = self._profiler
        # Shapes are left out: recording them takes references to the tensors.
        config = profiler.ProfilerConfig(
            profiler.ProfilerState.KINETO, False, True, False, False, False, profiler._ExperimentalConfig()
        )
        activities = {profiler.ProfilerActivity.CPU}
        self._autograd._prepare_profiler(config, activities)
        # Any other scope could be open while the log is read, and would then close into freed memory.
        self._autograd._enable_profiler(config, activities, {profiler.RecordScope.BACKWARD_FUNCTION})

    def pause(self) -> None:
        """Never inside backward, which restores the old log when it ends."""
        self._unread.append(os.path.join(self._folder, f"{len(self._unread)}.json"))
        # Only the saved trace is complete. The tree of events leaves out a GPU's allocations outside recorded scopes.
        self._autograd._disable_profiler().save(self._unread[-1])

    def is_running(self) -> bool:
        """In the calling thread."""
        return bool(self._autograd._profiler_enabled())

    def mark(self) -> None:
        self._new_storage(_MARK_BYTES, device=HOST)

    def close(self) -> None:
        """Left open, it crashes the interpreter's exit."""
        if self.is_running():
            self._autograd._disable_profiler()

    def read(self) -> Iterator[Allocation | NodeEvent | Signal]:
        """What has happened since the last reading."""
        self.pause()
        self.resume()
        entries = []
        while self._unread:
            with open(self._unread.pop(0), "rb") as file:
                entries += json.load(file)["traceEvents"]
        timed: list[tuple[float, Allocation | NodeEvent | Signal]] = []
        for entry in entries:
            match entry:
                case {"name": "[memory]", "args": fields}:
                    timed.append((entry["ts"], Allocation((self._device(fields), fields["Addr"]), fields["Bytes"])))
                case {"name": "[OutOfMemory]"}:
                    timed.append((entry["ts"], Signal.FAILURE))
                case {"args": {"Sequence number": node}} if node >= 0:
                    timed.append((entry["ts"] + entry["dur"], NodeEvent(node)))
        timed.sort(key=lambda entry: entry[0])
        return _with_marks([event for _, event in timed])

    def _device(self, fields: dict[str, int]) -> str:
        kind, index = self._device_kinds[fields["Device Type"]], fields["Device Id"]
        return kind if index < 0 else f"{kind}:{index}"


def _with_marks(events: list[Allocation | NodeEvent | Signal]) -> Iterator[Allocation | NodeEvent | Signal]:
    rest = events[::-1]
    while rest:
        match event := rest.pop():
            case Allocation(address, nbytes) if nbytes == _MARK_BYTES and rest[-1:] == [Allocation(address, -nbytes)]:
                rest.pop()
                yield Signal.MARK
            case _:
                yield event
