"""`make test-gpu` itself, as far as it goes without a GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gpu import harness

STANDALONE = str(Path(__file__).with_name("standalone.py"))


def python(*arguments):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *arguments], env=hidden, capture_output=True, text=True, timeout=220)


def test_without_a_gpu_it_fails_and_says_so():
    done = python(STANDALONE)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("NOT RUN: no GPU")


def test_it_names_the_packages_that_it_lacks():
    done = python("-I", "-S", STANDALONE)
    assert done.returncode == 1 and "lacks pytest, jinja2, psutil, rich" in done.stderr


def test_an_absent_framework_is_skipped_by_name_and_skips_alone_are_no_pass():
    without_jax = "import runpy, sys; sys.modules['jax'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    done = python("-c", without_jax, STANDALONE, "--cpu", "-k", "jax")
    assert "jax is not installed" in done.stdout and "plugins:" not in done.stdout
    assert done.stdout.endswith("On the CPU: 0 passed, 0 failed, 2 skipped. No GPU was checked.\n")
    assert (done.returncode, done.stderr) == (1, "NOT RUN: every check was skipped.\n")


def test_a_hang_fails_and_shows_where(tmp_path, monkeypatch):
    program = tmp_path / "stuck.py"
    program.write_text("import time\nprint('started', flush=True)\ntime.sleep(600)\n")
    bench = harness.Bench("cpu", tmp_path)
    run = bench.start("stuck", program, watched=False)
    try:
        while not run.stdout and run.status is None:
            time.sleep(0.05)
        monkeypatch.setitem(harness.PATIENCE, "cpu", 0.1)
        with pytest.raises(pytest.fail.Exception, match="hung: stuck"):
            bench.wait(run)
    finally:
        bench.close()
    assert run.status < 0 and "stuck.py" in run.stderr


def test_nothing_starts_after_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "deadline", 0)
    with pytest.raises(pytest.fail.Exception, match="out of time"):
        harness.Bench("cpu", tmp_path).start("late", "training.py", watched=False)
