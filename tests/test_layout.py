"""The rules of the layout that import-linter cannot see."""

import ast
import collections
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import unleak
from unleak.process import channel
from unleak.process.with_gil import is_quiet
from unleak.protocol import Status

PACKAGE = Path(unleak.__file__).parent
APART = ("frameworks", "bridge", "ode.py", "autograd.py")
DETECTOR = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in APART]


def test_no_framework_is_named_outside_its_folder():
    names = re.compile(r"torch|\bjax|\bwarp\b|dr\.?jit|mitsuba|numpy|grad_fn|\bctx\b(?!-state)|retain_graph", re.I)
    assert len(DETECTOR) > 50
    assert [(path.name, found[0]) for path in DETECTOR if (found := names.search(path.read_text()))] == []


def test_no_two_classes_have_one_name():
    nodes = (node for path in DETECTOR for node in ast.parse(path.read_text()).body)
    names = collections.Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_agent_loads_from_a_path_with_nothing_but_the_standard_library(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "unleak")
    program = """if 1:
        import json, sys
        sys.path.insert(0, sys.argv[1])
        from unleak.agent.joining import start_supervised
        start_supervised("{}", int(sys.argv[2]), False, None)
        def count():
            for step in range(20):
                sum(range(step))
            print(json.dumps(list(sys.modules)))
        count()
    """
    (tmp_path / "program.py").write_text(program)
    ours, agents = channel.datagram_pair()
    with ours, agents:
        command = [sys.executable, "-I", "-S", tmp_path / "program.py", tmp_path, str(agents.fileno())]
        modules = json.loads(subprocess.check_output(command, pass_fds=[agents.fileno()]))
        messages = []
        while not is_quiet(ours.fileno()):
            messages.append(channel.receive_datagram(ours)[0])
    statuses = [message for message in messages if isinstance(message, Status)]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"__main__", "unleak"}
    assert statuses[-1].longest_loop.iterations == 20 and statuses[-1].limits == ()
