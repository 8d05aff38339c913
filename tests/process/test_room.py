"""Memory limits, read from a folder that stands for the system's."""

import pytest
from support.limits import GB, container

from unleak.process.room import Room


def free(monkeypatch, root):
    monkeypatch.setenv("UNLEAK_SYSTEM_ROOT", str(root))
    return Room().free()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("limited", ["jobs", "jobs/job 7", "jobs/job 7/step"])
def test_the_tightest_limit_counts_wherever_it_is(monkeypatch, tmp_path, version, limited):
    container(tmp_path, version, {limited: 8 * GB, "": 50 * GB}, anonymous=3 * GB, shared=2 * GB, cache=GB)
    assert free(monkeypatch, tmp_path) == 3 * GB


@pytest.mark.parametrize("version", [1, 2])
def test_without_a_limit_it_is_what_the_machine_has(monkeypatch, tmp_path, version):
    container(tmp_path, version, {}, anonymous=GB)
    assert free(monkeypatch, tmp_path) == 1024 * 100_000_000


@pytest.mark.parametrize("version", [1, 2])
def test_a_container_that_has_only_its_own_group_mounted(monkeypatch, tmp_path, version):
    container(tmp_path, version, {"jobs/job 7/step": 2 * GB}, anonymous=GB, mounted="jobs/job 7/step")
    assert free(monkeypatch, tmp_path) == GB


def test_an_ancestor_that_is_not_mounted_shows_in_the_statistics_of_version_1(monkeypatch, tmp_path):
    container(tmp_path, 1, {"jobs": 4 * GB}, anonymous=GB, mounted="jobs/job 7/step")
    assert free(monkeypatch, tmp_path) == 3 * GB
