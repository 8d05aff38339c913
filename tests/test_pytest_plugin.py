"""`@pytest.mark.no_leak`, in real pytest runs."""

import re
import sys

import pytest
from conftest import TORCH

TESTS = """
    import logging, unittest, warnings, pytest
    calls = []

    @pytest.fixture
    def history():
        return []

    @pytest.mark.no_leak(steps=12)
    def test_leaky(history):
        loss = model(batch()).sum()
        history.append(loss)

    @pytest.mark.no_leak
    def test_healthy(history, tmp_path, caplog):
        loss = model(batch()).sum()
        history.append(loss.item())
        print("x" * 200)
        for _ in range(5):
            logging.warning("The runner keeps this record: %s", "x" * 200)
            warnings.warn("And this warning.")

    @pytest.mark.no_leak(tolerance=200_000, steps=12)
    def test_tolerated(history):
        history.append(model(batch()).sum())

    @pytest.mark.no_leak
    def test_wrong():
        assert 1 == 2

    @pytest.mark.no_leak(1000)
    def test_misspelt():
        pass

    class TestOldStyle(unittest.TestCase):
        @pytest.mark.no_leak(steps=12)
        def test_leaky_method(self):
            calls.append(model(batch()).sum())
"""


@pytest.mark.parametrize(
    "options", [[], ["-n", "1", "--cov", ".", "--cov-report", "term-missing"]], ids=["plain", "xdist-cov"]
)
def test_the_marker_fails_leaky_tests_only(workspace, options):
    outcome = workspace.python(
        "-m",
        "pytest",
        "-rA",
        "--strict-markers",
        "--show-capture=no",
        *options,
        workspace.write(TESTS, "test_it.py", TORCH),
    )
    results = {
        name: result for result, name in re.findall(r"^(PASSED|FAILED) \S+::(\w+)", outcome.stdout, re.MULTILINE)
    }
    failed = {name for name, result in results.items() if result == "FAILED"}
    assert len(results) == 6 and failed == {"test_leaky", "test_wrong", "test_misspelt", "test_leaky_method"}, (
        outcome.stdout
    )
    assert re.search(r"test_it.py:18 +history.append\(loss\)", outcome.stdout), outcome.stdout
    assert "local of test_leaky()" in outcome.stdout and "assert 1 == 2" in outcome.stdout, outcome.stdout
    assert "only these keyword arguments: no_leak(*, tolerance=0, steps=50)" in outcome.stdout
    if options:
        assert re.search(r"test_it.py +\d+ +0 ", outcome.stdout), outcome.stdout


def test_the_marker_on_a_case_with_its_own_event_loop(workspace):
    source = """
        import asyncio, unittest, pytest
        kept = []
        @pytest.mark.no_leak(steps=12)
        class TestIt(unittest.IsolatedAsyncioTestCase):
            async def test_leaky(self):
                await asyncio.sleep(0)
                kept.append(bytes(50_000))
            async def test_healthy(self):
                await asyncio.sleep(0)
                kept[:] = [bytes(50_000)]
    """
    outcome = workspace.python("-m", "pytest", "-rA", workspace.write(source, "test_it.py"))
    assert re.findall(r"^(PASSED|FAILED) \S+::(\w+)", outcome.stdout, re.MULTILINE) == [
        ("PASSED", "test_healthy"),
        ("FAILED", "test_leaky"),
    ], outcome.stdout
    assert re.search(r"test_it.py:7 +kept.append", outcome.stdout), outcome.stdout


def test_pytest_gives_no_warning_under_unleak_run(workspace):
    """unleak is imported before pytest, which warns of any plugin whose assertions it can no longer rewrite."""
    outcome = workspace.run("--", sys.executable, "-m", "pytest", workspace.write("def test_it(): pass", "test_it.py"))
    assert outcome.status == 0 and "1 passed in" in outcome.stdout, outcome.stdout


def test_an_unmarked_test_runs_once_and_loads_nothing_of_the_engine(workspace):
    source = """
        import sys
        calls = []
        def test_plain():
            calls.append(1)
        def test_after():
            assert calls == [1]
            assert sorted(name for name in sys.modules if name.startswith("unleak")) == ["unleak", "unleak.pytest_plugin"]
    """
    outcome = workspace.python("-m", "pytest", workspace.write(source, "test_it.py"))
    assert outcome.status == 0, outcome.stdout
