"""`make test-gpu`: the checks on CUDA, without the project's pytest settings, its conftest.py or any plugin.

Arguments go to pytest, except `--cpu`, which runs those checks that can also be made on the CPU.
"""

import importlib.util
import os
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
NEEDED = ("pytest", "jinja2", "psutil", "rich")  # all but the first are unleak's own dependencies
CHECKS = ("test_checks.py", "test_account.py", "test_causes.py")
SECONDS = 570  # leaves half a minute of the ten to end what is running


class OneDevice:
    """A pytest plugin that selects the tests of one device, and counts how they end."""

    def __init__(self, device):
        self.device = device
        self.counts = {"passed": 0, "failed": 0, "skipped": 0}

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.callspec.params["bench"] == self.device]

    def pytest_terminal_summary(self, terminalreporter):
        for outcome in self.counts:
            reports = terminalreporter.stats.get(outcome, [])
            self.counts[outcome] = len(reports)
            for name, value in (pair for report in reports for pair in report.user_properties):
                terminalreporter.write_line(f"{name}: {value}")


def main(arguments):
    started = time.monotonic()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        return f"NOT RUN: {sys.executable} lacks {', '.join(missing)}. Name another with `make test-gpu PYTHON=...`."
    sys.path[0] = str(FOLDER.parent)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    import pytest

    pytest.register_assert_rewrite("gpu.expected")
    from gpu import harness

    harness.deadline = started + SECONDS
    plugin = OneDevice("cpu" if "--cpu" in arguments else "cuda")
    if plugin.device == "cuda" and not harness.has_gpu():
        return "NOT RUN: no GPU, so nothing was checked. `make test-cuda` runs the checks on a stand-in for CUDA."

    apart = ["-c", os.devnull, "--rootdir", str(FOLDER), "--noconftest", "-p", "no:cacheprovider"]
    shown = ["-v", "-rfEs", "--tb=short", "--durations=5"]
    chosen = [argument for argument in arguments if argument != "--cpu"]
    status = pytest.main([*apart, *shown, *(str(FOLDER / name) for name in CHECKS), *chosen], plugins=[plugin, harness])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in plugin.counts.items())
    place = "CPU" if plugin.device == "cpu" else "stand-in" if harness.IS_STAND_IN else "GPU"
    print(f"On the {place}: {counts}." + " No GPU was checked." * (place != "GPU"))
    return status or (0 if plugin.counts["passed"] else "NOT RUN: every check was skipped.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
