"""The one way to skip a test for a missing system package. `tests/system-packages.txt` lists the packages."""

import glob
import os
import shutil
from pathlib import Path

import pytest

_LINES = (Path(__file__).parents[1] / "system-packages.txt").read_text().splitlines()
_SIGNS = dict(line.split() for line in _LINES if not line.startswith("#"))


def needs(*packages):
    """A mark for a test, a `pytest.param` or a module's `pytestmark`."""
    return pytest.mark.needs(*packages)


def require(*packages):
    """The same, from inside a fixture or a test. Returns the path of the last package's command or library."""
    for package in packages:
        if not (path := find(package)):
            give_up = pytest.fail if os.environ.get("REQUIRE_PACKAGES") else pytest.skip
            give_up(f"needs the system package {package}")
    return path


def find(package):
    """The path of its command or library, or None."""
    sign = _SIGNS[package]
    return next(iter(glob.glob(sign)), None) if sign.startswith("/") else shutil.which(sign)
