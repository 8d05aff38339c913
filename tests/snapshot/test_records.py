"""A stored record may have several arrays that keep memory. The advice names each, and `unleak fix` changes each."""

import ast
import textwrap

import pytest
from conftest import TORCH

from unleak.edits import Action, Edit, Replacement
from unleak.fix import rewriting

PRELUDE = f"""{TORCH}\
import collections, dataclasses, types
Pair = collections.namedtuple("Pair", "loss spread")
@dataclasses.dataclass(frozen=True)
class Result:
    loss: object
    size: int
    spread: object
class Row:
    def __init__(self, first, second):
        self.loss, self._spread = first, None
        self._spread = second
def losses():
    output = model(batch())
    return output.square().mean(), output.std()
history = []
"""
LOOP = "for step in range(20):\n    loss, spread = losses()\n    model(batch()).sum().backward()\n"
CALL = """\
def train():
    loss, spread = losses()
    model(batch()).sum().backward()
    {}
for step in range(20):
    history.append(train())
"""
LATER_BACKWARD = """\
def forward():
    loss, spread = losses()
    return {}
for step in range(20):
    result = forward()
    result{}.backward()
    history.append(result)
"""
# The program, and the end of the advice.
PROGRAMS = {
    "a tuple": (LOOP + "    history.append((step, loss, spread))", "`loss.item()` and `spread.item()`."),
    "one tensor twice": (
        LOOP + "    history.append({'last': loss, 'best': loss, 'half': loss.item() / 2})",
        "`loss.item()`.",
    ),
    "nested dicts over several lines": (
        LOOP + "    history.append({\n        'é': step,\n        'all': {'é': loss, 'b': spread * 2},\n    })",
        "`loss.item()` and `(spread * 2).item()`.",
    ),
    "a dataclass by position": (
        LOOP + "    history.append(Result(loss, 128, spread))",
        "`loss.item()` and `spread.item()`.",
    ),
    "a namespace with a matrix and a comprehension": (
        LOOP + "    history.append(types.SimpleNamespace(y=model(batch()[:2]), all=[t + 1 for t in (loss, spread)]))",
        "`model(batch()[:2]).detach()` and `(t + 1).item()`.",
    ),
    "a named dict inside": (
        LOOP + "    both = {'loss': loss, 'spread': spread}\n    history.append((both, loss + 1))",
        "`{k: t.item() for k, t in both.items()}` and `(loss + 1).item()`.",
    ),
    "a dataclass that a call returns": (
        CALL.format("return Result(loss, 128, spread=spread)"),
        "`loss.item()` and `spread.item()` on line 26.",
    ),
    "an object that is filled in": (
        CALL.format("row = types.SimpleNamespace()\n    row.loss = loss\n    row.spread = spread\n    return row"),
        "`loss.item()` on line 27, and `spread.item()` on line 28.",
    ),
    "a dataclass that backward still needs": (
        LATER_BACKWARD.format("Result(loss, 128, spread)", ".loss"),
        "`dataclasses.replace(result, loss=result.loss.item(), spread=result.spread.item())`.",
    ),
    "a named tuple that backward still needs": (
        LATER_BACKWARD.format("Pair(loss, spread)", ".loss"),
        "`result._replace(loss=result.loss.item(), spread=result.spread.item())`.",
    ),
    "nested dicts that backward still needs": (
        LATER_BACKWARD.format("{'loss': loss, 'more': {'spread': spread}}", "['loss']"),
        "`{**result, 'loss': result['loss'].item(), 'more': {k: t.item() for k, t in result['more'].items()}}`.",
    ),
    "a named tuple of a function's arguments": (
        "def push(*args):\n    history.append(Pair(*args))\n" + LOOP + "    push(loss, spread)",
        "`tuple(t.item() for t in args)`.",
    ),
    "a dict of lists": (
        "lists = {'loss': [], 'spread': [], 'step': []}\n"
        + LOOP
        + "    lists['loss'].append(loss)\n    lists['step'].append(step)\n    lists['spread'].append(spread * 2)",
        "`(spread * 2).item()`, and `loss.item()` on line 27.",
    ),
    "views of two arrays": (
        "for step in range(20):\n    x, y = batch(), batch()\n    history.append((x[0], y[0, 0]))",
        "`x[0].clone()` and `y[0, 0].item()`. Detaching is not enough, because the result shares the same memory.",
    ),
}


def edited(source, edit):
    parts = tuple(Replacement(part["file"], tuple(part["extent"]), part["code"]) for part in edit["parts"])
    whole = Edit(Action(edit["action"]), edit["code"], edit["subject"], parts)
    return next(rewriting.versions(source.encode(), whole, parts[0].extent[0], None)).decode()


@pytest.mark.parametrize(("source", "advice"), PROGRAMS.values(), ids=PROGRAMS)
def test_the_advice_names_every_part_and_its_edit_cures(workspace, source, advice):
    leaky = workspace.diagnose(source, prelude=PRELUDE)
    assert leaky.verdict == "leak" and leaky.finding["fix"].endswith(advice), leaky.stderr
    healthy = workspace.diagnose(edited(PRELUDE + source, leaky.finding["edits"][0]), prelude="")
    assert healthy.verdict == "clean", healthy.stderr


def test_where_no_change_is_safe_the_members_are_named(workspace):
    leaky = workspace.diagnose(LATER_BACKWARD.format("Row(loss, spread)", ".loss"), prelude=PRELUDE)
    assert leaky.finding["fix"].endswith("(`.item()`) as `.loss` and `._spread`."), leaky.stderr


def test_unleak_fix_changes_a_record_that_is_made_in_another_file(workspace):
    workspace.write(CALL.format("return Result(loss, 128, spread)").partition("for step")[0], "steps.py", PRELUDE)
    program = (
        "from steps import *\nfor step in range(20):\n    history.append({'result': train(), 'last': losses()[0]})"
    )
    outcome = workspace.unleak("fix", workspace.write(program))
    added = [line[1:].strip() for line in outcome.stdout.splitlines() if line.startswith("+ ")]
    assert outcome.status == 0 and added == [
        "history.append({'result': train(), 'last': losses()[0].item()})",
        "return Result(loss.item(), 128, spread.item())",
    ], outcome.stderr


@pytest.mark.parametrize(
    ("table", "line", "cured"),
    [
        ("list", "columns[key].append(value)", "columns[key].append({})"),
        ("float", "columns[key] = value + columns[key]", "columns[key] = ({}) + columns[key]"),
    ],
)
def test_a_line_that_also_stores_numbers_gets_a_test_for_tensors(workspace, table, line, cured):
    source = f"columns = collections.defaultdict({table})\n{LOOP}"
    source += f"    for key, value in dict(loss=loss, size=128).items():\n        {line}"
    outcome = workspace.unleak("fix", workspace.write(source, prelude=PRELUDE))
    cured = cured.format("value.item() if torch.is_tensor(value) else value")
    assert outcome.status == 0 and f"+        {cured}" in outcome.stdout, outcome.stderr + outcome.stdout


def test_unleak_fix_goes_on_to_the_holder_that_an_edit_uncovers(workspace):
    source = f"spreads = []\n{LOOP}    history.append(loss); spreads.append(spread)"
    outcome = workspace.unleak("fix", workspace.write(source, prelude=PRELUDE))
    cured = "+    history.append(loss.item()); spreads.append(spread.item())"
    assert outcome.status == 0 and cured in outcome.stdout, outcome.stderr + outcome.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_part_is_found_however_the_file_was_saved(encoding, newline):
    template = """\
        # coding: {}
        log('é', (a){},  # é
            {}, {})
    """
    template, name = textwrap.dedent(template), encoding.removesuffix("-sig")
    before = template.format(name, "", "a + b", "(a, b)")
    nodes = ast.parse(before).body[0].value.args[1:]
    extents = [(node.lineno, node.col_offset, node.end_lineno, node.end_col_offset) for node in nodes]
    parts = tuple(map(Replacement, ["f.py"] * 3, extents, ["{}.item()", "{}.item()", "list({})"]))
    before, after = (
        text.replace("\n", newline).encode(encoding)
        for text in (before, template.format(name, ".item()", "(a + b).item()", "list((a, b))"))
    )
    assert list(rewriting.versions(before, Edit(Action.WRAP, parts=parts), 2, None)) == [after]
