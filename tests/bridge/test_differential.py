"""Random small programs across every pair of frameworks, against the caller's own result and finite differences.

By default, each direction runs the few programs that have all the traits of 25 random ones between them.
`UNLEAK_TEST_PROGRAMS=2000 pytest tests/bridge/test_differential.py` runs that many instead.
"""

import contextlib
import os
import random
from dataclasses import dataclass

import drjit as dr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import warp as wp
from support.arrays import BRIDGE_MARKS, array, directions, double, numpy
from torch.autograd import forward_ad

import unleak

pytestmark = BRIDGE_MARKS
PROGRAMS = int(os.environ.get("UNLEAK_TEST_PROGRAMS", "0"))
WRITES_IN_PLACE = {"torch", "warp"}
REAL = {"add": lambda m, a, b: a + b, "multiply": lambda m, a, b: a * b, "sine": lambda m, a, b: m.sin(a)}
COMPLEX = {
    "conjugate": lambda m, a, b: m.conj(a),
    "turn": lambda m, a, b: a * (0.6 + 0.8j),
    "imaginary": lambda m, a, b: m.imag(a * (1 + 1j)),
}
MODULES = {"torch": torch, "jax": jnp, "drjit": dr, "numpy": np}


@wp.kernel
def operation_kernel(
    code: int, a: wp.array2d(dtype=wp.Float), b: wp.array2d(dtype=wp.Float), out: wp.array2d(dtype=wp.Float)
):
    i, j = wp.tid()
    if code == 0:
        out[i, j] = a[i, j] + b[i, j]
    elif code == 1:
        out[i, j] = a[i, j] * b[i, j]
    else:
        out[i, j] = wp.sin(a[i, j])


def apply(framework, operation, a, b):
    if framework != "warp":
        return (REAL | COMPLEX)[operation](MODULES[framework], a, b)
    out = wp.zeros(a.shape, dtype=a.dtype, requires_grad=True)
    wp.launch(operation_kernel, a.shape, inputs=[list(REAL).index(operation), a, b], outputs=[out])
    return out


@dataclass
class Program:
    """Values are numbered: the arguments, then one for each operation."""

    dtype: str
    shape: tuple
    tracked: list  # for each of the caller's arrays
    views: list  # for each of them, how it lies in memory
    arguments: list  # the array that each argument is. They may repeat
    edited: int | None  # the argument that is first doubled in place
    operations: list
    results: list
    jitted: bool

    @classmethod
    def draw(cls, rng, source, target):
        has_complex = {source, target} == {"torch", "jax"}
        dtype = rng.choice(["float16", "float32", "float64"] + ["complex64", "complex128"] * has_complex)
        count = rng.randint(1, 3)
        arguments = [0, *(rng.randrange(count) for _ in range(rng.randint(0, 2)))]
        names = list(REAL) + list(COMPLEX) * (has_complex and dtype != "float16")
        operations = []
        for known in range(len(arguments), len(arguments) + rng.randint(1, 4)):
            operations.append((rng.choice(names), known - 1 if operations else 0, rng.randrange(known)))
        last = len(arguments) + len(operations) - 1
        return cls(
            dtype,
            rng.choice([(2, 3), (2, 3), (1, 1), (200, 170)]),
            [True, *(rng.random() < 0.6 for _ in range(count - 1))],
            [rng.choice(["dense", "transposed", "stepped"]) for _ in range(count)],
            arguments,
            rng.randrange(len(arguments)) if rng.random() < 0.3 else None,
            operations,
            [last, *(rng.randint(0, last) for _ in range(rng.randint(0, 2)))],
            rng.random() < 0.5,
        )

    def traits(self):
        """What may send it down another path of the bridge."""
        is_edit_tracked = None if self.edited is None else self.tracked[self.arguments[self.edited]]
        return {
            self.dtype,
            self.shape,
            *self.views,
            *(operation for operation, _, _ in self.operations),
            ("edit", is_edit_tracked),
            ("edit of a large array", self.edited is not None and self.shape[0] > 2),
            ("all tracked", all(self.tracked)),
            ("repeated argument", len(set(self.arguments)) < len(self.arguments)),
            ("repeated result", len(set(self.results)) < len(self.results)),
            ("returned argument", min(self.results) < len(self.arguments)),
            ("jitted", self.jitted),
        }

    def function(self, framework, in_place):
        def run(*values):
            if self.edited is not None:
                old = values[self.edited]
                new = double(framework, old) if in_place else apply(framework, "add", old, old)
                same = self.arguments[self.edited]
                values = [new if index == same else v for index, v in zip(self.arguments, values, strict=True)]
            values = list(values)
            for operation, a, b in self.operations:
                values.append(apply(framework, operation, values[a], values[b]))
            return [values[index] for index in self.results]

        return jax.jit(run) if framework == "jax" and self.jitted else run

    def call(self, function, arrays):
        return function(*(arrays[index] for index in self.arguments))


def noise(rng, shape, dtype):
    values = rng.uniform(-0.5, 0.5, shape)
    return (values + 1j * rng.uniform(-0.5, 0.5, shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def laid_out(source, values, view, tracked):
    if view == "dense" or source not in WRITES_IN_PLACE:
        return array(source, values, tracked)
    base = array(source, np.ascontiguousarray(values.T) if view == "transposed" else values.repeat(2, axis=1))
    if source == "torch":
        return (base.t() if view == "transposed" else base[:, ::2]).requires_grad_(tracked)
    base.requires_grad = tracked
    return base.transpose() if view == "transposed" else base[:, ::2]


def differentiate(source, program, function, values, rng):
    """The results, two sets of seeds with the gradients for each, and the caller's arrays afterwards."""
    arrays = [laid_out(source, *entry) for entry in zip(values, program.views, program.tracked, strict=True)]
    indices = [index for index, wanted in enumerate(program.tracked) if wanted]
    inputs = [arrays[index] for index in indices]
    if source == "jax":
        results, pull = jax.vjp(
            lambda *given: program.call(function, dict(enumerate(arrays)) | dict(zip(indices, given, strict=True))),
            *inputs,
        )
    else:
        with wp.Tape() as tape:
            results = program.call(function, arrays)
    found, rounds = list(map(numpy, results)), []
    for _ in range(2):
        seeds = [noise(rng, result.shape, result.dtype) for result in found]
        given = [array(source, seed.conj() if source == "jax" else seed) for seed in seeds]
        before = list(map(numpy, given))
        if source == "jax":
            gradients = [numpy(gradient).conj() for gradient in pull(given)]
        else:
            gradients = BACKWARD[source](inputs, list(zip(results, given, strict=True)), tape)
        if hasattr(function, "__wrapped__"):  # PyTorch by itself takes the lazy conjugate of a seed as `.grad`
            np.testing.assert_equal(list(map(numpy, given)), before)
        rounds.append((seeds, gradients))
    return found, rounds, list(map(numpy, arrays))


def backward_in_torch(inputs, pairs, _):
    pairs = [(result, seed) for result, seed in pairs if result.requires_grad]
    for _ in range(2):  # the second adds to the first in place
        torch.autograd.backward(*zip(*pairs, strict=True), retain_graph=True)
    gradients = [numpy(torch.zeros_like(x) if x.grad is None else x.grad / 2) for x in inputs]
    for x in inputs:
        x.grad = None
    return gradients


def backward_in_drjit(inputs, pairs, _):
    dr.clear_grad(inputs)
    for result, seed in pairs:
        if dr.grad_enabled(result):
            dr.accum_grad(result, seed)
            dr.enqueue(dr.ADMode.Backward, result)
    dr.traverse(dr.ADMode.Backward, flags=dr.ADFlag.ClearVertices)
    return [numpy(x.grad) for x in inputs]


def backward_in_warp(inputs, pairs, tape):
    tape.zero()
    for x in inputs:
        x.grad.zero_()
    for result, seed in pairs:
        if result.requires_grad:
            np.asarray(result.grad)[...] += seed.numpy()
    tape.backward()
    return [numpy(x.grad) for x in inputs]


BACKWARD = {"torch": backward_in_torch, "drjit": backward_in_drjit, "warp": backward_in_warp}


def finite_differences(program, values, directions):
    """Of the results, along one direction for each tracked array."""
    reference, step = program.function("numpy", in_place=False), 1e-6
    moved = iter(directions)
    shifts = [
        next(moved).astype(np.result_type(v, np.float64)) if t else np.zeros(1)
        for v, t in zip(values, program.tracked, strict=True)
    ]
    ahead, behind = (
        program.call(reference, [v + sign * step * shift for v, shift in zip(values, shifts, strict=True)])
        for sign in (1, -1)
    )
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def tangents(source, program, function, values, directions):
    moved = iter(directions)
    if source == "torch":
        with forward_ad.dual_level():
            arrays = [
                forward_ad.make_dual(torch.tensor(v), torch.tensor(next(moved))) if wanted else torch.tensor(v)
                for v, wanted in zip(values, program.tracked, strict=True)
            ]
            duals = map(forward_ad.unpack_dual, program.call(function, arrays))
            return [numpy(0 * dual.primal if dual.tangent is None else dual.tangent) for dual in duals]
    arrays = [array(source, v, wanted) for v, wanted in zip(values, program.tracked, strict=True)]
    results = program.call(function, arrays)
    for x in filter(dr.grad_enabled, arrays):
        x.grad = array(source, next(moved))
        dr.enqueue(dr.ADMode.Forward, x)
    dr.traverse(dr.ADMode.Forward)
    return [numpy(result.grad) for result in results]


def assert_close(ours, theirs, dtype):
    tolerance = {"float16": 3e-2, "float32": 1e-4, "complex64": 1e-4}.get(dtype, 1e-7)
    for first, second in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(first, second, rtol=tolerance, atol=tolerance)


def refuses_the_edit(source, target, program):
    if program.edited is None:
        return False
    is_tracked = program.tracked[program.arguments[program.edited]]
    return target == "warp" or ({source, target} == WRITES_IN_PLACE and is_tracked)


def check(source, target, program, seed):
    bridged = unleak.wrap(source, target)(program.function(target, in_place=True))
    native = program.function(source, in_place=False)
    for call in range(3):  # the first call gets copies, and later ones may share
        rng = np.random.default_rng([seed, call])
        values = [noise(rng, program.shape, program.dtype) for _ in program.tracked]
        if refuses_the_edit(source, target, program):
            with pytest.raises(RuntimeError, match="wrote to"):
                differentiate(source, program, bridged, values, rng)
            continue
        results, rounds, after = differentiate(source, program, bridged, values, np.random.default_rng(seed))
        expected, native_rounds, _ = differentiate(source, program, native, values, np.random.default_rng(seed))
        assert [result.dtype for result in results] == [result.dtype for result in expected]
        assert_close(results, expected, program.dtype)
        written = (
            program.arguments[program.edited]
            if program.edited is not None and {source, target} == WRITES_IN_PLACE
            else None
        )
        np.testing.assert_equal(after, [2 * v if index == written else v for index, v in enumerate(values)])

        directions = [noise(rng, program.shape, program.dtype) for wanted in program.tracked if wanted]
        slopes = finite_differences(program, values, directions)
        for (seeds, gradients), (_, native_gradients) in zip(rounds, native_rounds, strict=True):
            assert_close(gradients, native_gradients, program.dtype)
            # Every operation works element by element, so each element is a test of its own.
            ours = sum((g.conj() * d).real for g, d in zip(gradients, directions, strict=True))
            assert_close([ours], [sum((s.conj() * d).real for s, d in zip(seeds, slopes, strict=True))], program.dtype)
        if source in ("torch", "drjit") and target != "warp":
            assert_close(tangents(source, program, bridged, values, directions), slopes, program.dtype)
    if source in ("torch", "jax") and not refuses_the_edit(source, target, program):
        with pytest.raises(RuntimeError, match="first derivatives only"):
            second_derivative(source, program, bridged, values)


def second_derivative(source, program, function, values):
    first, *others = (array(source, v, tracked=index == 0) for index, v in enumerate(values))

    def loss(x):
        return program.call(function, [x, *others])[0].real.sum()

    if source == "jax":
        return jax.grad(lambda x: jax.grad(loss)(x).real.sum())(first)
    (gradient,) = torch.autograd.grad(loss(first), first, create_graph=True)
    return torch.autograd.grad(gradient.real.sum(), first, allow_unused=True)


@contextlib.contextmanager
def naming(program):
    try:
        yield
    except BaseException as error:
        error.add_note(repr(program))
        raise


def covering(programs):
    """A few of the programs, by seed, that have every trait of them all."""
    missing, chosen = set().union(*(program.traits() for program in programs.values())), {}
    while missing:
        seed = max(programs, key=lambda seed: len(programs[seed].traits() & missing))
        chosen[seed] = programs[seed]
        missing -= programs[seed].traits()
    return chosen


@directions
@pytest.mark.timeout(240 + 2 * PROGRAMS)
def test_random_programs(source, target):
    seeds = range(PROGRAMS or 25)
    programs = {seed: Program.draw(random.Random(f"{source} {target} {seed}"), source, target) for seed in seeds}
    for seed, program in (programs if PROGRAMS else covering(programs)).items():
        with naming(program):
            check(source, target, program, seed)
