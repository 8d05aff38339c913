"""`unleak.wrap` in all twelve directions."""

import gc
import sys
import weakref

import drjit as dr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.arrays import (
    BRIDGE_MARKS,
    FRAMEWORKS,
    SEED,
    X,
    Y,
    array,
    directions,
    numpy,
    product,
    pullback,
    settle,
    warp_product,
)
from torch.autograd import forward_ad

import unleak
from unleak.process.meters import Meters

pytestmark = BRIDGE_MARKS
STRETCHES, CALLS = 12, 20


@directions
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradients_also_from_a_retained_graph(source, target, dtype):
    x, y, seed = X.astype(dtype), Y.astype(dtype), SEED.astype(dtype)
    result, pull = pullback(source, unleak.wrap(source, target)(product(target)), x, y)
    assert numpy(result).dtype == dtype and numpy(result).tolist() == (x * x * y).tolist()
    first, second = pull(seed, retain=True), pull(seed[::-1].copy())
    np.testing.assert_array_equal(first, [2 * x * y * seed, x * x * seed])
    np.testing.assert_array_equal(second, [2 * x * y * seed[::-1], x * x * seed[::-1]])


@directions
def test_nested_arguments_and_several_results(source, target):
    plain, counts = object(), np.array([7, 8], np.int32)

    @unleak.wrap(source=source, target=target)
    def function(tree, *, scale, counts, extra):
        x, y = tree["x"], tree["rest"][0][1]
        return {"product": product(target)(x, y), "others": [x, counts, scale * 2, extra, None]}

    def call(x, y):
        result = function({"x": x, "rest": [("text", y)]}, scale=1.5, counts=array(source, counts), extra=plain)
        same, counted, *others = result["others"]
        assert others == [3.0, plain, None] and same.shape == x.shape
        assert counted.dtype == np.int32 if source == "jax" else numpy(counted).tolist() == [7, 8]
        return result["product"]

    np.testing.assert_array_equal(pullback(source, call, X, Y)[1](SEED), [2 * X * Y * SEED, X * X * SEED])


@directions
def test_an_argument_that_is_returned_as_it_is(source, target):
    function = unleak.wrap(source, target)(lambda x: x)
    np.testing.assert_array_equal(pullback(source, function, X)[1](SEED), [SEED])


@pytest.mark.parametrize("target", FRAMEWORKS[1:])
@pytest.mark.parametrize(
    "view",
    [
        lambda p: p[1, 1],
        lambda p: p[:0, 0],
        lambda p: p.t(),
        lambda p: p[:, ::2],
        lambda p: p[0].expand(2, 3),
        lambda p: p,
    ],
    ids=["0-d", "empty", "transposed", "stepped", "expanded", "parameter"],
)
def test_layouts(target, view):
    parameter = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    result = unleak.wrap("torch", target)(product(target))(view(parameter), view(parameter))
    result.sum().backward()
    expected = view(parameter) ** 3
    assert result.flatten().tolist() == expected.flatten().tolist()
    assert torch.equal(parameter.grad, torch.autograd.grad(expected.sum(), parameter)[0])


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_forward_mode_from_drjit(target):
    x, y = dr.llvm.ad.Float(X), dr.llvm.ad.Float(Y)
    dr.enable_grad(x)
    result = unleak.wrap("drjit", target)(product(target))(x, y)
    x.grad = SEED
    np.testing.assert_array_equal(numpy(dr.forward_to(result)), 2 * X * Y * SEED)


def test_forward_mode_from_torch():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.tensor(X), torch.tensor(SEED))
        result = unleak.wrap("torch", "drjit")(product("drjit"))(x, torch.tensor(Y))
        np.testing.assert_array_equal(forward_ad.unpack_dual(result).tangent, 2 * X * Y * SEED)
        with pytest.raises(RuntimeError, match="no forward mode"):
            unleak.wrap("torch", "warp")(warp_product)(x, torch.tensor(Y))


@pytest.mark.parametrize("target", FRAMEWORKS[:3])
def test_under_jax_transformations(target):
    function = unleak.wrap("jax", target)(product(target))
    np.testing.assert_array_equal(jax.jit(function)(X, Y), X * X * Y)
    gradient = jax.grad(lambda x, y: function(x, jnp.asarray(y)) @ SEED)
    np.testing.assert_array_equal(jax.jit(gradient)(X, Y), 2 * X * Y * SEED)
    np.testing.assert_array_equal(jax.jacrev(function)(jnp.asarray(X), jnp.asarray(Y)), np.diag(2 * X * Y))
    with pytest.raises(RuntimeError, match="first derivatives only"):
        jax.grad(lambda x: gradient(x, Y).sum())(X)


def test_a_jitted_target_is_traced_once():
    traces = []
    function = unleak.wrap("torch", "jax")(
        jax.jit(lambda x, scale: traces.append(1) or {"b": x * scale, "a": x.argmax()})
    )
    for scale in (2.0, 3.0, 4.0):
        x = torch.tensor(X, requires_grad=True)
        result = function(x, scale=scale)
        result["b"].sum().backward()
        assert x.grad.tolist() == [scale] * 3 and result["a"] == 2
    assert len(traces) == 1


@pytest.mark.parametrize("source", ["drjit", "warp", "jax"])
def test_parameters_that_the_function_closes_over(source):
    weight = torch.nn.Parameter(torch.tensor(Y))
    function = unleak.wrap(source, "torch")(lambda x: x * weight)
    pullback(source, function, X)[1](SEED)
    np.testing.assert_array_equal(weight.grad, X * SEED)
    if source != "jax":  # which runs no backward pass without a tracked input
        pullback(source, lambda: function(array(source, X)))[1](SEED)
        np.testing.assert_array_equal(weight.grad, 2 * X * SEED)


def test_only_what_is_tracked_is_recorded():
    weight, seen = torch.ones(3, dtype=torch.float64), []

    @unleak.wrap("drjit", "torch")
    def function(x, y):
        result = x * y * weight
        seen.append((x.requires_grad, y.requires_grad, result.requires_grad))
        return result

    x, y = array("drjit", X, tracked=True), array("drjit", Y, tracked=True)
    with dr.suspend_grad(x):
        function(x, y)
    assert not dr.grad_enabled(function(dr.detach(x), dr.detach(y)))
    weight.requires_grad_()
    with dr.suspend_grad():
        function(x, y)
    with torch.no_grad():
        function(dr.detach(x), dr.detach(y))
        unleak.wrap("torch", "drjit")(lambda value: seen.append(dr.grad_enabled(value)))(weight)
    assert seen == [(False, True, True), *3 * [(False, False, False)], False]


def test_a_warp_target_never_aliases_the_callers_gradient():
    x = torch.tensor(X, requires_grad=True)
    function = unleak.wrap("torch", "warp")(warp_product)
    for _ in range(2):
        (function(x, x) + x).sum().backward()
    np.testing.assert_array_equal(x.grad, 2 * (3 * X * X + 1))


def test_errors_say_what_to_change():
    x = torch.tensor(X, requires_grad=True)
    to_drjit = unleak.wrap("torch", "drjit")
    with pytest.raises(ValueError, match=r"target='tf' is unknown.*'jax'"):
        unleak.wrap("torch", "tf")
    with pytest.raises(TypeError, match="an argument is a jax array, but should be a torch array"):
        to_drjit(lambda value: value)(jnp.ones(3))
    with pytest.raises(TypeError, match="a result is a torch array, but should be a drjit array"):
        to_drjit(lambda value: x)(x)
    with pytest.raises(RuntimeError, match=r"no result depends.*dr\.detach"):
        to_drjit(dr.detach)(x)
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        unleak.wrap("torch", "warp")(lambda v: warp_product(warp_product(v, v, requires_grad=False), v))(x)
    (gradient,) = torch.autograd.grad(to_drjit(dr.square)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.sum().backward()
    loss = to_drjit(dr.square)(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_a_missing_framework(workspace):
    source = "import sys, unleak\nsys.modules['warp'] = None\nunleak.wrap('warp', 'warp')"
    assert "pip install warp-lang" in workspace.python(workspace.write(source)).stderr


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@directions
def test_an_exception_reaches_the_caller_and_the_next_call_works(source, target):
    with pytest.raises(ZeroDivisionError):
        pullback(source, unleak.wrap(source, target)(lambda x: 1 / 0), X)
    test_an_argument_that_is_returned_as_it_is(source, target)


@pytest.mark.parametrize("source", ["drjit", "warp"])
def test_an_exception_in_backward_leaves_nothing_behind(source, no_collector):
    hidden = []

    def function(x):
        result = x.exp()
        result.register_hook(lambda grad: 1 / 0)
        hidden.append(weakref.ref(result))
        return result + 1

    with pytest.raises(Exception) as caught:
        pullback(source, unleak.wrap(source, "torch")(function), X)[1](SEED)
    assert ZeroDivisionError in (caught.type, type(caught.value.__cause__))
    del caught
    gc.collect(0)  # with the collector off, all that the test made is still young
    assert hidden[0]() is None


def empty_free_lists():
    """Python's spare tuples count as allocated. A full collection drops them, and frees no garbage that is frozen."""
    gc.freeze()
    gc.collect()
    gc.unfreeze()


def growth_per_call(call):
    """With the results kept. A leak shows in every stretch of calls and a table that doubles in one, hence the median."""
    kept, meters, levels = [], Meters(), []
    for _ in range(STRETCHES):
        kept += [call() for _ in range(CALLS)]
        settle()
        dr.flush_malloc_cache()
        empty_free_lists()
        levels.append(meters.allocated() + 64 * sys.getallocatedblocks())  # Python's small objects go by the block
    return np.median(np.diff(levels)) / CALLS


def test_the_measure_of_growth_notices_a_small_leak(no_collector):
    assert growth_per_call(lambda: torch.ones(200)) > 1000 > growth_per_call(lambda: torch.ones(200).sum().item())


@directions
@pytest.mark.parametrize("mode", ["untracked", "after backward", "dropped"])
def test_nothing_but_the_result_stays(source, target, mode, no_collector):
    values = np.ones(1000, np.float32)
    function = unleak.wrap(source, target)(jax.jit(product(target)) if target == "jax" else product(target))

    x = array(source, values, tracked=True)

    def call():
        if mode == "untracked":
            return function(array(source, values), array(source, values))
        result, pull = pullback(source, function, x, x)
        if mode == "after backward":
            pull(values)
            return result

    def plain_result():
        """After backward, any PyTorch result has a node, and any Warp result a gradient."""
        if mode == "after backward" and source == "torch":
            return x + x
        return array(source, values + 1, tracked=mode == "after backward" and source == "warp")

    plain = 0 if mode == "dropped" else growth_per_call(plain_result)
    assert growth_per_call(call) - plain < 1000
