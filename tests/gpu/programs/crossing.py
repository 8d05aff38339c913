"""Differentiates x² + y + z through `unleak.wrap`, from PyTorch into another framework and the other way.

On a GPU, PyTorch works on a stream of its own and stalls it before each write, so a reader that does not wait for that
stream gets old numbers. The gradients of y and z equal the seed, which invites a bridge to return one buffer for all
three. The numbers are small integers, new at each step, so every comparison is exact.

It prints the faults that it saw in each direction, as JSON.
"""

import json
import sys

import numpy as np
import torch

import unleak

SIZE = 1 << 18  # large enough for the bridge to share memory where it may
STALL_CYCLES = 20_000_000
device, partner = sys.argv[1:]


def formula(x, y, z):
    return x * x + y + z


if partner == "jax":
    import jax

    jax.config.update("jax_platforms", "cuda,cpu" if device == "cuda" else "cpu")
    in_partner = formula

    def differentiate(function, values, seed):
        result, pullback = jax.vjp(function, *map(jax.numpy.asarray, values))
        return result, pullback(jax.numpy.asarray(seed))

elif partner == "drjit":
    import drjit as dr

    Tensor = (dr.cuda.ad if device == "cuda" else dr.llvm.ad).TensorXf
    in_partner = formula

    def differentiate(function, values, seed):
        inputs = [Tensor(value) for value in values]
        dr.enable_grad(inputs)
        result = function(*inputs)
        dr.backward(dr.sum(result * Tensor(seed)))
        return result, dr.grad(inputs)

else:
    import warp as wp

    wp.config.log_level = wp.LOG_WARNING
    wp.set_device(device)
    Floats = wp.array(dtype=float)

    @wp.kernel
    def kernel(x: Floats, y: Floats, z: Floats, result: Floats):
        i = wp.tid()
        result[i] = x[i] * x[i] + y[i] + z[i]

    def in_partner(x, y, z):
        result = wp.zeros(SIZE, dtype=float, requires_grad=True)
        wp.launch(kernel, SIZE, inputs=[x, y, z], outputs=[result])
        return result

    def differentiate(function, values, seed):
        inputs = [wp.array(value, requires_grad=True) for value in values]
        with wp.Tape() as tape:
            result = function(*inputs)
        tape.backward(grads={result: wp.array(seed)})
        return result, [array.grad for array in inputs]


def late(tensor):
    """A copy that its stream has yet to write."""
    if device == "cuda":
        torch.cuda._sleep(STALL_CYCLES)
    return tensor.clone()


def on_host(array):
    if isinstance(array, torch.Tensor):
        return array.numpy(force=True)
    return array.numpy() if hasattr(array, "numpy") else np.asarray(array)


def equal(arrays, expected):
    return all(np.array_equal(on_host(array), value) for array, value in zip(arrays, expected, strict=True))


into_partner = unleak.wrap(source="torch", target=partner)(in_partner)


@unleak.wrap(source=partner, target="torch")
def into_torch(x, y, z):
    if x.device.type != device:
        faults["into torch"].add("left the device")
    result = late(formula(x, y, z))
    if result.requires_grad:
        result.register_hook(late)
    return result


def from_torch(values, seed):
    *inputs, cotangent = (torch.tensor(value, device=device) for value in (*values, seed))
    inputs = [late(tensor).requires_grad_() for tensor in inputs]
    result = into_partner(*inputs)
    read_at_once = result.detach().clone()
    cotangent = late(cotangent)
    result.backward(cotangent)
    x, y, z = (tensor.grad for tensor in inputs)
    y_at_once = y.clone()
    y.fill_(-1)
    if (z == -1).any() or (cotangent == -1).any():
        faults["from torch"].add("gradients share memory")
    if result.device.type != device:
        faults["from torch"].add("left the device")
    return read_at_once, [x, y_at_once, z]


def check(direction, outcome, values, seed):
    result, gradients = outcome
    expected = [2 * values[0] * seed, seed, seed]
    if not equal([result], [formula(*values)]):
        faults[direction].add("wrong result")
    if not equal(gradients, expected):
        faults[direction].add("wrong gradient")
    elif direction in earlier and not equal(*earlier[direction]):
        faults[direction].add("a later call changed a gradient")
    earlier[direction] = gradients, expected


faults, earlier = {"from torch": set(), "into torch": set()}, {}
random = np.random.default_rng(0)
streams = torch.get_device_module(device)
with streams.stream(streams.Stream()):
    for _ in range(20):
        *values, seed = random.integers(1, 100, (4, SIZE)).astype(np.float32)
        check("from torch", from_torch(values, seed), values, seed)
        check("into torch", differentiate(into_torch, values, seed), values, seed)
print(json.dumps({direction: sorted(found) for direction, found in faults.items()}))
