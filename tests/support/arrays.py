"""Arrays, functions and gradients in each of the four frameworks."""

import itertools
import threading
import weakref

import drjit as dr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import warp as wp
from conftest import needs_llvm

BRIDGE_MARKS = [needs_llvm, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]
jax.config.update("jax_enable_x64", True)
wp.config.log_level = wp.LOG_WARNING
wp.set_device("cpu")

FRAMEWORKS = ("torch", "drjit", "warp", "jax")
directions = pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FRAMEWORKS, 2)))
X, Y, SEED = np.array([1.0, 2.0, 3.0]), np.array([4.0, 5.0, 6.0]), np.array([1.0, 10.0, 100.0])


@wp.kernel
def product_kernel(x: wp.array(dtype=wp.Float), y: wp.array(dtype=wp.Float), out: wp.array(dtype=wp.Float)):
    i = wp.tid()
    out[i] = x[i] * x[i] * y[i]


def warp_product(x, y, requires_grad=True):
    out = wp.zeros(x.size, dtype=x.dtype, requires_grad=requires_grad)
    wp.launch(product_kernel, x.size, inputs=[x.flatten(), y.flatten()], outputs=[out])
    return out.reshape(x.shape)


def product(target):
    """x² y, written in the target."""
    return warp_product if target == "warp" else lambda x, y: x * x * y


def array(framework, values, tracked=False):
    if framework == "torch":
        return torch.tensor(values, requires_grad=tracked)
    if framework == "warp":
        return wp.array(values, requires_grad=tracked)
    if framework == "jax":
        return jnp.asarray(values)
    made = dr.detail.import_tensor(np.array(values), True)
    dr.set_grad_enabled(made, tracked)
    return made


def numpy(value):
    return np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)


def settle():
    """Wait until Dr.Jit has let go of the memory that it has finished with. A thread of its own does that, in order."""
    dr.sync_thread()
    last, released = np.ones(16), threading.Event()
    weakref.finalize(last, released.set)
    dr.detail.import_tensor(last, True)
    del last
    assert released.wait(200)


def pullback(source, function, *values):
    """The result, and a function from a seed to the gradients that can be called more than once."""
    inputs = [array(source, value, tracked=True) if type(value) is np.ndarray else value for value in values]
    if source == "jax":
        result, pull = jax.vjp(function, *inputs)
        return result, lambda seed, retain=False: list(map(numpy, pull(jnp.asarray(seed))))
    with wp.Tape() as tape:
        result = function(*inputs)

    def pull(seed, retain=False):
        if source == "torch":
            return list(map(numpy, torch.autograd.grad(result, inputs, torch.tensor(seed), retain_graph=retain)))
        if source == "warp":
            tape.zero()
            tape.backward(grads={result: wp.array(seed)})
            return [numpy(value.grad) for value in inputs]
        dr.clear_grad(inputs)
        dr.set_grad(result, array(source, seed))
        dr.enqueue(dr.ADMode.Backward, result)
        dr.traverse(dr.ADMode.Backward, flags=dr.ADFlag.ClearVertices if retain else dr.ADFlag.Default)
        return [numpy(value.grad) for value in inputs]

    return result, pull


@wp.kernel
def double_kernel(x: wp.array(dtype=wp.Float)):
    i = wp.tid()
    x[i] = x[i] + x[i]


def double(framework, x):
    """In place, as far as the framework has such a thing."""
    if framework == "warp":
        wp.launch(double_kernel, x.size, inputs=[x.flatten()])
    elif framework == "drjit":
        dr.scatter(x.array, 2 * x.array, dr.arange(dr.llvm.ad.UInt32, len(x.array)))
    else:
        x *= 2
    return x
