"""Events from `sys.monitoring`, which unleak shares with debuggers and coverage tools without either noticing.

Its events belong to the process and not to a thread. So calls are monitored only while some thread is traced, and lines
only in the code that such a thread runs. There is no lock, which a fork could copy while it is held: each change of
state is followed by `_update`, which reads the state again after it has acted.
"""

import atexit
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, ClassVar, NamedTuple

from unleak.agent.hook import TraceFunction
from unleak.agent.hooks.remote import RemoteHook
from unleak.heap import frames

_monitoring: Any = vars(sys)["monitoring"]
_events = _monitoring.events
_ERROR_EVENTS = _events.PY_THROW | _events.PY_UNWIND  # which cannot be had for one code object, and cost nothing
_CALL_EVENTS = _events.PY_START | _events.PY_RESUME
_LINE_EVENTS = _CALL_EVENTS | _events.LINE | _events.JUMP | _events.PY_RETURN | _events.PY_YIELD
_TOOLS = (4, 3, 5, 2)  # the first two are reserved for nothing
_THREAD_START: CodeType = vars(threading.Thread)["_bootstrap_inner"].__code__
_WASTED_BATCH = 20_000  # a few milliseconds


class _Monitored(NamedTuple):
    code: CodeType
    one_line_loops: set[int]  # the offsets of the jumps back that stay within their line


_traced: dict[int, "MonitoringHook"] = {}  # by thread
_monitored: dict[int, _Monitored] = {}  # by the id of the code
_wasted = itertools.count(1)


class MonitoringHook(RemoteHook):
    greet: ClassVar[Callable[[], None] | None] = None

    def __init__(self) -> None:
        super().__init__()
        self.function: TraceFunction | None = None
        self.locals: dict[int, tuple[CodeType, TraceFunction]] = {}  # by the id of the frame
        self.has_run = True  # since other threads' events were last counted
        self.waits_in: Sequence[CodeType] = ()  # its stack, while only that is monitored for it
        self.limited_to: Sequence[CodeType] | None = None

    @staticmethod
    def on_new_threads(greet: Callable[[], None] | None) -> None:
        MonitoringHook.greet = greet
        _monitoring.set_local_events(_tool(), _THREAD_START, _events.PY_START if greet else 0)

    @staticmethod
    def on_running_threads(greet: Callable[[FrameType], None]) -> bool:
        for thread, top in frames.other_tops().items():
            stand_in = MonitoringHook()
            stand_in.thread = thread
            function = functools.partial(_first_event, stand_in, greet)
            for frame in frames.stack(top):
                stand_in.set_local(frame, function)
            stand_in.set(function)
        return True

    @staticmethod
    def remove_all(functions: Mapping[RemoteHook, TraceFunction]) -> None:
        for hook in [*functions, *_traced.values()]:
            hook.set(None)
            hook.limit_to(None)
            hook.clear_locals(object)

    @staticmethod
    def release() -> None:
        _unregister(_tool())
        _monitoring.free_tool_id(_tool())
        atexit.unregister(_unregister)
        _tool.cache_clear()

    def get(self) -> TraceFunction | None:
        return self.function

    def get_id(self) -> int:
        return 0 if self.function is None else id(self.function)

    def set(self, function: TraceFunction | None) -> None:
        self.function, self.waits_in = function, ()
        if function is None or not self.is_alive:
            _traced.pop(self.thread, None)
        else:
            _traced[self.thread] = self
        _update()

    def limit_to(self, codes: Sequence[CodeType] | None) -> bool:
        self.limited_to = codes
        _update()
        return True

    def get_local(self, frame: FrameType) -> object:
        code, function = self.locals.get(id(frame), (None, None))
        return function if code is frame.f_code else None  # a frame can end unseen, and leave its id to another

    def set_local(self, frame: FrameType, function: TraceFunction | None) -> None:
        if function is None:
            self.locals.pop(id(frame), None)
        else:
            self.locals[id(frame)] = frame.f_code, function
            if self.function is not None:
                _monitor_lines(frame.f_code)

    def clear_locals(self, cls: type) -> None:
        self.locals.clear()

    def end(self) -> None:
        self.is_alive = False
        if self.function is not None:
            self.set(None)

    def codes(self) -> list[CodeType]:
        return [*(code for code, _ in list(self.locals.values())), *self.waits_in, *(self.limited_to or ())]


@functools.cache
def _tool() -> int:
    tool = next((tool for tool in _TOOLS if _monitoring.get_tool(tool) is None), None)
    if tool is None:
        raise RuntimeError("other tools use every place in sys.monitoring")
    _monitoring.use_tool_id(tool, "unleak")
    for name, callback in _CALLBACKS.items():
        _monitoring.register_callback(tool, getattr(_events, name), callback)
    atexit.register(_unregister, tool)  # before their globals go
    return tool


def _unregister(tool: int) -> None:
    for name in _CALLBACKS:
        _monitoring.register_callback(tool, getattr(_events, name), None)


def _first_event(stand_in: RemoteHook, greet: Callable[[FrameType], None], frame: FrameType, *_: object) -> None:
    stand_in.set(None)
    greet(frame)


def _update() -> None:
    tool = _tool()
    wanted = {id(code) for hook in list(_traced.values()) for code in hook.codes()}
    for key, monitored in _monitored.copy().items():
        if key not in wanted:
            _monitoring.set_local_events(tool, monitored.code, 0)
            _monitored.pop(key, None)
    for code in [code for hook in list(_traced.values()) for code in hook.codes()]:
        _monitor_lines(code)
    while _monitoring.get_events(tool) != (events := _call_events()):
        _monitoring.set_events(tool, events)


def _call_events() -> int:
    awake = [hook for hook in list(_traced.values()) if not hook.waits_in]
    wants_calls = any(hook.limited_to is None for hook in awake)
    return int((_CALL_EVENTS if wants_calls else 0) | (_ERROR_EVENTS if awake else 0))


def _monitor_lines(code: CodeType) -> None:
    if id(code) not in _monitored and code is not _THREAD_START:
        _monitoring.set_local_events(_tool(), code, _LINE_EVENTS)
        _monitored[id(code)] = _Monitored(code, set())


def _count_wasted_events() -> None:
    """A traced thread that only waits must not slow the others. Its own code is enough to tell when it wakes."""
    tops = frames.other_tops()
    for hook in list(_traced.values()):
        if not hook.waits_in:
            hook.wasted_events += _WASTED_BATCH
            hook.waits_in = () if hook.has_run else [frame.f_code for frame in frames.stack(tops.get(hook.thread))]
            hook.has_run = False
    _update()


def _deliver(event: str, is_new: bool = False, is_last: bool = False) -> None:
    hook = _traced.get(get_ident())
    if hook is None:
        if not next(_wasted) % _WASTED_BATCH:
            _count_wasted_events()
        return
    hook.has_run = True
    if hook.waits_in:
        hook.set(hook.function)
    frame = sys._getframe(2)
    if is_new:
        hook.locals.pop(id(frame), None)
    if event == "call":
        if (function := hook.function) and (local := function(frame, event, None)):
            hook.set_local(frame, local)
    elif (known := hook.locals.get(id(frame))) and known[0] is frame.f_code:
        known[1](frame, event, None)
        if is_last:
            hook.locals.pop(id(frame), None)


def _callback(event: str, is_new: bool = False, is_last: bool = False) -> Callable[..., object]:
    def on_event(code: CodeType, *_: object) -> None:
        try:
            if code is _THREAD_START and is_new and (greet := MonitoringHook.greet):
                greet()
            _deliver(event, is_new, is_last)
        except RecursionError:  # the program is near the limit, and this event is lost
            pass

    return on_event


_on_start, _on_resume, _on_line = _callback("call", is_new=True), _callback("call"), _callback("line")
_on_yield, _on_return = _callback("return"), _callback("return", is_last=True)


def _on_jump(code: CodeType, origin: int, landing: int) -> object:
    """A loop on one line raises no line event, where `sys.settrace` would."""
    if (monitored := _monitored.get(id(code))) is None:
        return None
    try:
        if origin not in monitored.one_line_loops:
            lines = {line for start, end, line in code.co_lines() if start <= origin < end or start <= landing < end}
            if landing > origin or len(lines) > 1 or None in lines:
                return _monitoring.DISABLE
            monitored.one_line_loops.add(origin)
        _deliver("line")
    except RecursionError:
        pass
    return None


_CALLBACKS = {"PY_START": _on_start, "PY_RESUME": _on_resume, "PY_THROW": _on_resume, "LINE": _on_line}
_CALLBACKS |= {"JUMP": _on_jump, "PY_YIELD": _on_yield, "PY_RETURN": _on_return, "PY_UNWIND": _on_return}
