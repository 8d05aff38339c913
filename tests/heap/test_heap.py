"""The walk, on heaps built in this process."""

import collections
import gc
import random
import sys

import pytest
import torch

from unleak.frameworks import Readers
from unleak.heap import frames, walk
from unleak.heap.graph import reachable, strong_components
from unleak.heap.roots import Anchor, Root
from unleak.heap.young import Marker
from unleak.snapshot.contents import site_totals


def buffers_under(obj):
    readers = Readers()
    with readers.reading(forked=False):
        heap = readers.new_heap()
        heap.walk([[Root(Anchor.GLOBAL, "test", [("value", obj)])]])
        return next(iter(site_totals(heap).values())).buffers


@pytest.mark.parametrize("seed", range(20))
def test_every_storage_counts_once_however_it_is_reached(seed):
    rng = random.Random(seed)
    bases = [torch.zeros(rng.randrange(10, 100)) for _ in range(8)]
    forms = [
        lambda t: t,
        lambda t: t[3:],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        lambda t: torch.from_numpy(t.numpy()),
    ]
    holders = [list, tuple, collections.deque, lambda items: dict(enumerate(items)), lambda items: lambda: items]
    objects = [rng.choice(forms)(base) for base in bases * 3]
    while len(objects) > 1:
        rng.shuffle(objects)
        objects[:3] = [rng.choice(holders)(objects[:3])]
    assert buffers_under(objects) == {"cpu": sum(base.nbytes for base in bases)}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "nbytes"),
    [
        (lambda: torch.zeros(1000, device="meta"), 0),
        (lambda: torch.eye(100).to_sparse(), 100 * (4 + 2 * 8)),
        (lambda: torch.nested.nested_tensor([torch.ones(10), torch.ones(20)], layout=torch.jagged), 30 * 4 + 3 * 8),
    ],
)
def test_unusual_tensors(make, nbytes):
    assert sum(buffers_under(make()).values()) == pytest.approx(nbytes, abs=16)


def test_saved_tensors_count_until_backward_releases_them():
    weight = torch.ones((), requires_grad=True)
    loss = (torch.ones(1000) * weight).sum()
    assert buffers_under(loss)["cpu"] > 4000
    loss.backward()
    assert buffers_under(loss)["cpu"] < 100


def test_the_hook_of_a_dead_tensor_is_followed():
    hidden = torch.ones((), requires_grad=True) + 1
    hidden.register_hook(lambda grad, captured=torch.ones(1000): grad)  # noqa: B008
    loss = hidden + 1
    del hidden
    assert buffers_under(loss)["cpu"] > 4000


@pytest.mark.parametrize("seed", range(30))
def test_strong_components_against_reachability(seed):
    rng = random.Random(seed)
    graph = {vertex: rng.sample(range(25), rng.randrange(3)) for vertex in range(25)}
    reach = {vertex: reachable(graph, {vertex}, set(graph)) for vertex in graph}
    expected = {frozenset(other for other in reach[vertex] if vertex in reach[other]) for vertex in graph}
    assert set(map(frozenset, strong_components(graph))) == expected


def test_reading_a_frame_pins_nothing():
    value = object()
    count = sys.getrefcount(value)
    assert dict(frames.variables(sys._getframe()))["value"] is value
    assert sys.getrefcount(value) == count


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_a_marker_finds_what_came_after_it(generation):
    marker = Marker()
    gc.collect(1)
    made = [[] for _ in range(100)]
    gc.collect(generation)
    assert set(map(id, made)) <= set(map(id, marker.younger(alone=False)))


class Plain:
    def __init__(self, value):
        self.first, self.second = value, [value]


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("seed", range(15))
def test_reading_in_bulk_finds_the_same_as_reading_one_by_one(seed, monkeypatch):
    rng = random.Random(seed)
    shared = [torch.zeros(10), "text" * 500]
    leaves = [
        lambda: 1.5,
        lambda: 10**6,
        lambda: None,
        lambda: "word",
        lambda: b"x" * 50,
        lambda: torch.ones(3, requires_grad=True) + 1,
        lambda: rng.choice(shared),
        lambda: Plain,
    ]
    wraps = [
        Plain,
        Slotted,
        lambda x: [x],
        lambda x: (x, 1),
        lambda x: {"key": x},
        lambda x: collections.deque([x]),
        lambda x: x,
    ]
    leaves, outer, inner = rng.sample(leaves, 3), rng.sample(wraps, rng.randint(1, 2)), rng.choice(wraps)
    items = [rng.choice(outer)(inner(rng.choice(leaves)())) for _ in range(300)]

    def walked(many):
        monkeypatch.setattr(walk, "_MANY", many)
        readers = Readers()
        with readers.reading(forked=False):
            heap = readers.new_heap()
            heap.walk(
                [[Root(Anchor.GLOBAL, "test", [("shared", shared)])], [Root(Anchor.GLOBAL, "test", [("items", items)])]]
            )
            return {key: site for key, site in site_totals(heap).items() if site.parent}

    assert walked(many=2) == walked(many=10**9)


@pytest.mark.parametrize("generation", range(3))
def test_a_collection_does_not_move_the_marker(generation):
    marker = Marker()
    young = [[] for _ in range(10)]
    holder = [marker]  # younger than what it holds
    del marker
    gc.collect(generation)
    assert {id(obj) for obj in young} <= set(map(id, holder[0].younger(alone=False)))


HOOKED_FUNCTION = """
import gc, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
class Recorder:
    def __init__(self, layer):
        layer.register_full_backward_hook(self.note)
    def note(self, *gradients):
        pass
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        Double.last = ctx  # older versions free the node all the same
        return x * 2
Double.apply(torch.ones(1, requires_grad=True))
def trial():
    layer = torch.nn.Linear(256, 256)
    recorder = Recorder(layer)
    output = layer(torch.randn(64, 256, requires_grad=True))
    recorder.output = {}
    output.sum().backward()
for step in range(30):
    trial()
    gc.collect()
"""


def test_a_cycle_through_the_hook_of_a_custom_function_is_named(workspace):
    """Here, so that it also runs on a PyTorch whose `ctx` does not own its node."""
    outcome = workspace.diagnose(HOOKED_FUNCTION.format("output"))
    assert [finding["kind"] for finding in outcome.report["findings"]] == ["hidden-cycle"], outcome.stderr
    assert "recorder.output = output" in outcome.stderr
    assert workspace.diagnose(HOOKED_FUNCTION.format("output.detach()")).verdict == "clean"
