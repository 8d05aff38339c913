"""Most tests fork their programs from a warm process. Such a program must behave like one that starts cold."""

import os

import pytest
from conftest import Workspace

pytestmark = pytest.mark.skipif(bool(os.environ.get("COLD_STARTS")), reason="COLD_STARTS is set")

SURROUNDINGS = """
import pathlib, sys
from sys import modules
pathlib.Path("was_warm").write_text(str("numpy" in modules))
import atexit, gc, os, signal, numpy, psutil
atexit.register(print, "at exit")
unclosed = open(os.dup(1), "w")
unclosed.write("at shutdown")
print(sys.argv, sys.orig_argv, sys.path, sys.flags, __file__, __name__, input(), gc.isenabled(), gc.get_freeze_count())
print(sorted(os.environ.items()), psutil.Process().cmdline(), len(os.listdir("/proc/self/fd")))
print([signal.getsignal(number) for number in signal.Signals], "rich" in sys.modules, flush=True)
"""


@pytest.mark.parametrize("command", [(), ("-m", "unleak", "run")], ids=["plain", "watched"])
@pytest.mark.parametrize("ending", ["pass", "sys.exit('no')", "1 / 0", "raise KeyboardInterrupt"])
def test_a_forked_program_cannot_tell(tmp_path, command, ending):
    seen = []
    for is_cold in (True, False):
        workspace = Workspace(tmp_path, is_cold)
        outcome = workspace.python(*command, workspace.write(SURROUNDINGS + ending), "--flag", stdin="typed\n")
        assert (tmp_path / "was_warm").read_text() == str(not is_cold)
        seen.append((outcome.status, outcome.stdout, outcome.stderr.partition("\nunleak: ")[0]))
    assert seen[0] == seen[1]
