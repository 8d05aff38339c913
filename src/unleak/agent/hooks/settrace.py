"""Events from `sys.settrace`, for Python 3.11. A thread has only one such function, and a debugger's comes first."""

import ctypes
import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, ClassVar

from unleak.agent.hook import TraceFunction
from unleak.agent.hooks.remote import RemoteHook
from unleak.heap import frames, passive
from unleak.heap.interpreter import python_function
from unleak.process.fork import this_thread_state

_STATE_WORDS = 24
_RECURSION_REMAINING = 3 * ctypes.sizeof(ctypes.c_void_p) + 2 * ctypes.sizeof(ctypes.c_int)  # in a thread's state
_Words = ctypes.c_size_t * _STATE_WORDS
_Pointer = ctypes.c_void_p
_set_trace = python_function("_PyEval_SetTrace", ctypes.c_int, _Pointer, _Pointer, _Pointer)


class SettraceHook(RemoteHook):
    """Another thread sets it through the thread's state in C. A signal would reach only the main thread."""

    greeting: "ClassVar[_Greeting | None]" = None

    def __init__(self) -> None:
        super().__init__()
        self._state = this_thread_state()
        self._words = _Words.from_address(self._state)
        self._slot = self._trampoline = 0

    @staticmethod
    def on_new_threads(greet: Callable[[], None] | None) -> None:
        if greet:
            threading.settrace(functools.partial(_first_event, greet))
        elif type(present := threading.gettrace()) is functools.partial and present.func is _first_event:
            threading.settrace(None)  # type: ignore[arg-type, unused-ignore]

    @staticmethod
    def on_running_threads(greet: Callable[[FrameType], None]) -> bool:
        slot, trampoline = _layout()
        if threading.gettrace() is not None or any(_functions(slot).values()):
            return False
        SettraceHook.greeting = greeting = _Greeting(greet)
        for frame in frames.of_other_threads():  # a loop that calls no Python function raises only these events
            frame.f_trace = greeting
        _install({state for state in _functions(slot) if state != this_thread_state()}, trampoline, id(greeting))
        return True

    @staticmethod
    def remove_all(functions: Mapping[RemoteHook, TraceFunction]) -> None:
        ours = {id(SettraceHook.greeting), *map(id, functions.values())}
        _install({state for state, function in _functions(_layout()[0]).items() if function in ours}, None, None)
        SettraceHook.greeting = None
        for frame in frames.of_other_threads():
            if type(frame.f_trace) is _Greeting:
                frame.f_trace = None

    def get_id(self) -> int:
        return int(self._words[self._slot]) if self.is_alive else 0

    def set(self, function: TraceFunction | None) -> None:
        if threading.get_ident() == self.thread:
            if function is not None and not self._slot:
                self._slot, self._trampoline = _layout()
            sys.settrace(function)
            return
        address = id(function)
        if function is not None and self.is_alive:  # no thread switch can come between this test and the call
            _set_trace(self._state, self._trampoline, address)

    def headroom(self) -> int:
        return ctypes.c_int.from_address(self._state + _RECURSION_REMAINING).value


class _Greeting:
    def __init__(self, greet: Callable[[FrameType], None]) -> None:
        self._greet = greet

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if id(sys.gettrace()) == id(self):
            sys.settrace(None)
            for caller in frames.stack(frame):
                caller.f_trace = None if caller.f_trace is self else caller.f_trace
            self._greet(frame)


@functools.cache
def _layout() -> tuple[int, int]:
    """Which word of a thread's state has its function, and the C function that calls that."""
    present, probe = sys.gettrace(), functools.partial(lambda *_: None)
    words = _Words.from_address(this_thread_state())
    sys.settrace(probe)
    slot = operator.indexOf(words, id(probe))
    trampoline = words[slot - 2]  # the profiler's object is between the two
    sys.settrace(present)
    return slot, trampoline


def _states() -> Iterator[int]:
    """Use it up in C, with the collector off. No thread can then run meanwhile, and so none can end."""
    first = python_function("PyInterpreterState_ThreadHead", _Pointer, _Pointer)
    following = python_function("PyThreadState_Next", _Pointer, _Pointer, _Pointer)  # it ignores the second
    head = map(first, [python_function("PyInterpreterState_Get", _Pointer)()])
    return itertools.takewhile(bool, itertools.accumulate(itertools.chain(head, itertools.repeat(None)), following))


def _functions(slot: int) -> dict[int, int]:
    """The id of each thread's, by its state."""
    states, same = itertools.tee(_states())
    with passive.collector_off():
        return dict(zip(states, map(operator.itemgetter(slot), map(_Words.from_address, same)), strict=True))


def _install(states: set[int], trampoline: int | None, function: int | None) -> None:
    living = filter(states.__contains__, _states())
    with passive.collector_off():
        list(map(_set_trace, living, itertools.repeat(trampoline), itertools.repeat(function)))


def _first_event(greet: Callable[[], None], frame: FrameType, event: Any, argument: Any) -> Any:
    sys.settrace(None)
    greet()
    function = sys.gettrace()
    return function and function(frame, event, argument)
