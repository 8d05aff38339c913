"""The checks of docs/gpu.md that are about a GPU's account: each row is judged, and none hides another."""

import re
from collections import Counter

import pytest
from gpu import harness
from gpu.expected import (
    MIB,
    assert_clean,
    assert_found,
    assert_proved,
    blamed_source,
    limits,
    run_healthy,
    run_twins,
    the_finding,
)


@pytest.fixture(autouse=True)
def pytorch(bench):
    bench.needs("torch")


def run_alone(bench, program, *arguments, name="watched", **options):
    """With the card to itself, so that the driver's figures are its own also in a container."""
    bench.wait(run := bench.start(name, program, *arguments, watched=True, **options))
    return run


@pytest.mark.parametrize("setting", ["", "expandable_segments:True"], ids=["plain", "expandable"])
def test_the_counters_are_read_without_the_allocators_lock(bench, setting):
    bench.variables |= {"PYTORCH_CUDA_ALLOC_CONF": setting} if setting else {}
    bench.wait(run := bench.start("plain", "counters.py", watched=False))
    assert run.stdout == "equal\n"


def test_counters_that_cannot_be_read_leave_the_rest_working(bench):
    leaky, healthy = (run_alone(bench, "own_allocator.py", way, name=way) for way in ("leaky", "healthy"))
    finding = the_finding(leaky)
    assert (finding["kind"], finding["devices"]["cuda:0"]) == ("kept-graph", pytest.approx(2 * MIB, rel=0.01))
    assert finding["proved_bytes"] > 50 * MIB and healthy.report["verdict"] == "clean"
    assert ["counters of GPU memory could not be read" in limit for limit in limits(leaky)] == [True]


def test_a_leak_outside_the_allocator(bench):
    leaky, healthy = (run_alone(bench, "driver_blocks.py", way, name=way) for way in ("leaky", "healthy"))
    assert_found(leaky, "leak", "driver-growth", "cuda:0", 8 * MIB)
    assert "must not call" in limits(leaky)[0]
    assert_clean(healthy)
    for run, rate in ((leaky, 8 * MIB), (healthy, 0)):
        rates = {each["measure"]: each["bytes_per_step"] for each in run.report["watched"][0]["devices"]}
        assert rates == {"allocated": 0, "reserved": 0, "driver": pytest.approx(rate, rel=0.05)}


def test_a_leak_outside_the_allocator_that_begins_late(bench):
    assert_found(run_alone(bench, "driver_blocks.py", "leaky", 1000), "leak", "driver-growth", "cuda:0", 8 * MIB)


@pytest.mark.parametrize("others", [0, 100])
def test_a_driver_that_lists_the_pids_of_another_namespace(bench, others):
    harness.needs_stand_in()
    bench.variables |= {"STAND_IN_HIDE_PID": "1", "STAND_IN_OTHERS_MIB": str(others)}
    run = run_alone(bench, "driver_blocks.py", "leaky")
    if others:
        assert run.report["findings"] == [] and "does not say which is this one" in limits(run)[0]
    else:
        assert_found(run, "leak", "driver-growth", "cuda:0", 8 * MIB)


def test_without_nvml_the_whole_card_is_judged_and_the_report_says_so(bench):
    harness.needs_stand_in()
    bench.variables["STAND_IN_NO_NVML"] = "1"
    leaky = run_twins(bench, "driver_blocks.py")
    assert_found(leaky, "leak", "driver-growth", "cuda:0", 8 * MIB)
    assert "whole card" in the_finding(leaky)["explanation"]


def test_leaks_on_the_host_and_on_the_device_are_all_found(bench):
    leaky = run_twins(bench, "four_leaks.py")
    found = {
        blamed_source(finding).partition("# ")[2].partition(",")[0]: (finding["kind"], finding["devices"])
        for finding in leaky.report["findings"]
    }

    def rates(on_host, on_device=0):
        return pytest.approx({"cpu": on_host} | ({"cuda:0": on_device} if on_device else {}), rel=0.05, abs=2_000)

    assert found == {
        "held on the device": ("stored-data", rates(0, 11_600_000)),
        "held on the host": ("stored-data", rates(2 * MIB)),
        "unheld on the device": ("native-growth", rates(0, MIB // 4)),
        "unheld on the host": ("native-growth", rates(3 * MIB)),
    }
    assert "per step on the host and 262.1 kB on cuda:0" in " ".join(leaky.stderr.split())


def test_a_proof_frees_no_event(bench):
    leaky = run_twins(bench, "timed_steps.py")
    assert_found(leaky, "leak", "kept-graph", "cuda:0", MIB)
    assert_proved(leaky)


@pytest.mark.parametrize("is_hidden", [0, 1], ids=["inherited", "not inherited"])
def test_the_rounding_of_pinned_blocks_is_no_second_leak(bench, is_hidden):
    if is_hidden:
        harness.needs_stand_in()
    bench.variables["STAND_IN_HIDE_PINNED"] = str(is_hidden)
    leaky = run_twins(bench, "offloaded.py")
    assert_found(leaky, "growth", "stored-data", "cpu", 2 * MIB)
    assert_proved(leaky)


def test_pinned_batches_that_go_back_to_pytorchs_cache_are_no_leak(bench):
    leaky = run_twins(bench, "staged_batches.py")
    assert_found(leaky, "leak", "native-growth", "cpu", MIB)


def test_a_new_stream_at_every_step(bench):
    finding = the_finding(leaky := run_twins(bench, "new_streams.py"))
    assert (finding["kind"], blamed_source(finding)) == ("native-growth", "stream = torch.cuda.Stream()  # the leak")
    assert finding["devices"]["cuda:0"] > MIB and "unleak native" not in leaky.stderr


@pytest.mark.parametrize("input_size", [0, 1 << 18], ids=["alone", "beside kept inputs"])
def test_the_private_pools_of_ever_more_graphs(bench, input_size):
    pools, *others = run_twins(bench, "new_graphs.py", input_size).report["findings"]
    assert (pools["severity"], pools["kind"]) == ("leak", "allocator-cache") and "leak" in blamed_source(pools)
    assert pools["devices"]["cuda:0"] == pytest.approx(12 * MIB, rel=0.1)
    assert [finding["proof"] for finding in others if "cannot see" in finding["proof"]] == []


def test_growing_fragments_are_found_before_memory_runs_out(bench):
    finding = the_finding(leaky := run_twins(bench, "fragments.py", 25, 1))
    assert (finding["kind"], finding["chain"][0]["via"]) == ("fragmentation", "recent")
    assert blamed_source(finding).endswith("# the leak") and "expandable_segments" in finding["fix"]
    assert finding["devices"]["cuda:0"] == pytest.approx(20 * MIB, rel=0.25) and leaky.report["out_of_memory"] is None


@pytest.mark.parametrize(("seed", "steps"), [(0, 14), (1, 60)])
def test_batches_of_varying_length_are_clean(bench, seed, steps):
    assert_clean(run_healthy(bench, "varying_lengths.py", seed, steps))


@pytest.mark.parametrize("way", ["pool", "share"])
def test_the_time_left_is_that_of_the_room_which_the_process_has(bench, way):
    run = run_alone(bench, "time_left.py", way)
    assert_found(run, "leak", "kept-graph", "cuda:0", 4 * MIB)
    assert run.report["steps_left"] == pytest.approx(int(run.stdout) / (4 * MIB), rel=0.03)
    assert limits(run) == []


def test_watching_only_asks_the_driver_and_starts_no_other_device(bench):
    harness.needs_stand_in()
    bench.variables |= {"STAND_IN_DEVICES": "2", "STAND_IN_TRACE": "1"}
    plain, watched = (bench.start(name, "second_device.py", watched=name == "watched") for name in ("plain", "watched"))
    bench.wait(plain, watched)
    assert_found(watched, "leak", "kept-graph", "cuda:1", MIB)
    assert "context on device 1" in plain.driver_calls and "context on device 0" not in watched.driver_calls
    added = Counter(watched.driver_calls) - Counter(plain.driver_calls)
    assert added and [call for call in added if not re.search("Get|IsCapturing", call)] == []


def test_the_page_has_a_chart_of_the_three_numbers(bench):
    run = run_alone(bench, "driver_blocks.py", "healthy", options=["--html", "page.html"])
    page = " ".join((run.folder / "page.html").read_text().split())
    chart = page.partition("Memory on cuda:0 against steps")[2].partition("</section>")[0]
    assert chart.count("<polyline") == 3 and all(name in chart for name in ("allocated", "reserved", "driver"))
    assert "cuda:0 reserved" in run.stderr


def test_the_peak_of_a_forward_pass(bench):
    plain = bench.start("plain", "attention.py", watched=False)
    measured = bench.start("peak", "attention.py", watched=True, subcommand="peak")
    bench.wait(plain, measured)
    peak = measured.report["peak"]
    assert peak["bytes"] == pytest.approx(int(plain.stdout), rel=0.01) and peak["bytes"] > 128 * MIB
    assert peak["location"]["source"].endswith("# the peak")


def test_fix_does_not_spoil_a_capture(bench):
    pytest.importorskip("libcst")
    run = run_alone(bench, "captured_model.py", subcommand="fix")
    assert "FIXED" in run.stderr and "+with torch.no_grad():" in run.stdout
