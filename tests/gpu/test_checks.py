"""The checks of docs/gpu.md. They use only unleak's public surface, and no fixture from outside this file."""

import contextlib
import json
import re

import psutil
import pytest
from gpu import harness

MIB, GIB = 1 << 20, 1 << 30
VALIDATION_RATE = 256 * (784 + 512 + 10) * 4  # the images, the activations and the log-probabilities


@pytest.fixture(params=["cpu", "cuda"])
def bench(request, tmp_path):
    if request.param == "cuda" and not harness.has_gpu():
        pytest.skip("no GPU")
    with contextlib.closing(harness.Bench(request.param, tmp_path)) as bench:
        yield bench


def assert_unharmed(watched, plain):
    assert plain.status == 0, "the program fails without unleak"
    assert plain.stdout and watched.stdout == plain.stdout
    assert watched.report["ending"] == ""
    assert watched.status == (3 if watched.report["verdict"] == "leak" else 0)


def assert_clean(watched):
    assert (watched.report["verdict"], watched.report["limits"]) == ("clean", [])


def run_healthy(bench, program, *arguments):
    plain = bench.start("plain", program, *arguments, watched=False)
    watched = bench.start("watched", program, *arguments, watched=True)
    bench.wait(plain, watched)
    assert_unharmed(watched, plain)
    return watched


def run_twins(bench, program, *arguments):
    """The leaky run, once its healthy twin has proved clean. Both print the same, so one plain run serves both."""
    plain = bench.start("plain", program, "leaky", *arguments, watched=False)
    leaky = bench.start("leaky", program, "leaky", *arguments, watched=True)
    healthy = bench.start("healthy", program, "healthy", *arguments, watched=True)
    bench.wait(plain, leaky, healthy)
    assert_unharmed(leaky, plain)
    assert_unharmed(healthy, plain)
    assert_clean(healthy)
    return leaky


def the_finding(run):
    findings = [finding for finding in run.report["findings"] if finding["severity"] != "note"]
    assert len(findings) == 1, f"the verdict is {run.report['verdict']}"
    return findings[0]


def assert_found(run, verdict, kind, device, rate):
    finding = the_finding(run)
    assert (run.report["verdict"], finding["kind"]) == (verdict, kind)
    assert finding["devices"].get(device) == pytest.approx(rate, rel=0.1), finding["devices"]
    assert finding["bytes_per_step"] == pytest.approx(rate, rel=0.1)
    if kind != "native-growth":
        program = harness.PROGRAMS / finding["blame"]["file"].rpartition("/")[2]
        assert program.read_text().splitlines()[finding["blame"]["line"] - 1].endswith("# the leak"), finding["blame"]
    assert run.report["steps_left"] is None or run.report["runs_out_on"] == device, "the time left is another device's"


def assert_proved(run):
    finding = the_finding(run)
    assert run.report["limits"] == []
    assert finding["proved_bytes"] == pytest.approx(finding["bytes_per_step"] * finding["proved_step"], rel=0.25), (
        finding["proof"]
    )


def assert_proved_or_declined(bench, run):
    """Some memory is freed only through the driver, which a copy must not call. unleak may then say that it has no
    proof. It may not cast doubt on a right answer, nor lose a copy in trying."""
    if bench.on_gpu and the_finding(run)["proved_bytes"] is None:
        said = " ".join([the_finding(run)["proof"], *run.report["limits"]]).strip()
        assert said, "no proof, and no word of it"
        assert not re.search(r"\b(hung|died)\b", said)
    else:
        assert_proved(run)


def test_01_the_readmes_example(bench):
    bench.needs("torch")
    leaky = run_twins(bench, "validation.py")
    assert_found(leaky, "leak", "kept-graph", bench.reported_device, VALIDATION_RATE)
    assert leaky.report["steps_left"] > 0
    assert_proved(leaky)


def test_02_healthy_training_is_clean_and_keeps_every_bit(bench):
    bench.needs("torch")
    watched = run_healthy(bench, "training.py")
    assert_clean(watched)
    losses = [float.fromhex(line) for line in watched.stdout.split()]
    assert len(losses) == 100 and losses[-1] < losses[0] / 2


def test_03_a_leak_that_only_the_allocator_shows(bench):
    bench.needs("torch")
    assert_found(run_twins(bench, "raw_blocks.py"), "leak", "native-growth", bench.reported_device, MIB)


def test_04_a_thread_in_a_memory_pool_does_not_deadlock(bench):
    bench.needs("torch")
    watched = run_healthy(bench, "memory_pool.py")
    assert watched.stdout == "30 allocations\n"
    assert watched.report["verdict"] == "clean"


def test_05_pinned_batches_from_workers(bench):
    bench.needs("torch")
    leaky = run_twins(bench, "pinned_batches.py")
    assert_found(leaky, "leak", "pinned-base", "cpu", MIB)
    assert_proved_or_declined(bench, leaky)


def test_06_a_kept_tensor_marked_by_record_stream(bench):
    bench.needs("torch")
    leaky = run_twins(bench, "side_stream.py")
    assert_found(leaky, "growth", "stored-data", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


@pytest.mark.parametrize("bench", ["cuda"], indirect=True)  # on the CPU it would be the first check over again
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
    if allocator == "expandable":  # freeing only returns a block to PyTorch's cache
        assert_proved(leaky)
    else:
        assert_proved_or_declined(bench, leaky)


def test_08_snapshots_around_graph_capture(bench):
    bench.needs("torch")
    begin, end = 4, 10  # among the first steps, where snapshots are densest
    leaky = run_twins(bench, "graph_capture.py", begin, end)
    assert_found(leaky, "leak", "kept-graph", bench.reported_device, MIB)
    steps = [step for step, _ in the_finding(leaky)["history"]]
    assert min(steps) < begin and any(begin < step < end for step in steps) and end < max(steps), steps
    assert_proved_or_declined(bench, leaky)


def test_09_jax_arrays(bench):
    bench.needs("jax")
    leaky = run_twins(bench, "jax_states.py")
    assert_found(leaky, "growth", "stored-data", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


def test_10_a_warp_tape(bench):
    bench.needs("warp")
    leaky = run_twins(bench, "warp_tape.py")
    assert_found(leaky, "leak", "kept-tape", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


def test_10_a_drjit_bridge(bench):
    bench.needs("drjit", "torch")
    leaky = run_twins(bench, "drjit_scores.py")
    assert_found(leaky, "leak", "kept-graph", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


@pytest.mark.parametrize("partner", ["warp", "drjit", "jax"])
def test_10_wrap(bench, partner):
    bench.needs(partner, "torch")
    watched = run_healthy(bench, "crossing.py", partner)
    assert json.loads(watched.stdout) == {"from torch": [], "into torch": []}
    assert_clean(watched)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_11_one_rank(bench, wrapper):
    bench.needs("torch")
    leaky = run_twins(bench, "one_rank.py", wrapper)
    assert_found(leaky, "growth", "stored-data", bench.reported_device, MIB)
    assert_proved_or_declined(bench, leaky)


def test_12_a_snapshot_does_not_copy_pinned_memory(bench, record_property):
    """The pause is only recorded. What would make it long is asserted: a second process with those pages to itself."""
    bench.needs("torch")
    size = 16 * GIB if bench.on_gpu else GIB // 2
    if bench.on_gpu and psutil.virtual_memory().available < 3 * size:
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
    if bench.on_gpu:
        assert peak["bytes"] == pytest.approx(int(plain.stdout.split()[-1]), rel=0.02)
