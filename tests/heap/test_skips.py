"""Walks that pass over the items of large containers, on heaps built in this process."""

import collections
import gc
import subprocess
import sys

import pytest

from unleak.frameworks import AUTHORS
from unleak.heap.roots import Anchor, Root
from unleak.heap.skips import LARGE, MOST_ADDED, SAMPLE, Skips
from unleak.heap.walk import Heap
from unleak.snapshot.contents import site_totals

KINDS = {
    "list": (list, list.append),
    "deque": (collections.deque, collections.deque.append),
    "dict": (lambda items: dict(enumerate(items)), lambda found, item: found.setdefault(len(found), item)),
}


def walk(value, skips):
    heap = Heap(AUTHORS, lambda cls: None)
    heap.skips = skips
    heap.walk([[Root(Anchor.GLOBAL, "test", [("value", value)])]])
    return heap


def total(heap):
    return next(iter(site_totals(heap).values())).total


def items(count):
    return [bytearray(100) for _ in range(count)]


@pytest.mark.parametrize(("make", "add"), KINDS.values(), ids=KINDS)
def test_added_items_count_exactly_and_old_ones_are_not_entered(make, add):
    old, new = items(LARGE), [bytearray(10_000) for _ in range(7)]
    container = make(old)
    first = walk(container, Skips(None))
    for item in new:
        add(container, item)
    later = walk(container, Skips(first.skips.counts))
    assert not any(item in later for item in old) and all(item in later for item in new)
    assert total(later) - total(first) == pytest.approx(sum(map(sys.getsizeof, new)), rel=0.02)


def test_a_container_that_was_small_at_first_is_never_skipped():
    container = items(10)
    counts = walk(container, Skips(None)).skips.counts
    container += items(2 * MOST_ADDED)
    heap = walk(container, Skips(counts))
    assert all(item in heap for item in container)


def test_short_containers_are_skipped_together_but_not_beside_a_long_one():
    shards, state = [items(100) for _ in range(LARGE // 100)], {"data": items(LARGE), "losses": items(3)}
    assert shards[0][0] not in walk(shards, Skips(None))
    heap = walk(state, Skips(None))
    assert state["data"][0] not in heap and state["losses"][0] in heap


def test_a_copy_that_takes_the_place_of_a_large_container_is_skipped_too():
    container = items(LARGE)
    first = walk(container, Skips(None))
    assert total(walk(container[::-1], Skips(first.skips.counts))) == total(first)


def test_a_sample_stands_for_very_many_added_items():
    container = [{"data": item, "number": 1.5} for item in items(3 * MOST_ADDED)]
    sampled = walk(container, Skips({}, may_sample=True))
    assert sum(item in sampled for item in container) == SAMPLE
    assert total(sampled) == pytest.approx(total(walk(container, Skips({}))), rel=0.01)


def test_methods_of_a_large_subclass_never_run():
    class Guarded(list):
        __len__ = __iter__ = __reversed__ = __getitem__ = pytest.fail

    container = Guarded(items(LARGE))
    counts = walk(container, Skips(None)).skips.counts
    container.append(new := bytearray(1))
    assert new in walk(container, Skips(counts))


@pytest.mark.skipif(len(gc.get_threshold()) < 3 or not gc.get_threshold()[2], reason="the collector has no generations")
def test_the_newest_objects_and_a_collection_of_the_younger_ones():
    program = """if 1:
        import gc, weakref
        from unleak.heap.young import Marker
        class Cycle:
            def __init__(self):
                self.me = self
        gc.disable()
        old = Cycle()
        gc.collect()
        marker, young = Marker(), Cycle()
        gc.collect(1)
        assert marker.newest() is None
        many = [[] for _ in range(100_000)]
        gc.collect(1)
        newest = set(map(id, marker.newest()))
        assert id(many[-1]) in newest and len(newest) < 10_000
        old, young = weakref.ref(old), weakref.ref(young)
        marker.collect_younger()
        assert old() and not young()
        gc.collect()
        assert not old() and len(gc.get_objects()) > len(many)
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
