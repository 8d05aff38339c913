"""A program under coverage or a debugger. The tool always works, and with `sys.monitoring` unleak does too."""

import pytest
from conftest import HAS_MONITORING

LOOP = """
kept = []
for step in range(30):
    data = bytearray(sum(range(50_000)) // 10_000)
    kept.append({stored})
print(len(data))
"""
# On 3.11 it is unleak's background thread that sees the tool take the hook, and the loop may end before it has looked.
UNTIL_NOTICED = """
import sys, time
agent = sys.modules.get("unleak.agent.loop_agent")
while agent and not agent.LoopAgent.at_work.connection.status.has_failed: time.sleep(0.01)
"""
TOOLS = {
    "coverage": (["-m", "coverage", "run"], ""),
    "pdb": (["-m", "pdb", "-c", "break 4", "-c", "continue"], "continue\n" * 30 + "quit\n"),
    # Without a client it traces all the same. The port is whichever is free on this machine.
    "debugpy": (["-m", "debugpy", "--listen", "127.0.0.1:0"], ""),
}


@pytest.mark.parametrize("stored", ["data", "len(data)"])
@pytest.mark.parametrize("name", TOOLS)
def test_the_tool_keeps_working(workspace, name, stored):
    tool, stdin = TOOLS[name]
    workspace.environment |= {"COVERAGE_CORE": "ctrace", "PYDEVD_DISABLE_FILE_VALIDATION": "1"}
    program = workspace.write(LOOP.format(stored=stored) + ("" if HAS_MONITORING else UNTIL_NOTICED))
    plain, watched = workspace.python(*tool, program, stdin=stdin), workspace.run(*tool, program, stdin=stdin)
    assert plain.status == 0 and watched.stdout == plain.stdout
    if name == "coverage":
        assert "100%" in workspace.python("-m", "coverage", "report", "--include", program).stdout
    if not HAS_MONITORING:
        assert watched.verdict == "inconclusive" and "debugger or a coverage tool" in watched.report["limits"][0]
    elif stored == "data":
        assert watched.finding["blame"]["source"] == "kept.append(data)" and watched.finding["proof"], watched.stderr
    else:
        assert (watched.verdict, watched.report["limits"]) == ("clean", []), watched.stderr
