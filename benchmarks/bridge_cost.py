"""`unleak.wrap` beside what people use today, for y = x * x, in interleaved rounds of process CPU time."""

import random
import statistics
import time

import drjit as dr
import jax
import jax.numpy as jnp
import torch
import warp as wp

import unleak

torch.set_num_threads(1)
dr.set_thread_count(1)
jax.config.update("jax_cpu_enable_async_dispatch", False)
wp.config.log_level = wp.LOG_WARNING
wp.init()
wp.set_device("cpu")


def square(x):
    return x * x


@wp.kernel
def square_kernel(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    y[wp.tid()] = x[wp.tid()] * x[wp.tid()]


def warp_square(x):
    y = wp.empty(x.shape, dtype=float, requires_grad=True)
    wp.launch(square_kernel, x.size, inputs=[x], outputs=[y])
    return y


jitted_square = jax.jit(square)


class ByHandWarp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = wp.from_torch(x.detach(), requires_grad=True)
        with wp.Tape() as ctx.tape:
            ctx.y = warp_square(ctx.x)
        return wp.to_torch(ctx.y, requires_grad=False)

    @staticmethod
    def backward(ctx, grad):
        ctx.tape.backward(grads={ctx.y: wp.from_torch(grad)})
        return wp.to_torch(ctx.x.grad)


class ByHandJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, ctx.pullback = jax.vjp(jitted_square, jnp.from_dlpack(x.detach()))
        return torch.from_dlpack(y)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_dlpack(ctx.pullback(jnp.from_dlpack(grad))[0])


def from_torch(function, size):
    x, seed = torch.rand(size, requires_grad=True), torch.ones(size)
    return lambda: torch.autograd.grad(function(x), x, seed)


def from_drjit(function, size):
    values, seed = (dr.llvm.ad.TensorXf(torch.rand(size)) for _ in range(2))

    def step():
        x = dr.detach(values)
        dr.enable_grad(x)
        y = function(x)
        dr.set_grad(y, seed)
        dr.eval(dr.backward_to(x))
        dr.sync_thread()

    return step


def untracked_from_drjit(function, size):
    x = dr.llvm.ad.TensorXf(torch.rand(size))
    dr.enable_grad(x)

    def step():
        with dr.suspend_grad():
            function(x)

    return step


def untracked_from_torch(function, size):
    x = torch.rand(size, requires_grad=True)

    def step():
        with torch.no_grad():
            function(x)

    return step


CASES = [
    ("drjit", "torch", "", square, from_drjit, dr.wrap("drjit", "torch")(square)),
    ("drjit", "torch", ", untracked", square, untracked_from_drjit, dr.wrap("drjit", "torch")(square)),
    ("torch", "drjit", "", square, from_torch, dr.wrap("torch", "drjit")(square)),
    ("torch", "drjit", ", untracked", square, untracked_from_torch, dr.wrap("torch", "drjit")(square)),
    ("drjit", "jax", "", jitted_square, from_drjit, dr.wrap("drjit", "jax")(jitted_square)),
    ("torch", "warp", "", warp_square, from_torch, ByHandWarp.apply),
    ("torch", "jax", "", jitted_square, from_torch, ByHandJax.apply),
]


def seconds(step, calls):
    started = time.process_time()
    for _ in range(calls):
        step()
    return (time.process_time() - started) / calls


for size, rounds, calls in ((16, 21, 60), (4_000_000, 21, 2)):
    for source, target, label, function, driver, peer in CASES:
        steps = [driver(unleak.wrap(source, target)(function), size), driver(peer, size)]
        times = [[], []]
        for _ in range(rounds + 1):
            for index in random.sample(range(2), 2):
                times[index].append(seconds(steps[index], calls))
        ours, theirs = (1e6 * statistics.median(found[1:]) for found in times)
        name = f"{source} to {target}{label}"
        print(f"{size:>9,} {name:26} {ours:8,.0f} us, peer {theirs:8,.0f} us, {ours / theirs:.2f}x", flush=True)
