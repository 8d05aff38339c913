"""Derivatives for which a function might run again, and those that the bridge refuses."""

import drjit as dr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from support.arrays import BRIDGE_MARKS, FRAMEWORKS, SEED, X, array, numpy, product
from torch.autograd import forward_ad

import unleak

pytestmark = BRIDGE_MARKS
ONES = np.ones(200)


def forward_from_drjit(target, function, values=ONES):
    x = array("drjit", values, tracked=True)
    result = unleak.wrap("drjit", target)(function)(x)
    x.grad = array("drjit", np.ones_like(values))
    return numpy(result), numpy(dr.forward_to(result))


def test_forward_mode_runs_a_torch_function_once():
    norm = torch.nn.BatchNorm1d(1).double()

    def function(x):
        norm(x[:, None])
        return torch.dropout(x, 0.5, train=True)

    value, tangent = forward_from_drjit("torch", function)
    assert set(value) == {0, 2} and tangent.tolist() == value.tolist() and norm.num_batches_tracked == 1


def test_forward_mode_runs_a_jax_function_once():
    rng = np.random.default_rng(0)
    value, tangent = forward_from_drjit("jax", lambda x: x * rng.random(x.shape))
    assert tangent.tolist() == value.tolist()


class ByNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(3 * gradient.detach().numpy())

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * tangent


def tripled_in_a_loop(x):
    return jax.lax.while_loop(lambda state: state[0] < 1, lambda state: (state[0] + 1, 3 * state[1]), (0, x))[1]


@pytest.mark.parametrize(("target", "tripled"), [("torch", ByNumPy.apply), ("jax", tripled_in_a_loop)])
def test_a_function_that_has_to_run_again_must_repeat_itself(target, tripled):
    rng = np.random.default_rng(0)
    assert set(forward_from_drjit(target, lambda x: tripled(x) + x)[1]) == {4}
    with pytest.raises(RuntimeError) as caught:
        forward_from_drjit(target, lambda x: tripled(x) * rng.random())
    assert "gave a different result" in str(caught.value.__cause__ or caught.value)


def test_a_random_function_has_its_own_gradient_in_jax_or_none():
    function = unleak.wrap("jax", "torch")(lambda x: torch.dropout(x, 0.5, train=True))

    def value_and_gradient(x):
        value, pull = jax.vjp(function, x)
        return value, pull(jnp.ones_like(x))[0]

    np.testing.assert_array_equal(*value_and_gradient(jnp.asarray(ONES)))
    with pytest.raises(Exception, match="gave a different result"):
        jax.block_until_ready(jax.jit(value_and_gradient)(ONES))


@pytest.mark.parametrize("target", FRAMEWORKS[1:])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda v: f(v).sum())(x),
        lambda f, x: torch.func.vmap(f)(x[None]),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
    ids=["grad", "vmap", "jvp", "jacrev", "batched"],
)
def test_torch_func_is_refused_in_a_sentence(target, transform):
    function = unleak.wrap("torch", target)(product(target))
    with pytest.raises(RuntimeError, match=r"does not work under torch\.func"):
        transform(lambda x: function(x, x), torch.tensor(X))


@pytest.mark.parametrize("target", ["drjit", "jax"])
def test_no_second_derivative_is_silently_zero(target):
    function, x = unleak.wrap("torch", target)(lambda x: x * x), torch.tensor(X, requires_grad=True)
    refused = pytest.raises(RuntimeError, match="first derivatives only")
    with refused:
        torch.autograd.functional.hessian(lambda x: function(x).sum(), x)
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(x, torch.tensor(SEED)))
        tangent = forward_ad.unpack_dual(result).tangent
        with refused:
            torch.autograd.grad(result.sum(), x, retain_graph=True)
    with refused:
        torch.autograd.grad(tangent.sum() + x.sum(), x, retain_graph=True)
    assert tangent.tolist() == (2 * X * SEED).tolist()
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == (2 * X).tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant):
    function, x = unleak.wrap("torch", "drjit")(lambda x: x * x), torch.tensor(X, requires_grad=True)
    torch.utils.checkpoint.checkpoint(lambda v: function(v * v), x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == (4 * X**3).tolist()


@pytest.mark.parametrize("target", FRAMEWORKS[1:])
def test_a_compiled_step_calls_the_bridge_as_it_is(target):
    function, x = unleak.wrap("torch", target)(product(target)), array("torch", X, tracked=True)

    @torch.compile(backend="aot_eager")
    def step(x):
        (2 * function(x + 1, torch.ones_like(x))).sum().backward()

    step(x)
    assert x.grad.tolist() == (4 * (X + 1)).tolist()
