"""When the snapshots that wait may start their walks."""

import os
import select

import psutil
import pytest

from unleak.process.channel import Stream, stream_pair
from unleak.protocol import SnapshotTaken, Walk
from unleak.supervisor.backlog import Backlog, Waiting


@pytest.fixture
def queue(request):
    """A backlog with a snapshot for each nest, and the ends on which their copies would wait."""
    nests = getattr(request, "param", [1, 1, 2])
    backlog, pairs = Backlog(lambda nest: {}), [stream_pair() for _ in nests]
    snapshots = [
        Waiting(SnapshotTaken(os.getpid(), nest), Stream(ours)) for nest, (ours, _) in zip(nests, pairs, strict=True)
    ]
    for snapshot in snapshots:
        backlog.add(snapshot)
    yield backlog, snapshots, [theirs for _, theirs in pairs]
    for end in (end for pair in pairs for end in pair):
        end.close()


def told(ends):
    """Whether each is to prepare proofs, or None if it has had no word."""
    return [Stream(end).receive(Walk).prepares_proofs if select.select([end], [], [], 0)[0] else None for end in ends]


def test_walks_overlap_only_once_the_program_has_ended(queue, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    backlog, _, ends = queue
    backlog.start_oldest(Walk(prepares_proofs=False))
    assert told(ends) == [False, None, None]
    backlog.program_has_ended()
    assert told(ends) == [None, True, None]
    backlog.remove_oldest()
    backlog.start_oldest(Walk(prepares_proofs=False))
    assert told(ends) == [None, None, True]


def test_walks_do_not_overlap_without_the_memory_for_it(queue, monkeypatch):
    two_measured_walks = 3 * psutil.Process().memory_info().rss
    monkeypatch.setattr("unleak.supervisor.backlog.free_memory", lambda: two_measured_walks)
    backlog, _, ends = queue
    backlog.program_has_ended()
    backlog.start_oldest(Walk(prepares_proofs=True))
    assert told(ends) == [True, None, None]


@pytest.mark.parametrize("queue", [[1, 1, 1, 1, 1, 2]], indirect=True)
def test_the_latest_three_of_each_nest_are_not_superseded(queue):
    backlog, snapshots, _ = queue
    superseded = []
    for snapshot in snapshots:
        superseded.append(backlog.is_superseded(snapshot))
        backlog.remove_oldest()
    assert superseded == [True, True, False, False, False, False]
