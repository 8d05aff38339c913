"""`unleak.collect()` frees hidden cycles, and never damages a graph that anything still holds."""

import gc
import random
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import TORCH, needs_llvm
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchdiffeq import odeint_adjoint

import unleak

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


class Holding(torch.autograd.Function):
    """Doubles its input by way of an object on `ctx`, so that a damaged cycle shows in the gradient."""

    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x * owner.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.owner.factor, None


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 2.0
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, *arguments):
        return (arguments[-1] * self.weight).sin()


class Slotted:
    __slots__ = ("factor", "output", "payload")


class TwoOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, payload):
        ctx.both, ctx.payload = (x + 1, x + 2), payload
        return ctx.both


class SavesView(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, payload):
        out = x * 2
        ctx.save_for_backward(out[0], payload)
        return out


def leaf():
    return torch.ones(4, requires_grad=True)


def stored(make):
    def build(payload):
        owner = Owner()
        owner.payload = payload
        owner.output = make(owner)

    return build


def after_backward(owner):
    output = Holding.apply(leaf(), owner).exp()
    output.sum().backward()
    return output


def written_into_a_buffer(owner):
    buffer = torch.zeros(2, 4)
    buffer[0] = Holding.apply(leaf(), owner)
    return buffer


def through_a_module_hook(owner):
    owner.register_full_backward_hook(lambda module, *_: owner and None)
    return owner(leaf())


def through_a_dead_tensors_hook(owner):
    hidden = leaf() + 1
    hidden.register_hook(lambda grad: grad * owner.factor)
    return hidden + 1


def through_a_node_hook(owner):
    output = leaf() + 1
    output.grad_fn.register_prehook(lambda grads: owner and None)
    return output + 1


def in_slots(payload):
    owner = Slotted()
    owner.factor, owner.payload = 2.0, payload
    owner.output = Holding.apply(leaf(), owner) + 1


def hook_on_itself(payload):
    hidden = leaf() + 1
    hidden.register_hook(lambda grad: (hidden, payload) and grad)


def hook_on_a_descendant(payload):
    hidden = leaf() + 1
    later = hidden * hidden
    hidden.register_hook(lambda grad, later=later, payload=payload: grad)


def attribute_holds_a_descendant(payload):
    hidden = leaf() + 1
    hidden.later = (hidden * hidden, payload)


def gradient_with_a_graph(payload):
    x = torch.ones(len(payload), requires_grad=True)
    (x * payload).square().sum().backward(create_graph=True)


def pack_hook_keeps_the_output(payload):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        (torch.ones((), requires_grad=True) * payload).exp()


def saved_on_cpu(payload):
    with torch.autograd.graph.save_on_cpu():
        (torch.ones((), requires_grad=True) * payload).exp()


def updated_in_place(payload):
    wealth = torch.ones(len(payload))
    wealth += wealth * (torch.ones((), requires_grad=True) * payload)


TIMES = torch.tensor([0.0, 1.0])

PATTERNS = {
    "an operation after the Function": stored(lambda owner: Holding.apply(leaf(), owner) + 1),
    "a view after the Function": stored(lambda owner: Holding.apply(leaf(), owner)[0]),
    "an in-place operation after the Function": stored(lambda owner: Holding.apply(leaf(), owner).add_(1)),
    "after backward": stored(after_backward),
    "an indexed adjoint solution": stored(lambda owner: odeint_adjoint(owner, leaf(), TIMES, method="euler")[-1]),
    "a reentrant checkpoint": stored(lambda owner: checkpoint(owner, leaf(), use_reentrant=True) + 1),
    "a non-reentrant checkpoint": stored(lambda owner: checkpoint(owner, leaf(), use_reentrant=False)),
    "two non-reentrant checkpoints": stored(
        lambda owner: checkpoint(owner, checkpoint(owner, leaf(), use_reentrant=False), use_reentrant=False)
    ),
    "CopySlices": stored(written_into_a_buffer),
    "a module's backward hook": stored(through_a_module_hook),
    "a dead tensor's hook": stored(through_a_dead_tensors_hook),
    "a node's hook": stored(through_a_node_hook),
    "slots": in_slots,
    "ctx holds two outputs": lambda payload: TwoOutputs.apply(leaf(), payload),
    "a saved view of the output": lambda payload: SavesView.apply(leaf(), payload),
    "a hook on itself": hook_on_itself,
    "a hook on a descendant": hook_on_a_descendant,
    "an attribute holds a descendant": attribute_holds_a_descendant,
    "create_graph": gradient_with_a_graph,
    "a pack hook keeps the output": pack_hook_keeps_the_output,
    "save_on_cpu": saved_on_cpu,
    "an update in place": updated_in_place,
}


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Collections then skip what the imports made."""
    if any("this PyTorch version" in reason for reason in unleak.collect().left):
        assert torch.__version__ < "2.13", "the probe has failed on a version where it must work"
        pytest.skip("collect() frees nothing on this version of PyTorch")
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def earlier_tests_frozen():
    """Some tests import large parts of PyTorch."""
    gc.freeze()


@pytest.fixture(params=["alone", "beside a thread"])
def company(request):
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        if request.param != "alone":
            pool.submit(done.wait)
        yield
        done.set()


@pytest.mark.parametrize("name", PATTERNS)
def test_frees_what_gc_cannot(name, company):
    unleak.collect()
    array = np.ones(100_000, np.float32)
    memory = weakref.ref(array)
    PATTERNS[name](torch.from_numpy(array))
    del array
    gc.collect()
    assert memory() is not None
    result = unleak.collect()
    assert memory() is None
    assert result.cycles >= 1 and result.bytes >= 400_000 and not result.left


def cycle(x):
    owner = Owner()
    owner.output = Holding.apply(x, owner) + 1
    return owner.output


def held_by_torchscript(output):
    class Box(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = torch.zeros(1)

    box = torch.jit._script.script(Box())
    box.value = output
    return lambda: box.value


def held_by_an_object_array(output):
    array = np.empty(1, object)
    array[0] = [output]
    return lambda: array[0][0]


def held_by_a_future(output):
    future = torch.futures.Future()
    future.set_result(output)
    return future.value


def held_by_a_later_graph(output):
    later = output + 0
    return lambda: later


def held_by_an_inner_node(output):
    buffer = torch.ones(2, 4)
    buffer[0].mul_(output)
    return lambda: buffer[0]


def held_by_a_script_list(output):
    items = torch.jit._script.script([output])
    return lambda: items[0]


OWNERS = [
    held_by_torchscript,
    held_by_an_object_array,
    held_by_a_future,
    held_by_a_later_graph,
    held_by_an_inner_node,
    held_by_a_script_list,
]


@pytest.mark.parametrize("hold", OWNERS)
def test_an_owner_that_python_cannot_see_keeps_its_graph(hold):
    unleak.collect()
    x = leaf()
    fetch = hold(cycle(x))
    assert unleak.collect().cycles == 0
    fetch().sum().backward()
    assert x.grad.tolist() == [2.0] * 4
    del fetch
    assert unleak.collect().cycles == 1


def test_it_says_why_it_left_a_cycle():
    unleak.collect()
    fetch = held_by_a_script_list(cycle(leaf()))
    ((reason, cycles),) = unleak.collect().left.items()
    assert "C++" in reason and cycles == 1
    del fetch


def test_dlpack_keeps_its_data():
    capsule = torch.utils.dlpack.to_dlpack(cycle(leaf()))
    unleak.collect()
    assert torch.utils.dlpack.from_dlpack(capsule).tolist() == [3.0] * 4


def test_in_the_middle_of_backward():
    x = leaf()
    output = cycle(x)
    output.register_hook(lambda grad: unleak.collect() and None)
    edge = torch.autograd.graph.get_gradient_edge(output.sum())
    del output
    torch.autograd.backward([edge], [torch.ones(())])
    assert x.grad.tolist() == [2.0] * 4


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        module = Owner()
        loss = nn.parallel.DistributedDataParallel(module)(cycle(leaf())).sum()
        unleak.collect()
        loss.backward()
        assert torch.allclose(module.weight.grad, torch.full((4,), 3.0).cos() * 3)
    finally:
        torch.distributed.destroy_process_group()


@needs_llvm
def test_drjit_keeps_the_graph_that_it_will_run():
    dr = pytest.importorskip("drjit")

    x = dr.llvm.ad.TensorXf([1.0, 2.0])
    dr.enable_grad(x)
    result = dr.wrap(source="drjit", target="torch")(lambda value: cycle(value).sum())(x)
    unleak.collect()
    dr.backward(result)
    assert list(x.grad.array) == [2.0, 2.0]


def test_a_finalizer_never_sees_an_emptied_object():
    seen = []

    class Final:
        def __init__(self, owner=None):
            self.owner = owner

        def __del__(self):
            seen.append(vars(self).keys() == {"owner"})

    def build(in_cycle):
        owner = Owner()
        owner.final = Final(owner if in_cycle else None)
        owner.output = Holding.apply(leaf(), owner) + 1
        return weakref.ref(owner)

    unleak.collect()
    build(in_cycle=False)
    assert (unleak.collect().cycles, seen) == (1, [True])
    owner = build(in_cycle=True)
    assert "__del__" in next(iter(unleak.collect().left))
    del owner().output


def random_graph(seed):
    """Leaves, and the live roots of a graph that is full of cycles."""
    rng = random.Random(seed)
    leaves = [torch.full((4,), rng.random(), requires_grad=True) for _ in range(3)]
    values, owners = list(leaves), [Owner() for _ in range(4)]

    def write(a, b, owner):
        buffer = torch.zeros(2, 4)
        buffer[0] = a
        buffer[1] += b
        return buffer.sum(0)

    def hooked(a, b, owner):
        result = a + b
        result.register_hook(lambda grad: grad * owner.factor)
        return result

    operations = [
        lambda a, b, owner: a * b.tanh(),
        lambda a, b, owner: a.flip(0)[:] + 1,
        lambda a, b, owner: Holding.apply(a, owner),
        lambda a, b, owner: checkpoint(owner, a, use_reentrant=False),
        write,
        hooked,
    ]
    for index in range(25):
        values.append(rng.choice(operations)(rng.choice(values), rng.choice(values), rng.choice(owners)))
        if rng.random() < 0.3:
            setattr(rng.choice(owners), f"kept{index}", values[-1])
        if rng.random() < 0.15:  # a new part, so that some of the graph is garbage
            owners = [Owner() for _ in range(2)]
            roots, values = values, list(leaves)
            leaves[0].roots = getattr(leaves[0], "roots", []) + rng.sample(roots, rng.randrange(2))
    roots = vars(leaves[0]).pop("roots", []) + rng.sample(values, 1)
    return leaves, [
        rng.choice([held_by_a_script_list, held_by_an_object_array, held_by_a_later_graph])(r) for r in roots
    ]


def gradients(leaves, roots):
    sum(fetch().sum() for fetch in roots).backward()
    return [None if x.grad is None else x.grad.tolist() for x in leaves]


def test_random_graphs_keep_their_gradients_bit_for_bit():
    freed = 0
    for seed in range(60):
        expected = gradients(*random_graph(seed))
        unleak.collect()
        gc.freeze()  # or every collection would visit the cycles that earlier ones could not cut
        graph = random_graph(seed)
        freed += bool(unleak.collect().cycles)
        assert gradients(*graph) == expected, seed
    assert freed > 12


def test_another_thread_trains_meanwhile():
    def train(halfway):
        weight = torch.ones(4, requires_grad=True)
        for step in range(240):
            loss = cycle(weight.sin() * weight).square().sum()
            halfway(step)
            loss.backward()
            with torch.no_grad():
                weight -= 0.001 * weight.grad
            weight.grad = None
        return weight.tolist()

    def start_a_collection(step):
        """It runs beside the steps that follow, and ends before the next one starts."""
        if step % 30 == 15:
            meeting.wait()

    expected, meeting = train(lambda step: None), threading.Barrier(2, timeout=200)
    unleak.collect()
    freed = 0
    with ThreadPoolExecutor(1) as pool:
        trained = pool.submit(train, start_a_collection)
        for _ in range(8):
            meeting.wait()
            freed += unleak.collect().cycles
    assert trained.result() == expected
    assert freed > 30


MID_CHANGE = {
    "clearing a gradient": ("weight.grad.stop = Stop()", "weight.grad = None"),
    "clearing it by name": ("weight.grad.stop = Stop()", "setattr(weight, 'grad', None)"),
    "clearing it in a mode": ("weight.grad.stop = Stop()", "with torch.device('cpu'): weight.grad = None"),
    "detaching in place": ("state = weight * 2; state.grad_fn.metadata['stop'] = Stop()", "state.detach_()"),
    "updating a view": ("view.grad_fn.metadata['stop'] = Stop(); hidden.add_(1)", "view.grad_fn"),
}


MID_CHANGE_PROGRAM = """
stopped, collected = threading.Event(), threading.Event()
weight = torch.ones(4, requires_grad=True)
weight.sum().backward()
view = (hidden := weight + 1)[0]
{setup}
def change():
    {change}
(thread := threading.Thread(target=change)).start()
stopped.wait()
cycles = unleak.collect().cycles
collected.set()
thread.join()
view.backward()
print({name!r}, cycles, weight.grad[0].item(), flush=True)
"""


def test_a_thread_that_is_in_the_middle_of_a_change_is_not_harmed(workspace):
    """A finalizer stops it where PyTorch has a dangling pointer, or holds a lock."""
    source = textwrap.dedent("""
        import faulthandler, gc, threading, torch, unleak
        faulthandler.dump_traceback_later(200, exit=True)
        gc.freeze()
        class Stop:
            def __del__(self):
                stopped.set()
                collected.wait()
    """)
    for name, (setup, change) in MID_CHANGE.items():
        source += MID_CHANGE_PROGRAM.format(name=name, setup=setup, change=change)
    workspace.environment["MALLOC_PERTURB_"] = "165"  # or freed memory would look as it did
    outcome = workspace.python(workspace.write(source))
    expected = [f"{name} 0 {1.0 if 'clearing' in name else 2.0}" for name in MID_CHANGE]
    assert (outcome.stdout.splitlines(), outcome.status) == (expected, 0), outcome.stderr


def test_another_thread_fills_tuples_meanwhile():
    def fill():
        while not done.is_set():
            tuple(done.wait(0.001) for _ in range(3))

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(fill)
        gc.unfreeze()  # to list a small heap takes too little time
        try:
            for _ in range(2):
                unleak.collect()
        finally:
            done.set()
            gc.freeze()
    assert filling.exception() is None


def test_a_long_chain_alive_and_as_garbage(workspace):
    """On this small stack, freeing the chain by recursion would crash."""
    source = """
        import gc, threading, unleak
        class Owner:
            pass
        def run():
            owner, total = Owner(), torch.zeros((), requires_grad=True) + 1
            total.register_hook(lambda grad, owner=owner: grad)
            for _ in range(10_000):
                total = total + 1
            owner.total = total
            print(unleak.collect().cycles)
            del owner, total
            print(unleak.collect().bytes > 10_000 * 500)
        gc.freeze()
        threading.stack_size(256 * 1024)
        (thread := threading.Thread(target=run)).start()
        thread.join()
    """
    outcome = workspace.python(workspace.write(source, prelude=TORCH))
    assert (outcome.stdout, outcome.status) == ("0\nTrue\n", 0), outcome.stderr


LEAKING_JOB = """
import gc, resource
gc.freeze()
def step():
    hidden = torch.ones(250_000, requires_grad=True) + 1
    hidden.register_hook(lambda grad: grad * hidden)
    hidden.sum().backward()
start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for _ in range(120):
    step()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start) // 1000)
"""


def test_the_collect_flag_keeps_a_job_flat_and_still_names_the_cause(workspace):
    assert int(workspace.diagnose(LEAKING_JOB).stdout) > 300
    outcome = workspace.diagnose(LEAKING_JOB, "--collect")
    assert int(outcome.stdout) < 150
    assert outcome.finding["blame"]["source"].startswith("hidden.register_hook(")
    assert outcome.finding["bytes_per_step"] == pytest.approx(3_000_000, rel=0.1)
    assert outcome.report["collected"]["bytes"] > 250_000_000
    assert "--collect freed" in outcome.stderr


def test_a_collection_under_a_profiler_keeps_nothing():
    array = np.ones(3)
    holder, reference = [array], weakref.ref(array)
    del array
    gc.disable()
    stack = []
    sys.setprofile(
        lambda frame, event, _: stack.append([frame]) if event == "call" else event == "return" and stack.pop()
    )
    try:
        unleak.collect()
        del holder
        assert reference() is None
    finally:
        sys.setprofile(None)
        gc.enable()
