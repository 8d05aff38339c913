"""What `unleak.autograd.Function` adds to a call, beside `torch.autograd.Function` in one interleaved run.

python benchmarks/function_cost.py [--calls N] [--rounds N] [--setup-context]

A call is one forward and one backward. Calls are chained, so that starting the engine does not drown the difference.
"""

import argparse
import gc
import random
import statistics
import time
from typing import Any

import torch

import unleak.autograd


def define_scale(base: Any, with_setup_context: bool) -> Any:
    class Scale(base):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
            return grad * ctx.factor, None

    class ScaleWithSetup(Scale):
        @staticmethod
        def forward(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
            return x * factor

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            ctx.factor = inputs[1]

    return ScaleWithSetup if with_setup_context else Scale


def microseconds_per_call(function: Any, calls: int) -> float:
    value, factor = torch.ones((), requires_grad=True), torch.ones(())
    start = time.process_time()
    for _ in range(calls):
        value = function.apply(value, factor)
    value.backward()
    del value  # the plain Function pays for dropping its state here
    return (time.process_time() - start) / calls * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=200, help="calls in one chain")
    parser.add_argument("--rounds", type=int, default=300, help="chains timed for each base class")
    parser.add_argument("--setup-context", action="store_true", help="time a Function that has setup_context")
    options = parser.parse_args()

    torch.set_num_threads(1)
    gc.freeze()  # a full collection of PyTorch's own objects would land on one side at random
    bases = {"torch": torch.autograd.Function, "unleak": unleak.autograd.Function}
    functions = {name: define_scale(base, options.setup_context) for name, base in bases.items()}
    for function in functions.values():
        microseconds_per_call(function, options.calls)

    timings: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(options.rounds):
        for name in random.sample(list(functions), len(functions)):
            timings[name].append(microseconds_per_call(functions[name], options.calls))

    for name, samples in timings.items():
        print(f"{name:7}{statistics.median(samples):6.2f} us per call")
    added = [ours - plain for ours, plain in zip(timings["unleak"], timings["torch"], strict=True)]
    lower, median, upper = statistics.quantiles(added)
    print(f"added  {median:6.2f} us per call (quartiles {lower:.2f} to {upper:.2f})")


if __name__ == "__main__":
    main()
