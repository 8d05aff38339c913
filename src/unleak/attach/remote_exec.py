"""Calls `sys.remote_exec` from the job's own interpreter, since both sides need the same Python version."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

from unleak.attach import target
from unleak.attach.target import Refusal, Target

FIRST_VERSION = (3, 14)
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "PYTHONHOME", "TMPDIR")
# It outlives `unleak attach` to withdraw the request, or the job would print an error for a missing script.
_HELPER = """
import os, sys, tempfile, time
pid, code = int(sys.argv[1]), sys.argv[2]
with tempfile.TemporaryDirectory(prefix="unleak-") as folder:
    script = os.path.join(folder, "request.py")
    with open(script, "w", encoding="utf-8") as file:
        file.write(f"import os; os.unlink({script!r})\\n{code}")
    sys.remote_exec(pid, script)
    try:
        os.write(1, b"\\n")
        sys.stdin.read()
    finally:
        if os.path.exists(script):
            sys.remote_exec(pid, os.devnull)
            time.sleep(0.5)  # it may have just read the path
"""


def is_possible(job: Target) -> bool:
    """False for a program that embeds Python, or that sees a different file system from ours."""
    is_python = os.path.basename(program := job.process.exe()).startswith("python") and os.path.exists(program)
    return job.version >= FIRST_VERSION and is_python and target.shares_namespace(job.pid, "mnt")


@contextlib.contextmanager
def request(job: Target, code: str) -> Iterator[None]:
    """Have the main thread run `code` at its next safe point, unless this block ends first.

    The job's user could have replaced the interpreter, so it runs as that user even when root attaches.
    """
    is_ours = job.user == os.geteuid()
    with subprocess.Popen(
        [job.process.exe(), "-sSP", "-c", _HELPER, str(job.pid), code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={name: value for name, value in job.process.environ().items() if name in _NEEDED_TO_START},
        cwd="/",
        user=None if is_ours else job.user,
        group=None if is_ours else job.group,
        extra_groups=None if is_ours else [],
        start_new_session=True,
    ) as helper:
        assert helper.stdout and helper.stderr
        if helper.stdout.read(1) != b"\n":
            said = helper.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Refusal(f"`sys.remote_exec` failed with `{said}`")
        yield
