"""Complex numbers, integers that do not fit, and the containers and errors that cross the bridge."""

import drjit as dr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import warp as wp
from support.arrays import BRIDGE_MARKS, X, array, directions, numpy

import unleak

pytestmark = BRIDGE_MARKS
jitted_or_not = pytest.mark.parametrize("prepare", [jax.jit, lambda function: function], ids=["jitted", "eager"])


@jitted_or_not
def test_torch_gets_its_own_complex_gradients(prepare):
    z = torch.tensor(1 + 2j, requires_grad=True)
    unleak.wrap("torch", "jax")(prepare(lambda z: jnp.abs(z) ** 2))(z).backward()
    assert z.grad.item() == pytest.approx(2 + 4j)
    x = torch.arange(4.0, requires_grad=True)
    (unleak.wrap("torch", "jax")(prepare(lambda x: jnp.fft.fft(x)))(x).abs().square().sum() + x.sum()).backward()
    assert x.grad.tolist() == pytest.approx([1, 9, 17, 25])


@jitted_or_not
def test_jax_gets_its_own_complex_gradients(prepare):
    function = unleak.wrap("jax", "torch")(lambda z: z.abs() ** 2)
    assert complex(prepare(jax.grad(function))(jnp.array(1 + 2j))) == pytest.approx(2 - 4j)


def test_lazy_conjugates_and_negations_keep_their_values():
    z, same = torch.tensor([1 + 2j]), unleak.wrap("torch", "jax")(lambda z: z)
    assert (same(z.conj()).item(), same(z.conj().imag).item()) == (1 - 2j, -2)
    assert unleak.wrap("jax", "torch")(torch.conj)(jnp.array([1 + 2j])).item() == 1 - 2j


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_drjits_complex_numbers(target):
    z = dr.llvm.ad.Complex2f([1, 3], [2, 4])
    dr.enable_grad(z)
    dr.backward(dr.sum(unleak.wrap("drjit", target)(lambda z: z * z)(z).imag))
    assert numpy(z.grad).tolist() == [4 + 2j, 8 + 6j]


def test_jax_never_narrows_a_value():
    increment = unleak.wrap("torch", "jax")(lambda x: x + 1)
    assert increment(torch.tensor([2**40 + 5])).item() == 2**40 + 6
    with jax.enable_x64(False):
        assert increment(torch.tensor([-5])).item() == -4
        for dtype in (torch.int64, torch.uint64, torch.float64, torch.complex128):
            with pytest.raises(TypeError, match="jax_enable_x64"):
                increment(torch.tensor([2**40 + 5], dtype=dtype))
        with pytest.raises(TypeError, match="truncate int64 values to int32"):
            unleak.wrap("jax", "torch")(lambda x: x.long() << 40)(jnp.ones(1))


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
LACKS = {"drjit": ("int8", "int16"), "warp": ("complex64", "complex128")}


def extremes(dtype):
    if dtype == "bool":
        return np.array([True, False])
    limits = (np.iinfo if dtype in INTEGERS else np.finfo)(dtype)
    return np.array([limits.min, limits.max, 1], dtype) * (1j if "complex" in dtype else 1)


@directions
def test_every_type_crosses_exactly_or_is_refused(source, target):
    same = unleak.wrap(source, target)(lambda x: x)
    for dtype in DTYPES:
        if dtype.endswith(LACKS.get(source, ())) or (source == "drjit" and "complex" in dtype):
            continue
        values = extremes(dtype)
        if dtype.endswith(LACKS.get(target, ())):
            with pytest.raises((RuntimeError, TypeError), match=f"{dtype} cannot be passed from {source} to {target}"):
                same(array(source, values))
        else:
            np.testing.assert_array_equal(numpy(same(array(source, values))), values, strict=True)


@jitted_or_not
def test_bfloat16_between_torch_and_jax(prepare):
    x = torch.tensor([1, 2], dtype=torch.bfloat16, requires_grad=True)
    unleak.wrap("torch", "jax")(prepare(lambda x: x * x))(x).sum().backward()
    gradient = prepare(jax.grad(unleak.wrap("jax", "torch")(lambda x: x @ x)))(jnp.array([1, 2], jnp.bfloat16))
    assert x.grad.tolist() == gradient.tolist() == [2, 4]


def test_warps_bfloat16_is_not_taken_for_integers():
    x = wp.array([1.0, 2.0], dtype=wp.bfloat16)
    with pytest.raises(TypeError, match="bfloat16 cannot be passed"):
        unleak.wrap("warp", "torch")(lambda x: x * x)(x)
    with pytest.raises(TypeError, match="bfloat16 cannot be passed"):
        unleak.wrap("torch", "warp")(lambda: x)()


@pytest.mark.parametrize("source", ["drjit", "warp", "jax"])
def test_a_named_tuple_of_torch_keeps_its_fields(source):
    function = unleak.wrap(source, "torch")(lambda x: torch.max(x, dim=0, keepdim=True))
    result = (jax.jit(function) if source == "jax" else function)(array(source, X))
    assert isinstance(result, tuple) and (numpy(result.values).item(), numpy(result.indices).item()) == (3, 2)


class Stubborn(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")


class Worded(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


@pytest.mark.parametrize("error", [RuntimeError("a"), FileNotFoundError(2, "b", "c"), Worded(3), Stubborn("d", "e")])
def test_a_drjit_caller_finds_the_error_by_its_type_and_as_the_cause(error):
    def function(x):
        raise error

    with pytest.raises(type(error)) as caught:
        unleak.wrap("drjit", "torch")(function)(array("drjit", X, tracked=True))
    assert (caught.type, str(caught.value), vars(caught.value)) == (type(error), str(error), vars(error))
    assert (caught.value if type(error) is Stubborn else caught.value.__cause__) is error
