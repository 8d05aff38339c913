"""What the GPU checks expect of a run."""

import re

import pytest
from gpu import harness

MIB, GIB = 1 << 20, 1 << 30


def _as_compared(text):
    """On the stand-in a computed number is whatever was in its block before."""
    return re.sub(r"-?(\d+\.\d+(e[-+]\d+)?|\d+e[-+]\d+|0x\S+|nan|inf)", "#", text) if harness.IS_STAND_IN else text


def limits(run):
    """Several runs share a real card. In a container its driver may not say which is which."""
    return [limit for limit in run.report["limits"] if harness.IS_STAND_IN or "Several processes use" not in limit]


def blamed_source(finding):
    return finding["blame"] and finding["blame"]["source"]


def assert_unharmed(watched, plain):
    assert plain.status == 0, "the program fails without unleak"
    assert plain.stdout and _as_compared(watched.stdout) == _as_compared(plain.stdout)
    assert watched.report["ending"] == ""
    assert watched.status == (3 if watched.report["verdict"] == "leak" else 0)


def assert_clean(watched):
    assert (watched.report["verdict"], limits(watched)) == ("clean", [])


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
    assert (blamed_source(finding) or "").endswith("# the leak"), finding["blame"]
    assert run.report["steps_left"] is None or run.report["runs_out_on"] == device, "the time left is another device's"


def assert_proved(run):
    finding = the_finding(run)
    assert limits(run) == []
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
