"""What the background thread does at each look must not let the program run in between."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest

from unleak.heap import passive
from unleak.process import channel
from unleak.process.meters import Meters
from unleak.process.with_gil import is_quiet, read_counters
from unleak.protocol import Crowded, Ended, Judged, Request


def turns_of_another_thread(work):
    """With so long an interval, it gets one only when this thread gives up the GIL."""
    turns, is_over, interval = [], threading.Event(), sys.getswitchinterval()

    def take_turns():
        while not is_over.is_set():
            turns.append(None)
            time.sleep(0.0001)

    sys.setswitchinterval(100)
    (thread := threading.Thread(target=take_turns)).start()
    try:
        before = len(turns)
        with passive.collector_off():  # the finalizers of other tests' garbage may give it up
            for _ in range(5_000):
                work()
        return len(turns) - before
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_reading_the_meter_and_a_quiet_socket_keeps_the_gil():
    meters, (supervisors, agents) = Meters(), channel.datagram_pair()
    with supervisors, agents:
        socket = channel.AgentSocket(agents.fileno())
        assert turns_of_another_thread(lambda: (meters.refresh(with_free=False), socket.receive())) == 0


def test_a_slow_file_lets_the_program_run():
    assert turns_of_another_thread(lambda: read_counters("/proc/meminfo", may_be_slow=True)) > 0


@pytest.mark.parametrize("may_be_slow", [False, True])
def test_a_file_is_read_whole_and_closed(tmp_path, may_be_slow):
    (path := tmp_path / "mémoire libre").write_bytes(Path("/proc/meminfo").read_bytes())
    descriptors = os.listdir("/proc/self/fd")
    assert read_counters(path, may_be_slow) == path.read_bytes()
    for unreadable in (tmp_path / "missing", tmp_path):
        with pytest.raises(OSError):
            read_counters(unreadable, may_be_slow)
    assert set(os.listdir("/proc/self/fd")) <= set(descriptors)


def test_every_message_for_the_agent_arrives():
    messages = [Judged(True, True), Crowded(True), *Request]
    supervisors, agents = channel.datagram_pair()
    with supervisors, agents:
        for message in (*messages, Ended()):
            channel.send_datagram(supervisors, message)
        assert not is_quiet(agents.fileno())
        *received, last = channel.AgentSocket(agents.fileno()).receive()
        assert (received, type(last), is_quiet(agents.fileno())) == (messages, Ended, True)


def test_a_closed_connection_is_noticed():
    supervisors, agents = channel.datagram_pair()
    with supervisors, agents:
        socket = channel.AgentSocket(agents.fileno())
    with pytest.raises(OSError):
        socket.receive()
