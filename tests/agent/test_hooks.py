"""Whichever source of events this Python has, a hook delivers what `sys.settrace` would."""

import contextlib
import sys
import threading

from conftest import HAS_MONITORING

from unleak.agent import hooks


def numbers():
    with contextlib.suppress(KeyError):
        yield 1
    yield 2


def failing():
    raise ValueError


def program():
    total = 0
    for number in numbers():
        total += number
    for _ in range(3): total += 1  # fmt: skip  # noqa: E701
    with contextlib.suppress(ValueError):
        failing()
    generator = numbers()
    next(generator)
    generator.throw(KeyError)
    return [number for number in range(2)]  # noqa: C416


def events_of(install, work=program):
    events = []

    def function(frame, event, argument):
        if frame.f_code.co_filename != __file__:
            return None
        if event != "exception":
            events.append((frame.f_code.co_name, event, frame.f_lineno))
        return function

    install(function)
    try:
        work()
    finally:
        install(None)
    return events


def in_a_thread(work):
    """Where no tracer of the test runner's is in the way."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


def test_the_events_are_those_of_settrace():
    expected = in_a_thread(lambda: events_of(sys.settrace))
    assert len(expected) > 30
    assert in_a_thread(lambda: events_of(hooks.of_this_thread().set)) == expected


def test_other_threads_send_no_events():
    events = in_a_thread(lambda: events_of(hooks.of_this_thread().set, lambda: in_a_thread(program)))
    assert events and "program" not in {name for name, _, _ in events}


def test_a_hook_can_be_set_from_outside_and_ends_with_its_thread():
    calls, found, is_set = [], [], threading.Event()
    is_ready = threading.Event()

    def work():
        found.append(hooks.of_this_thread())
        events_of(found[0].set, int)
        is_ready.set()
        is_set.wait()
        program()

    thread = threading.Thread(target=work)
    thread.start()
    is_ready.wait()
    found[0].set(lambda frame, *_: calls.append(frame.f_code.co_name))
    is_set.set()
    thread.join()
    assert "program" in calls and not found[0].is_alive and found[0].get_id() == 0


def test_new_threads_are_greeted_until_that_is_called_off():
    greeted = []
    hooks.on_new_threads(lambda: greeted.append(threading.get_ident()))
    try:
        first = in_a_thread(threading.get_ident)
    finally:
        hooks.on_new_threads(None)
    in_a_thread(int)
    assert greeted == [first]


def test_a_traced_thread_that_waits_costs_the_others_nothing_and_misses_nothing():
    is_waiting, may_go_on, found = threading.Lock(), threading.Lock(), []
    is_waiting.acquire()
    may_go_on.acquire()

    def wait_and_work():
        is_waiting.release()
        may_go_on.acquire()
        program()

    def work():
        found.append(hooks.of_this_thread())
        found.append(events_of(found[0].set, wait_and_work))

    thread = threading.Thread(target=work)
    thread.start()
    is_waiting.acquire()
    try:
        wasted = []
        for _ in range(3):
            for _ in range(5_000):
                program()
            wasted.append(found[0].wasted_events)
    finally:
        may_go_on.release()
        thread.join()
    assert wasted[1] == wasted[2] and bool(wasted[2]) == HAS_MONITORING
    assert [event for event in found[1] if event[0] != "wait_and_work"] == in_a_thread(lambda: events_of(sys.settrace))
