"""The checks of docs/gpu.md that are about running out of memory: every such error gets its cause."""

import pytest
from gpu import harness
from gpu.expected import MIB, blamed_source, the_finding


def run_out(bench, program, *arguments, **options):
    bench.needs("torch")
    bench.wait(run := bench.start("watched", program, *arguments, watched=True, **options))
    assert "OutOfMemoryError" in run.stderr
    error = run.report["out_of_memory"]
    assert error["device"] == "cuda:0" and error["explanation"].partition(":")[0] in " ".join(run.stderr.split())
    return run, error


@pytest.mark.parametrize(
    ("way", "cause", "kind"),
    [
        ("leak", "leak", "stored-data"),
        ("driver leak", "outside-allocator", "driver-growth"),
        ("quick leak", "leak", None),
        ("second step", "large-step", None),
        ("large step", "large-step", "stored-data"),
        ("outside", "outside-allocator", "stored-data"),
    ],
)
def test_the_cause(bench, way, cause, kind):
    run, error = run_out(bench, "exhaustion.py", way)
    assert (run.status, error["cause"], run.report["steps_left"]) == (1, cause, None)
    assert error["requested"] > error["free"] and error["allocated"] <= error["reserved"] <= error["capacity"]
    if kind is None:
        holders = [holder["name"].partition("[")[0] for holder in run.report["largest_holders"]]
        assert run.report["verdict"] == "inconclusive" and "kept" in holders
    else:
        assert the_finding(run)["kind"] == kind
        assert blamed_source(the_finding(run)).endswith("# the leak") == ("leak" in way)


@pytest.mark.parametrize("setting", ["", "backend:cudaMallocAsync"], ids=["plain", "async"])
def test_another_process(bench, setting):
    harness.needs_stand_in()
    bench.variables |= {"STAND_IN_OTHERS_MIB": "8192"} | ({"PYTORCH_CUDA_ALLOC_CONF": setting} if setting else {})
    _, error = run_out(bench, "exhaustion.py", "another process")
    assert error["cause"] == "other-process" and "8.6 GB" in error["explanation"]


def test_a_card_that_is_too_full_to_start_on(bench):
    harness.needs_stand_in()
    bench.variables["STAND_IN_OTHERS_MIB"] = "16300"
    assert run_out(bench, "exhaustion.py", "no context")[1]["cause"] == "other-process"


def test_fragmentation_has_its_line_and_its_holder_and_moving_the_allocation_cures_it(bench):
    run, error = run_out(bench, "fragments.py", "leaky", 30, 500)
    finding, (holder, *_) = the_finding(run), error["pinned_by"]
    assert (run.report["verdict"], error["cause"], finding["kind"]) == ("leak", "fragmentation", "fragmentation")
    assert blamed_source(finding).endswith("# the leak") and holder["name"] == "recent"
    assert holder["devices"]["cuda:0"] == pytest.approx(error["reserved"] - error["allocated"], rel=0.05)
    assert error["allocated"] < 210 * MIB and error["allowed"] == pytest.approx(1024 * MIB, rel=0.01)
    bench.wait(moved := bench.start("moved", "fragments.py", "healthy", 30, 500, watched=False))
    assert moved.stdout == "done\n"


def test_one_pinned_segment_is_found_without_growth_and_the_advised_setting_cures_it(bench):
    run, error = run_out(bench, "exhaustion.py", "pinned segment")
    finding = run.report["findings"][0]
    assert (error["cause"], finding["kind"], finding["chain"][0]["via"]) == ("fragmentation", "fragmentation", "table")
    assert blamed_source(finding).endswith("# the leak") and "LEAK, by fragmentation" in run.stderr
    name, _, value = finding["fix"].split("`")[1].partition("=")
    bench.variables[name] = value
    bench.wait(cured := bench.start("cured", "exhaustion.py", "pinned segment", watched=False))
    assert cured.status == 0


def test_peak_gives_the_cause_too(bench):
    harness.needs_stand_in()
    bench.variables["STAND_IN_OTHERS_MIB"] = "16300"
    _, error = run_out(bench, "exhaustion.py", "another process", subcommand="peak")
    assert error["cause"] == "other-process"
