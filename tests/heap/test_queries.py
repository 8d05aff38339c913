"""Questions that the walk's table of references answers, against reading every reference again."""

import random
from types import SimpleNamespace

import pytest

from unleak.frameworks import AUTHORS
from unleak.heap import walk
from unleak.heap.graph import Search
from unleak.heap.queries import paths_avoiding
from unleak.heap.roots import Anchor, Root
from unleak.snapshot.sharing import OtherHolders


def walked(**variables):
    heap = walk.Heap(AUTHORS, lambda cls: None)
    heap.walk([[Root(Anchor.GLOBAL, "test", list(variables.items()))]])
    return heap


@pytest.fixture(params=[2, 10**9], ids=["in bulk", "one by one"])
def tangle(request, monkeypatch):
    """Lists that refer to each other at random, and their walk."""
    monkeypatch.setattr(walk, "_MANY", request.param)
    rng = random.Random(0)
    lists = [[] for _ in range(200)]
    for each in lists:
        each += [*rng.choices(lists, k=rng.randint(1, 3)), 1.5]
    heap = walked(first=lists[0], second=lists[1], third=lists[2])
    return heap, [each for each in lists if each in heap]


def test_the_referrers_are_all_that_refer_to_an_object(tangle):
    heap, lists = tangle
    for target in lists:
        expected = [id(source) for source in heap.roots + lists if id(target) in map(id, heap.targets(source))]
        assert sorted(map(id, heap.referrers(target))) == sorted(expected)


def test_paths_avoid_what_is_gone_and_are_the_shortest(tangle):
    heap, lists = tangle
    gone = set(map(id, lists[::4]))
    expected = Search(heap.roots, lambda obj: [t for t in heap.targets(obj) if type(t) is list and id(t) not in gone])
    for target in lists:
        paths = paths_avoiding(heap, [target], lists[::4])
        assert (target in paths) == (target in expected)
        assert len(paths.path(target)) == len(expected.path(target))
    assert 10 < len(list(expected)) < len(lists) - len(gone)


def test_every_other_holder_is_found_even_behind_another():
    first = [bytearray(10_000) for _ in range(40)]
    pairs = [(item, 0) for item in first]
    copies = {f"copy{index}": list(pairs) for index in range(10)}
    trainer = SimpleNamespace(log={"kept": list(first)}, latest=first[-1])
    heap = walked(first=first, alias=first, trainer=trainer, **copies)
    holders = [route[-1].target for route, _ in OtherHolders(heap, list(first), [first], least=20_000)]
    assert sorted(map(id, holders)) == sorted(map(id, [*copies.values(), trainer.log["kept"]]))
