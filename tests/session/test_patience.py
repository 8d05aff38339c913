"""How long a job that was asked to stop is waited for. The job is a real process, and the clock is the test's."""

import signal
import subprocess
import sys

import pytest

from unleak.session import stopping
from unleak.thresholds.stopping import BUSY_SECONDS, LONGEST_CLEANUP_SECONDS, QUIET_SECONDS

# It survives every signal but SIGKILL, and runs each line of its input.
JOB = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
OPEN, WRITE = "file = open('ckpt', 'w')", "file.write('part'), file.flush()"


class Replay:
    """Stands in for `time`. Each sleep takes a second, in which the job runs `script(now)`."""

    def __init__(self, folder, script, is_in_step=False, waits_for_writes=True):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.job = subprocess.Popen([sys.executable, "-I", "-S", "-c", JOB], cwd=folder, text=True, **pipes)
        self.now, self.script, self.signals, self.told = 0, script, {}, []
        self.run("pass")
        tell = self.told.append if waits_for_writes else None
        self.stop = stopping.JobStop(self.job.pid, tuple, lambda: is_in_step, tell)

    def run(self, line):
        self.job.stdin.write(f"{line}\n"), self.job.stdin.flush()
        if not self.job.stdout.readline():
            self.job.wait()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += 1
        if self.stop.force:
            name = next(word for word in self.stop.force.replace(".", " ").split() if word.startswith("SIG"))
            self.signals.setdefault(name, self.now)
        self.run(self.script(self.now))


@pytest.fixture
def replay(tmp_path, monkeypatch):
    def play(script, **options):
        monkeypatch.setattr(stopping, "time", clock := Replay(tmp_path, script, **options))
        with clock.job:
            clock.stop.begin(0, id)
            assert clock.stop.is_over(200)
        return clock

    return play


def after(seconds):
    return pytest.approx(seconds + 2, abs=2)  # each look takes a second, and the first has nothing to compare with


@pytest.mark.parametrize("line", ["pass", "sys.stdout.write('still here')"], ids=["silent", "printing"])
def test_a_job_that_writes_no_file_gets_each_signal_in_turn(replay, line):
    ended = replay(lambda now: line)
    assert ended.signals["SIGINT"] == after(QUIET_SECONDS)
    assert ended.signals["SIGTERM"] - ended.signals["SIGINT"] == after(QUIET_SECONDS)
    assert ended.job.returncode == -signal.SIGKILL and ended.stop.force.startswith("Force was needed")


def test_a_job_that_keeps_writing_is_waited_for_and_the_user_is_told_once(replay):
    ended = replay(lambda now: OPEN if now == 1 else WRITE if now < 2 * BUSY_SECONDS else "sys.exit()")
    assert (ended.job.returncode, ended.stop.force) == (0, "")
    assert len(ended.told) == 1 and "still writing" in ended.told[0]


@pytest.mark.parametrize(("first", "is_in_step"), [(OPEN, False), ("pass", True)], ids=["open file", "in a step"])
def test_a_silent_job_gets_longer_while_it_is_busy_but_only_before_the_first_signal(replay, first, is_in_step):
    ended = replay(lambda now: first if now == 1 else "pass", is_in_step=is_in_step)
    assert ended.signals["SIGINT"] == after(BUSY_SECONDS)
    assert ended.signals["SIGTERM"] - ended.signals["SIGINT"] == after(QUIET_SECONDS)


def test_a_job_that_logs_for_ever_is_stopped_in_the_end(replay):
    ended = replay(lambda now: "file = open('log', 'a')" if now == 1 else WRITE)
    assert ended.signals["SIGINT"] == after(LONGEST_CLEANUP_SECONDS + QUIET_SECONDS - 1)


def test_an_isolated_jobs_writes_are_not_waited_for(replay):
    ended = replay(lambda now: OPEN if now == 1 else WRITE, waits_for_writes=False)
    assert ended.signals["SIGINT"] == after(QUIET_SECONDS)
