"""Each action, as a reviewer sees it. `#!` marks the blamed line, and `#@` the finding's loop."""

import subprocess
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.packages import require

from unleak.edits import Action, Edit
from unleak.fix import files, rewriting


def versions(source, action, code="", subject=""):
    lines = textwrap.dedent(source).lstrip("\n").splitlines()
    blamed, loop = (next((n for n, line in enumerate(lines, 1) if mark in line), None) for mark in ("#!", "#@"))
    content = "".join(line.replace("#!", "").replace("#@", "").rstrip() + "\n" for line in lines).encode()
    return [found.decode() for found in rewriting.versions(content, Edit(action, code, subject), blamed, loop)]


@pytest.mark.parametrize(
    ("line", "subject", "expected"),
    [
        ("kept.append(loss)  # why", "loss", "kept.append(loss.item())  # why"),
        ("mean.add_(x, alpha=0.1)", "", "mean.add_(x.item(), alpha=0.1)"),
        ("total += a * b", "", "total += (a * b).item()"),
        ("log({'loss': loss, 'step': step})", "loss", "log({'loss': loss.item(), 'step': step})"),
        ("loss[loss] = f(\n    x,  # first\n)", "", "loss[loss] = f(\n    x,  # first\n).item()"),
        ("x: float = out['a']; y = 1", 'out["a"]', "x: float = out['a'].item(); y = 1"),
    ],
)
def test_wrapping(line, subject, expected):
    assert versions(line.replace("\n", "#!\n", 1) + "#!", Action.WRAP, "{}.item()", subject)[0] == expected + "\n"


@pytest.mark.parametrize(
    ("edit", "before", "after"),
    [
        (
            (Action.UNDER, "torch.no_grad()"),
            "import torch as th\n# why\nfor x in xs: #@\n    kept.append(f(x)) #!\nprint(kept)",
            "import torch as th\n# why\nwith th.no_grad():\n    for x in xs:\n        kept.append(f(x))\nprint(kept)",
        ),
        (
            (Action.UNDER, "torch.no_grad()"),
            "from torch import nn\n\n@timed\ndef test():\n    for x in xs: #@\n        kept.append(f(x)) #!\n    return kept",
            "from torch import nn\nimport torch\n\n@timed\n@torch.no_grad()\ndef test():\n    for x in xs:\n        kept.append(f(x))\n    return kept",
        ),
        (
            (Action.UNDER, "torch.no_grad()"),
            "import torch\nfor x in xs: #@\n    f(x).backward()\n    mean = 0.9 * mean + f(x) #!",
            "import torch\nfor x in xs:\n    f(x).backward()\n    with torch.no_grad():\n        mean = 0.9 * mean + f(x)",
        ),
        (
            (Action.AFTER, "dr.eval({})", "model.mean"),
            "import drjit\ndef step(self):\n    self.mean += 1 #!\n    return 2",
            "import drjit\ndef step(self):\n    self.mean += 1\n    drjit.eval(self.mean)\n    return 2",
        ),
        (
            (Action.BEFORE, "{} = {}.detach()", "state"),
            "for x in xs:\n    y = g(x)\n    state = f(y, state) #!",
            "for x in xs:\n    state = state.detach()\n    y = g(x)\n    state = f(y, state)",
        ),
        (
            (Action.BEFORE, "{} = {}.detach()", "net.state"),
            "def forward(self):\n    return self.state\nfor x in xs:\n    net(x) #!",
            "def forward(self):\n    return self.state\nfor x in xs:\n    net.state = net.state.detach()\n    net(x)",
        ),
        (
            (Action.RELEASE, "{}.remove()", "handle"),
            "def look(handle):\n    layer.register(hook) #!\n    y = f()\n    return y",
            "def look(handle):\n    handle_ = layer.register(hook)\n    y = f()\n    handle_.remove()\n    return y",
        ),
        (
            (Action.RELEASE, "{}.remove()", "handle"),
            "class A:\n    def __init__(self):\n        self.h = register() #!\nfor x in xs:\n    a = A()\n    a.use()",
            "class A:\n    def __init__(self):\n        self.h = register()\nfor x in xs:\n    a = A()\n    a.use()\n    a.h.remove()",
        ),
        (
            (Action.UNDO, "unregister", "register"),
            "class A:\n    def __init__(self):\n        atexit.register(self.end) #!\n    def end(self):\n        pass",
            "class A:\n    def __init__(self):\n        atexit.register(self.end)\n    def end(self):\n        pass\n        atexit.unregister(self.end)",
        ),
        (
            (Action.RENEW, "", "tape.launches"),
            "tape = wp.Tape()\nfor x in xs:\n    # record\n    with tape:\n        launch() #!",
            "for x in xs:\n    # record\n    tape = wp.Tape()\n    with tape:\n        launch()",
        ),
        ((Action.OUT_OF_PLACE,), "x *= a + b #!", "x = x * (a + b)"),
        ((Action.OUT_OF_PLACE,), "x += x * b #!", "x = x + x * b"),
        ((Action.CAPTURE, "{}.detach()", "y"), "y.hook(lambda g: g * y) #!", "y.hook(lambda g, y=y.detach(): g * y)"),
        ((Action.CLEAR, "{}.grad = None", "grad"), "for _ in xs:\n    y.backward() #!\n    s = x.grad", "for _ in xs:\n    y.backward()\n    s = x.grad\n    x.grad = None"),
        (
            (Action.REDECORATE, "functools.lru_cache(maxsize=8)"),
            "import functools\n@functools.cache #!\ndef f(x): pass",
            "import functools\n@functools.lru_cache(maxsize=8)\ndef f(x): pass",
        ),
        (
            (Action.RENAME, "unleak.ode.odeint_adjoint", "torchdiffeq.odeint_adjoint"),
            "from torchdiffeq import odeint, odeint_adjoint as solve\nsolve() #!",
            "from torchdiffeq import odeint\nfrom unleak.ode import odeint_adjoint as solve\nsolve()",
        ),
        (
            (Action.RENAME, "unleak.autograd.Function", "torch.autograd.Function"),
            "import torch\n\nclass F(torch.autograd.Function): pass #!",
            "import torch\nimport unleak.autograd\n\nclass F(unleak.autograd.Function): pass",
        ),
        ((Action.ADD_KEYWORD, "cache=False", "cast"), "with t.cast(1, cache=True): #!\n    cast()", "with t.cast(1, cache=False):\n    cast()"),
        (
            (Action.DROP_KEYWORD, "static_arg.*", "f"),
            "@partial(jit, static_argnums=1)\ndef f(x, y): pass\nf(1, 2) #!",
            "@jit\ndef f(x, y): pass\nf(1, 2)",
        ),
    ],
)  # fmt: skip
def test_the_first_version(edit, before, after):
    assert versions(before, *edit)[0] == after + "\n"


def test_a_subject_that_is_no_expression_gives_no_version():
    assert versions("for x in xs:\n    f(x) #!", Action.AT_END, "{}.reset()", "metrics[*]") == []


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([("utf-8", ""), ("utf-8-sig", ""), ("latin-1", "# coding: latin-1\n")]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["\t", "  ", "    "]),
    st.booleans(),
    st.sampled_from(["a.py", "d\xe9j\xe0 vu.py"]),
)
def test_only_the_edit_changes_and_git_applies_it(tmp_path_factory, coding, end, indent, has_last_end, name):
    def saved(added):
        text = (
            f"{coding[1]}for x in xs :  # \xe9t\xe9\n{indent}kept.append( x )\n{added}print ('\xe9')"
            + "\n" * has_last_end
        )
        return text.replace("\n", end).encode(coding[0])

    line = 2 + bool(coding[1])
    edited = next(rewriting.versions(saved(""), Edit(Action.AFTER, "{}.clear()", "kept"), line, None))
    assert edited == saved(f"{indent}kept.clear()\n")
    path = tmp_path_factory.mktemp("project") / name
    path.write_bytes(saved(""))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        subprocess.run(
            [require("git"), "apply"], input=files.diff({str(path): saved("")}, {str(path): edited}), check=True
        )
    assert path.read_bytes() == edited
