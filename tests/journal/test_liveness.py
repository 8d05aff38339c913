"""Random programs, run with real `del` statements wherever a variable is said to be dead."""

import random
import sys

import pytest

from unleak.journal import blocks, liveness

NAMES = "abc"


def statements(generator, depth, in_loop):
    for _ in range(generator.randint(1, 4)):
        name, other = generator.choices(NAMES, k=2)
        simple = [f"{name} = new()", f"{name} = new()", f"use({name})", f"{name} = use({other})", "may_fail()"]
        simple += [f"use([{name} for _ in range(2)])", *["if flip(): break", "if flip(): continue"] * in_loop]
        if depth == 0 or generator.random() < 0.6:
            yield generator.choice(simple)
            continue
        compound = [["if flip():"], ["if flip():", "else:"], ["for _ in range(2):"], ["while flip():"]]
        compound += [["try:", "except KeyError:"], ["try:", "finally:"], ["with nullcontext():"]]
        for header in generator.choice(compound):
            yield header
            can_leave = header != "finally:" and (in_loop or header.startswith(("for", "while")))
            yield from (f"    {line}" for line in statements(generator, depth - 1, can_leave))


def run(path, lines, seed, tracer=None):
    """What it has read, in order."""
    from contextlib import nullcontext

    path.write_text("\n".join(lines) + "\n")
    generator, values, used = random.Random(seed), iter(range(10**6)), []

    def may_fail():
        if generator.random() < 0.2:
            raise KeyError

    scope = {
        "new": lambda: next(values),
        "use": lambda value: used.append(value) or next(values),
        "flip": lambda: generator.random() < 0.5,
        "may_fail": may_fail,
        "nullcontext": nullcontext,
    }
    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        exec(compile(path.read_text(), str(path), "exec"), scope)
    except KeyError:
        used.append("failed")
    finally:
        sys.settrace(previous)
    return used


def dead_in(path, lines, seed):
    dead, ran, running = set(), {}, []

    def tracer(frame, event, _):
        if frame.f_code.co_filename != str(path) or frame.f_code.co_name == "<listcomp>":
            return None
        if event == "line" and (unit := blocks.at(str(path), frame.f_lineno)) and [unit] != running[-1:]:
            ran.update({before.first: len(running) for before in running[-1:]})
            running.append(unit)
            variables = liveness.of_code(frame.f_code).variables(frame.f_lasti, ran)
            dead.update(each for each in variables if each.name in NAMES and each.dead_after)
        return tracer

    run(path, lines, seed, tracer)
    return {(each.name, each.dead_after[1], each.is_bound) for each in dead}


@pytest.mark.parametrize("in_function", [False, True])
def test_dropping_a_dead_variable_changes_nothing_on_any_path(tmp_path, in_function):
    tried = 0
    for seed in range(100):
        lines = ["a, b, c = new(), new(), new()", *statements(random.Random(seed), 3, False), "pass"]
        lines = ["def main():", *(f"    {line}" for line in lines), "main()"] if in_function else lines
        path = tmp_path / f"program{seed}.py"
        for name, line, is_bound in dead_in(path, lines, seed):
            unit = blocks.at(str(path), line)
            drop = " " * unit.node.col_offset + (f"del {name}" if is_bound else f"{name} = None")
            edited = [*lines[: unit.last], drop, *lines[unit.last :]]
            tried += 1
            for other_path in range(4):
                before, after = (run(tmp_path / "tried.py", each, other_path) for each in (lines, edited))
                assert before == after, "\n".join(edited)
    assert tried > 100
