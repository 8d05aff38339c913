"""A read happens only while the other threads are where they were checked."""

import queue
import threading

import pytest

from unleak.heap.other_threads import read_unless


@pytest.fixture
def move():
    """Has another thread go on to a new place, and stay there."""
    orders, arrivals = queue.SimpleQueue(), queue.SimpleQueue()

    def stay():
        arrivals.put(None)
        return orders.get()

    def work():
        while stay():
            pass

    thread = threading.Thread(target=work)
    thread.start()
    arrivals.get()
    yield lambda: (orders.put(True), arrivals.get())
    orders.put(False)
    thread.join()


def test_it_reads_beside_a_thread_that_stays_in_a_safe_place(move):
    assert read_unless(lambda places: False, map(abs, [-1, -2])) == [1, 2]


def test_it_reads_nothing_beside_a_thread_in_an_unsafe_place(move):
    source = iter([1])
    assert read_unless(lambda places: any(frame.f_code.co_name == "stay" for frame, _ in places), source) == []
    assert list(source) == [1]


def test_it_reads_nothing_if_a_thread_moves_after_each_check(move):
    source = iter([1])
    assert read_unless(lambda places: not move(), source) == []
    assert list(source) == [1]
