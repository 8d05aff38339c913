"""In a real IPython kernel."""

import sys
import textwrap

import pytest
from conftest import TORCH
from jupyter_client.manager import KernelManager


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(folder))
        manager = KernelManager(ip="127.0.0.1")
        manager.kernel_spec.argv[0] = sys.executable
        manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def cell(kernel):
    kernel.execute_interactive("get_ipython().reset(); get_ipython().execution_count = 1", silent=True, timeout=200)

    def run(source):
        """Everything that the cell shows, by kind."""
        shown = {"text": "", "html": "", "error": ""}

        def note(message):
            content = message["content"]
            shown["text"] += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            shown["html"] += content.get("data", {}).get("text/html", "")
            shown["error"] += content.get("ename", "")

        kernel.execute_interactive(textwrap.dedent(source).strip(), output_hook=note, timeout=200)
        return shown

    assert run(TORCH + "import unleak\n%load_ext unleak") == {"text": "", "html": "", "error": ""}
    yield run
    run("get_ipython().extension_manager.loaded.discard('unleak')")


def test_the_magic_diagnoses_a_cell(cell):
    loop = """
        %%unleak
        losses = []
        for step in range(30):
            loss = model(batch()).sum()
            losses.append({})
        len(losses)
    """
    leaky = cell(loop.format("loss"))
    assert "LEAK" in leaky["text"] and "<cell>:5   losses.append(loss)" in leaky["text"], leaky
    assert leaky["text"].endswith("30") and "losses.append(loss)" in leaky["html"]
    assert cell(loop.format("loss.item()"))["text"].startswith("unleak: clean")
    failed = cell(loop.format("loss / 1 if step < 20 else 1 / 0"))
    assert failed["error"] == "ZeroDivisionError" and "LEAK" in failed["text"]
    assert cell("import sys; print(sys.gettrace(), len(losses))")["text"] == "None 20\n"
    assert "No loop was found" in cell("%%unleak\nx = 1")["text"]

    watched = cell("for step in unleak.watch(range(20)):\n    losses.append(model(batch()))")
    assert "<cell>:2   losses.append(model(batch()))" in watched["text"], watched


def test_a_cell_runs_although_the_watching_cannot_start(cell):
    cell("import sys; python, sys.executable = sys.executable, None")
    shown = cell("%%unleak\nsum(range(20))")["text"]
    cell("sys.executable = python")
    assert "unleak could not start" in shown and shown.endswith("190")


def test_top_finds_what_the_notebook_keeps(cell):
    cell("torch.zeros(2_000_000)")
    assert cell("def train():\n    activations = torch.zeros(5_000_000)\n    raise ValueError\ntrain()")["error"]
    names = "print([holder.name for holder in unleak.top(2)])"
    assert cell(names)["text"] == "['sys.last_traceback', 'Out[2]']\n"
    shown = cell("unleak.top()")
    assert "activations" in shown["text"] and "%xdel" in shown["html"], shown
    assert cell("print([holder.name for holder in unleak.why(Out[2])])")["text"] == "['Out[2]']\n"

    # The advice works.
    cell(
        "import weakref; kept = [weakref.ref(x) for x in (Out[2], __import__('sys').last_traceback.tb_next.tb_next.tb_frame.f_locals['activations'])]"
    )
    cell("%xdel _2")
    cell("1/0")
    cell("import gc; gc.collect();")
    assert cell("print([reference() for reference in kept])")["text"] == "[None, None]\n"
