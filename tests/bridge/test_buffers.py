"""Who owns memory that crosses the bridge, and what becomes of a write to it."""

import itertools

import drjit as dr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import warp as wp
from support.arrays import (
    BRIDGE_MARKS,
    FRAMEWORKS,
    SEED,
    X,
    Y,
    array,
    directions,
    double,
    numpy,
    product,
    pullback,
    settle,
)

import unleak
from unleak.bridge.warp_endpoint import differs_by_kernel

pytestmark = BRIDGE_MARKS
LARGE = 50_000
sizes = pytest.mark.parametrize("size", [3, LARGE])


@sizes
@pytest.mark.parametrize("target", ["drjit", "jax"])
def test_two_equal_gradients_are_two_buffers(target, size):
    a, b = (torch.ones(size, requires_grad=True) for _ in range(2))
    function = unleak.wrap("torch", target)(lambda a, b: a + b)
    for _ in range(2):
        (function(a, b) * 3).sum().backward()
    assert a.grad.unique().tolist() == b.grad.unique().tolist() == [6]


@sizes
@pytest.mark.parametrize("target", FRAMEWORKS[1:])
def test_the_callers_seed_is_never_its_gradient(target, size):
    a, seed = torch.ones(size, requires_grad=True), torch.ones(size)
    function = unleak.wrap("torch", target)(lambda a: a if target == "warp" else a + 1)
    for _ in range(3):
        function(a).backward(seed)
    assert (a.grad.unique().tolist(), seed.unique().tolist()) == ([3], [1])


@sizes
@pytest.mark.parametrize("source", ["drjit", "warp", "jax"])
def test_a_parameters_gradient_is_never_the_callers_seed(source, size):
    bias, seed = torch.zeros(1, size, dtype=torch.float64, requires_grad=True), np.ones(size)
    function = unleak.wrap(source, "torch")(lambda x: x + bias.view(-1))
    for _ in range(3):
        pullback(source, function, np.ones(size))[1](seed)
    assert bias.grad.unique().tolist() == [3] and (seed == 1).all()


@sizes
def test_a_drjit_parameters_gradient_does_not_follow_later_writes(size):
    weight, x, seed = array("drjit", np.ones(size), tracked=True), torch.ones(size).double(), torch.ones(size).double()
    function = unleak.wrap("torch", "drjit")(lambda x: x * weight)
    for _ in range(3):
        function(x.requires_grad_()).backward(seed)
        seed += 1
        settle()
    assert set(numpy(weight.grad)) == {1 + 2 + 3}


@sizes
@pytest.mark.parametrize("source", ["drjit", "jax"])
@pytest.mark.parametrize("edit", [torch.relu_, lambda x: x.data.relu_().add(0 * x)], ids=["relu_", "data"])
def test_an_edit_by_torch_stays_inside_the_function(source, size, edit):
    function = unleak.wrap(source, "torch")(edit)
    for _ in range(3):
        x = array(source, -np.ones(size))
        assert set(numpy(function(x))) == {0} and set(numpy(x)) == {-1}


@sizes
@pytest.mark.parametrize("source", ["drjit", "jax"])
def test_a_tracked_argument_may_be_edited_by_torch(source, size):
    function = unleak.wrap(source, "torch")(torch.nn.ReLU(inplace=True))
    for values in (np.ones(size), np.resize([-1.0, 2.0], size), np.resize([3.0, -1.0], size)):  # the first is unchanged
        result, pull = pullback(source, function, values)
        np.testing.assert_array_equal([numpy(result), *pull(np.ones(size))], [values.clip(0), values > 0])


@pytest.mark.parametrize("source", ["torch", "warp", "jax"])
def test_edits_by_drjit_stay_inside_the_function(source):
    @unleak.wrap(source, "drjit")
    def function(x):
        dr.scatter(x.array, 7, dr.llvm.ad.UInt32(0))
        x *= x
        return x

    x = array(source, X)
    assert numpy(function(x)).tolist() == [49, 4, 9] and numpy(x).tolist() == X.tolist()
    np.testing.assert_array_equal(pullback(source, function, X)[1](SEED), [[0, 40, 600]])


@pytest.mark.parametrize("source", ["torch", "drjit", "jax"])
def test_a_warp_kernel_may_not_write_to_what_its_backward_reads(source):
    function = unleak.wrap(source, "warp")(lambda x: double("warp", x))
    with pytest.raises(RuntimeError, match="wrote to an argument, and Warp"):
        pullback(source, function, X)
    if source == "torch":
        saved = torch.ones(1, dtype=torch.float64, requires_grad=True).exp()
        with pytest.raises(RuntimeError, match="wrote to an argument, and Warp"):
            function(saved)
        assert saved.item() == np.e


@wp.kernel
def count_kernel(x: wp.array(dtype=wp.float64), counter: wp.array(dtype=wp.int32)):
    counter[0] = x.shape[0]


def test_a_warp_kernel_may_fill_an_untracked_output():
    def function(x, counter):
        wp.launch(count_kernel, 1, inputs=[x], outputs=[counter])
        return product("warp")(x, x)

    x, counter = torch.tensor(X, requires_grad=True), torch.zeros(1, dtype=torch.int32)
    unleak.wrap("torch", "warp")(function)(x, counter).sum().backward()
    assert counter.item() == 3 and x.grad.tolist() == (3 * X * X).tolist()


@sizes
@pytest.mark.parametrize(("source", "target"), [("torch", "warp"), ("warp", "torch")])
def test_between_torch_and_warp_an_untracked_edit_reaches_the_caller(source, target, size):
    function, x = unleak.wrap(source, target)(lambda x: double(target, x)), array(source, np.ones(size))
    for _ in range(3):
        function(x)
    assert set(numpy(x)) == {8}


def test_an_edit_by_warp_is_seen_by_torchs_own_check():
    def backward_after(function):
        weight, factor = torch.ones(3, dtype=torch.float64, requires_grad=True), torch.tensor([1, np.nan, 3]).double()
        loss = (weight * factor).sum()
        unleak.wrap("torch", "warp")(function)(factor)
        loss.backward()

    backward_after(lambda x: x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward_after(lambda x: double("warp", x))


def test_an_edit_that_cannot_reach_the_caller_rightly_is_an_error():
    with pytest.raises(RuntimeError, match="wrote to an argument that needs a gradient"):
        pullback("warp", unleak.wrap("warp", "torch")(torch.relu_), -X)
    state = torch.ones(4, 2, dtype=torch.float64)
    function = unleak.wrap("torch", "warp")(lambda a, b: (double("warp", a), double("warp", b)))
    function(state[:, 0], state[:, 1])
    assert state.unique().tolist() == [2]
    with pytest.raises(RuntimeError, match="overlaps another"):
        function(state[:, 0], state[:, 0])


def test_the_comparison_for_devices():
    first = wp.array(np.array([1, np.nan, 3]))
    assert not differs_by_kernel(first, wp.clone(first))
    assert differs_by_kernel(first, wp.array(np.array([1, np.nan, 4])))


@sizes
@directions
def test_a_result_is_never_the_functions_constant(source, target, size):
    constant = array(target, np.ones(size))
    function = unleak.wrap(source, target)(lambda x: (constant, constant))
    first, second = function(array(source, X))
    double(source, first)
    assert set(numpy(constant)) == set(numpy(second)) == {1}
    double(target, constant)
    assert set(numpy(second)) == {1}


@sizes
@directions
def test_a_result_may_be_edited_before_backward(source, target, size):
    exp = {"torch": torch.exp, "drjit": dr.exp, "jax": jax.jit(jnp.exp)}.get(target, lambda x: product("warp")(x, x))
    result, pull = pullback(source, unleak.wrap(source, target)(exp), np.ones(size))
    if source in ("torch", "warp"):
        (result.detach().numpy() if source == "torch" else result.numpy())[:] = 0
    np.testing.assert_allclose(pull(np.ones(size))[0], 3 if target == "warp" else np.e)


@pytest.mark.parametrize(
    ("source", "target"), [p for p in itertools.permutations(FRAMEWORKS, 2) if p[0] in "torch warp"]
)
def test_an_argument_may_be_edited_before_backward(source, target):
    factor, function = array(source, Y), unleak.wrap(source, target)(product(target))
    pull = pullback(source, lambda x: function(x, factor), X)[1]
    double(source, factor)
    np.testing.assert_array_equal(pull(SEED), [2 * X * Y * SEED])


@sizes
def test_an_argument_that_the_function_keeps_does_not_follow_later_writes(size):
    kept = [array("drjit", np.zeros(size))]

    @unleak.wrap("torch", "drjit")
    def difference(x):
        previous, kept[0] = kept[0], x
        return x - previous

    frame = torch.zeros(size, dtype=torch.float64)
    for _ in range(5):
        frame += 1
        assert difference(frame).unique().tolist() == [1]
        settle()


@pytest.mark.parametrize("source", ["drjit", "jax"])
def test_large_arrays_are_shared_with_a_function_that_only_reads(source):
    seen, made = [], []

    @unleak.wrap(source, "torch")
    def function(x, inplace=False):
        seen.append(x.data_ptr())
        result = x.mul_(2) if inplace else x * 2
        made.append(result.data_ptr())
        return result

    x = array(source, np.ones(LARGE))
    results = [function(x, inplace=False) for _ in range(3)]
    assert [address == np.from_dlpack(x).ctypes.data for address in seen] == [False, True, True]
    assert [np.from_dlpack(result).ctypes.data for result in results] == made
    function(x, inplace=True)
    assert set(numpy(x)) == {1}


def test_a_late_edit_of_a_shared_array_is_an_error():
    edits = iter([False, True, True])
    function = unleak.wrap("drjit", "torch")(lambda x: x.mul_(2) if next(edits) else x * 2)
    function(array("drjit", np.ones(LARGE)))
    with pytest.raises(RuntimeError, match="earlier calls only read it"):
        function(array("drjit", np.ones(LARGE)))
    x = array("drjit", np.ones(LARGE))
    assert set(numpy(function(x))) == {2} and set(numpy(x)) == {1}


def test_a_write_to_a_shared_argument_before_backward_is_an_error():
    function, x = unleak.wrap("torch", "drjit")(dr.square), torch.ones(LARGE, requires_grad=True)
    function(x * 1).sum().backward()
    settle()
    changed = x * 1
    with torch.autograd.graph.save_on_cpu():  # hooks turn PyTorch's own check off
        loss = function(changed).sum()
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@sizes
def test_under_inference_mode(size):
    with torch.inference_mode():
        for source, target in (("torch", "drjit"), ("jax", "torch"), ("torch", "warp")):
            function = unleak.wrap(source, target)(product(target))
            for _ in range(2):
                assert set(numpy(function(*(array(source, np.full(size, 2.0)) for _ in range(2))))) == {8}
