"""The checks of docs/gpu.md that are about kinds of programs. They use only unleak's public surface."""

import contextlib
import json
import re

import psutil
import pytest
from gpu import harness
from gpu.expected import (
    GIB,
    MIB,
    assert_clean,
    assert_found,
    assert_proved,
    assert_proved_or_declined,
    assert_unharmed,
    run_healthy,
    run_twins,
    the_finding,
)
from gpu.harness import on_cpu_too

VALIDATION_RATE = 256 * (784 + 512 + 10) * 4  # the images, the activations and the log-probabilities


def test_01_the_readmes_example(bench):
    bench.needs("torch")
    leaky = run_twins(bench, "validation.py")
    assert_found(leaky, "leak", "kept-graph", bench.reported_device, VALIDATION_RATE)
    assert leaky.report["steps_left"] > 0
    assert_proved(leaky)


@on_cpu_too
def test_02_healthy_training_is_clean_and_keeps_every_bit(bench):
    bench.needs("torch")
    watched = run_healthy(bench, "training.py")
    assert_clean(watched)
    losses = [float.fromhex(line) for line in watched.stdout.split()]
    assert len(losses) == 100 and (harness.IS_STAND_IN or losses[-1] < losses[0] / 2)


def test_03_a_leak_that_only_the_allocator_shows(bench):
    bench.needs("torch")
    assert_found(run_twins(bench, "raw_blocks.py"), "leak", "native-growth", bench.reported_device, MIB)


def test_04_a_thread_in_a_memory_pool_does_not_deadlock(bench):
    bench.needs("torch")
    watched = run_healthy(bench, "memory_pool.py")
    assert watched.stdout == "30 allocations\n"
    assert_clean(watched)


def test_05_pinned_batches_from_workers(bench):
    bench.needs("torch")
    leaky = run_twins(bench, "pinned_batches.py")
    assert_found(leaky, "leak", "pinned-base", "cpu", MIB)
    assert_proved(leaky)


def test_06_a_kept_tensor_marked_by_record_stream(bench):
    bench.needs("torch")
    leaky = run_twins(bench, "side_stream.py")
    assert_found(leaky, "growth", "stored-data", bench.reported_device, MIB)
    assert_proved(leaky)


@pytest.mark.parametrize(
    ("setting", "allocator"),
    [("backend:cudaMallocAsync", "cudaMallocAsync"), ("expandable_segments:True", "expandable")],
    ids=["async", "expandable"],
)
def test_07_other_allocators(bench, setting, allocator):
    bench.needs("torch")
    bench.variables["PYTORCH_CUDA_ALLOC_CONF"] = setting
    leaky = run_twins(bench, "validation.py")
    assert leaky.stdout.splitlines()[-1] == allocator, "the setting had no effect"
    assert_found(leaky, "leak", "kept-graph", bench.reported_device, VALIDATION_RATE)
    assert_proved(leaky)


def test_08_snapshots_around_graph_capture(bench):
    bench.needs("torch")
    begin, end = 4, 10  # among the first steps, where snapshots are densest
    leaky = run_twins(bench, "graph_capture.py", begin, end)
    assert_found(leaky, "leak", "kept-graph", bench.reported_device, MIB)
    steps = [step for step, _ in the_finding(leaky)["history"]]
    assert min(steps) < begin and any(begin < step < end for step in steps) and end < max(steps), steps
    assert_proved(leaky)


@on_cpu_too
def test_09_jax_arrays(bench):
    bench.needs("jax")
    leaky = run_twins(bench, "jax_states.py")
    assert_found(leaky, "growth", "stored-data", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


@on_cpu_too
def test_10_a_warp_tape(bench):
    bench.needs("warp")
    leaky = run_twins(bench, "warp_tape.py")
    assert_found(leaky, "leak", "kept-tape", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


@on_cpu_too
def test_10_a_drjit_bridge(bench):
    bench.needs("drjit", "torch")
    leaky = run_twins(bench, "drjit_scores.py")
    assert_found(leaky, "leak", "kept-graph", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


@pytest.mark.parametrize("partner", ["warp", "drjit", "jax"])
@on_cpu_too
def test_10_wrap(bench, partner):
    bench.needs(partner, "torch")
    watched = run_healthy(bench, "crossing.py", partner)
    assert json.loads(watched.stdout) == {"from torch": [], "into torch": []}
    assert_clean(watched)


@on_cpu_too
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_11_one_rank(bench, wrapper):
    bench.needs("torch")
    leaky = run_twins(bench, "one_rank.py", wrapper)
    assert_found(leaky, "growth", "stored-data", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


def test_12_a_snapshot_does_not_copy_pinned_memory(bench, record_property):
    """The pause is only recorded. What would make it long is asserted: a second process with those pages to itself."""
    bench.needs("torch")
    size = GIB // 2 if harness.IS_STAND_IN else 16 * GIB
    if not harness.IS_STAND_IN and psutil.virtual_memory().available < 3 * size:
        pytest.skip(f"needs {3 * size // GIB} GiB of free host memory")
    owners = []  # for each moment at which a snapshot was seen, how many processes had that much of their own

    def weigh():
        own = []
        with contextlib.suppress(psutil.Error):
            for process in reversed(psutil.Process(watched.process.pid).children(recursive=True)):  # snapshots first
                with contextlib.suppress(psutil.Error):  # they end at any moment
                    if process.memory_info().rss > 100 * MIB:  # only what has PyTorch in it is that large
                        own.append(process.memory_full_info().uss)
        if len(own) > 1:
            owners.append(sum(nbytes > 0.9 * size for nbytes in own))

    plain = bench.start("plain", "pinned_ballast.py", size, watched=False)
    bench.wait(plain)  # one at a time, so that neither slows the other
    watched = bench.start("watched", "pinned_ballast.py", size, watched=True)
    bench.wait(watched, meanwhile=weigh)
    assert_unharmed(watched, plain)
    for run in (plain, watched):
        record_property(f"longest step, {run.name}", re.search(r"longest step: (.*)", run.stderr)[1])
    assert_clean(watched)
    assert owners, "no snapshot was seen"
    assert max(owners) <= 1


def test_13_peak(bench):
    bench.needs("torch")
    plain = bench.start("plain", "peak.py", "keeps", watched=False)
    keeps, drops = (bench.start(way, "peak.py", way, watched=True, subcommand="peak") for way in ("keeps", "drops"))
    bench.wait(plain, keeps, drops)
    assert (plain.status, keeps.status, drops.status) == (0, 0, 0)
    assert keeps.stdout and keeps.stdout == drops.stdout and plain.stdout.startswith(keeps.stdout)
    peak, (finding,) = keeps.report["peak"], keeps.report["findings"]
    assert (peak["device"], peak["phase"], finding["kind"]) == (bench.reported_device, "backward", "dead-variable")
    assert finding["saving"] == pytest.approx(peak["bytes"] - drops.report["peak"]["bytes"], rel=0.1)
    assert finding["saving"] == pytest.approx(16 * MIB, rel=0.1) and drops.report["findings"] == []
    assert peak["bytes"] == pytest.approx(int(plain.stdout.split()[-1]), rel=0.01)
