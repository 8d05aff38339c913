"""The examples on the page of each way in. A line that is only a comment is something that the example prints."""

import importlib
import inspect
import re
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def promised(block):
    return re.findall(r"^# (.*)", block, re.MULTILINE)


EXAMPLES = [
    pytest.param(page, block, id=f"{page}-{number}")
    for page in ("in-code.md", "prompt.md", "testing.md", "processes.md")
    for number, block in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize(("page", "block"), EXAMPLES)
def test_example(workspace, page, block):
    program = workspace.write(block, "test_example.py")
    if page == "processes.md":
        outcome = workspace.run(program)
    else:
        outcome = workspace.python(*(["-m", "pytest"] if "def test_" in block else []), program)
    assert outcome.status == int(page == "processes.md" or "def test_" in block), outcome.stderr
    printed = outcome.stdout + outcome.stderr
    assert [line for line in promised(block) if line not in printed] == [], printed


def test_the_notebook_example_in_ipythons_terminal(workspace):
    workspace.environment["IPYTHONDIR"] = str(workspace.folder)
    cells = [*blocks("prompt.md", "python"), *blocks("prompt.md", "ipython")]
    source = f"from IPython import InteractiveShell\nfor cell in {cells!r}: InteractiveShell.instance().run_cell(cell).raise_error()"
    outcome = workspace.python(workspace.write(source))
    assert outcome.status == 0 and promised(cells[-1])[0] in outcome.stdout, outcome.stdout + outcome.stderr
    assert re.search(r":4 +losses.append", outcome.stdout), outcome.stdout


def test_every_link_leads_somewhere():
    for page in (*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md")):
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_quick_tests_of_the_makefile_exist():
    command = subprocess.check_output(["make", "-n", "test-quick"], cwd=DOCS.parent, text=True)
    paths = [word for word in command.split() if word.startswith("tests/")]
    assert paths and [path for path in paths if not (DOCS.parent / path).exists()] == []


def test_the_api_page_has_every_public_name_with_its_signature():
    documented = dict(re.findall(r"^\| `(unleak[\w.]+)(\(.*?\))?` \|", (DOCS / "api.md").read_text(), re.MULTILINE))
    modules = map(importlib.import_module, ("unleak", "unleak.autograd", "unleak.ode"))
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    assert documented.keys() == public.keys()
    for name, written in documented.items():
        if written:
            bare = [each.replace(annotation=each.empty) for each in inspect.signature(public[name]).parameters.values()]
            assert written == str(inspect.Signature(bare))
