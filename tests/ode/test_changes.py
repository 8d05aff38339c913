"""Backward sees what torchdiffeq's sees, whatever happens to the callable after the solve."""

import itertools
import random
import weakref
from functools import partial

import pytest
import torch
import torchdiffeq
from support.ode import new_program, solve_again  # noqa: F401
from torch import nn
from torch.nn.utils import parametrize

from unleak import ode

TIMES = torch.tensor([0.0, 1.0])
STEPS = {"method": "midpoint", "options": {"step_size": 0.5}}


class Gain(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.register_buffer("mask", torch.ones(2))
        self.weight = nn.Parameter(torch.tensor([0.9, 1.2]))

    def forward(self, y):
        return self.gain * self.mask * self.weight * y * (1.0 if self.training else 0.5)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor([0.7, 1.1]))
        self.register_buffer("scale", torch.ones(2))
        self.child = Gain()
        self.k = 1.0
        self.shift = torch.zeros(2)
        self.factors = [1.0]
        self.table = {"factor": 1.0}

    def strength(self):
        return self.k * sum(self.factors) * self.table["factor"] * self.scale * self.child(self.rate) + self.shift

    def forward(self, t, y):
        return -self.strength() * y

    def halved(self, t, y):
        return (y * self.strength())[0] - 0.3 * (1 + t)

    def norm(self, state):
        return max(part.abs().max() for part in state) * self.strength().sum().detach() ** 4


class Doubled(Field):
    def strength(self):
        return 2 * super().strength()


class Caller:
    def __init__(self, field):
        self.field = field

    def __call__(self, t, y):
        return self.field(t, y)


class Parent(nn.Module):
    def __init__(self, field):
        super().__init__()
        self.field = field

    def forward(self, t, y):
        return self.field(t, y)


def solve(library, func, params, **keywords):
    return library.odeint_adjoint(func, torch.ones(2), TIMES, adjoint_params=params, **(keywords or STEPS))[-1]


def with_event(library, m, params):
    rate = params[0]
    return library.odeint_event(
        lambda t, y: -rate * y,
        torch.ones(2),
        TIMES[0],
        event_fn=m.halved,
        odeint_interface=library.odeint_adjoint,
        adjoint_params=params,
        atol=1e-3,
        **STEPS,
    )[0]


def with_norm(library, m, params):
    rate = params[0]
    return solve(library, lambda t, y: -rate * y, params, rtol=0.1, method="bosh3", adjoint_options={"norm": m.norm})


FORMS = {
    "module": solve,
    "parent": lambda library, m, params: solve(library, Parent(m), params),
    "object": lambda library, m, params: solve(library, Caller(m), params),
    "method": lambda library, m, params: solve(library, m.forward, params),
    "lambda": lambda library, m, params: solve(library, lambda t, y: m(t, y), params),
    "default": lambda library, m, params: solve(library, lambda t, y, *, f=m: f(t, y), params),
    "partial": lambda library, m, params: solve(library, partial(lambda t, y, f: f(t, y), f=m), params),
    "event_fn": with_event,
    "norm": with_norm,
}
CHANGES = {
    "number": lambda m: setattr(m, "k", m.k + 2),
    "tensor": lambda m: setattr(m, "shift", m.shift + 0.5),
    "tensor in place": lambda m: m.shift.add_(0.25),
    "tensor with a graph": lambda m: setattr(m, "shift", m.rate + 1),
    "graph written in place": lambda m: m.shift.add_(m.rate),
    "parameter": lambda m: setattr(m, "rate", nn.Parameter(torch.tensor([0.2, 0.3]))),
    "buffer": lambda m: setattr(m, "scale", m.scale * 1.5),
    "submodule": lambda m: setattr(m, "child", Gain(1.5)),
    "in a submodule": lambda m: setattr(m.child, "gain", m.child.gain * 0.7),
    "mode": lambda m: m.train(not m.training),
    "list": lambda m: m.factors.append(0.5),
    "dict": lambda m: m.table.update(factor=m.table["factor"] + 0.5),
    "hook": lambda m: m.child.register_forward_hook(lambda module, inputs, output: 1.5 * output),
    "class": lambda m: setattr(m, "__class__", Doubled),
    "parametrization": lambda m: parametrize.register_parametrization(m.child, "mask", nn.Tanh()),
}


def gradients(result, params):
    return [part.tolist() for part in torch.autograd.grad(result.sum(), params, retain_graph=True)]


def same_in_both(run):
    ours, theirs = run(ode), run(torchdiffeq)
    assert ours == theirs
    return ours


def test_a_module_that_is_a_key_of_a_weak_table_is_still_found_there_in_backward():
    gains = weakref.WeakKeyDictionary()

    class LooksItselfUp(Field):
        def strength(self):
            return gains.get(self, 1.0) * super().strength()

    def run(library, gain=3.0):
        m = LooksItselfUp()
        gains[m], params = gain, [m.rate]
        result = solve(library, m, params)
        del m
        solve_again()
        assert len(gains) == 1
        return gradients(result, params)

    assert same_in_both(run) != run(torchdiffeq, gain=1.0)


def test_an_attribute_set_just_before_del_reaches_backward():
    def run(library, k=3):
        m = Field()
        solution, rate = library.odeint_adjoint(m, torch.ones(2), TIMES, **STEPS), m.rate
        m.k = k
        del m
        return gradients(solution, [rate])

    assert same_in_both(run) != run(torchdiffeq, k=1)


@pytest.mark.parametrize("deleted", [True, False])
@pytest.mark.parametrize(("change", "form"), list(zip(CHANGES, itertools.cycle(FORMS))))
def test_a_change_after_the_solve_reaches_backward(form, change, deleted):
    def run(library):
        m = Field()
        params = list(m.parameters())
        result = m.solution = FORMS[form](library, m, params)
        CHANGES[change](m)
        if deleted:
            del m
        solve_again()
        return gradients(result, params), gradients(result, params)

    same_in_both(run)


# Each takes something from the module, and returns an edit to make through it once the module has gone.
LATE_EDITS = {
    "list": lambda m: partial(m.factors.append, 0.5),
    "dict": lambda m: partial(m.table.update, factor=2.0),
    "attributes": lambda m: partial(vars(m).update, k=3.0),
    "submodule": lambda m: partial(setattr, m.child, "gain", 2.0),
    "tensor": lambda m: partial(m.shift.add_, m.rate),
    "hook": lambda m: CHANGES["hook"](m).remove,
}


@pytest.mark.parametrize("edit", LATE_EDITS)
def test_an_edit_through_another_name_counts_after_del(edit):
    def run(library):
        m = Field()
        params = list(m.parameters())
        result = m.table["solution"] = solve(library, m, params)
        late_edit = LATE_EDITS[edit](m)
        del m
        solve_again()
        before = gradients(result, params)
        late_edit()
        del late_edit
        return before, gradients(result, params)

    before, after = same_in_both(run)
    assert before != after


@pytest.mark.parametrize("seed", range(12))
def test_random_sequences(seed):
    def run(library):
        choose = random.Random(seed).choice
        m, results, late_edits, seen = Field(), [], [], []
        params = list(m.parameters())
        for action in ["solve", *(choose(["solve", "change", "change", "alias", "backward"]) for _ in range(6))]:
            if action == "solve":
                results.append(FORMS[choose(["module", "parent", "object", "lambda", "partial"])](library, m, params))
                m.solution = m.table[len(results)] = results[-1]
            elif action == "change":
                CHANGES[choose(list(CHANGES))](m)
            elif action == "alias":
                late_edits.append(LATE_EDITS[choose(list(LATE_EDITS))](m))
            else:
                seen.append(gradients(choose(results), params))
        if choose([True, False, False]):
            m.itself = m
        if choose([True, True, False]):
            del m
        solve_again()
        while late_edits:
            seen.append(gradients(choose(results), params))
            late_edits.pop()()
        return repr([*seen, gradients(sum(results), params)])  # as text, for nan

    same_in_both(run)


def rebound_by_the_owner(library, params):
    m, k = Field(), 1.0
    result = solve(library, lambda t, y: k * params[0] * m(t, y), params)
    m, k = Doubled(), 3.0
    return result


def rebound_in_a_loop(library, params):
    results = []
    for kind in (Field, Doubled):
        m = kind()
        results.append(solve(library, lambda t, y: params[0] * m(t, y), params))  # noqa: B023
    return results[0]


def rebound_by_a_sibling(library, params):
    m = Field()

    def replace():
        nonlocal m
        m = Doubled()

    result = solve(library, lambda t, y: params[0] * m(t, y), params)
    replace()
    return result


def edited_in_a_captured_list(library, params):
    fields = [Field()]
    result = solve(library, lambda t, y: params[0] * fields[0](t, y), params)
    fields[0] = Doubled()
    return result


def edited_in_a_partial(library, params):
    func = partial(lambda t, y, m: params[0] * m(t, y), m=Field())
    result = solve(library, func, params)
    func.keywords["m"] = Doubled()
    return result


def replaced_in_a_parent(library, params):
    parent = Parent(Field())
    result = solve(library, lambda t, y: params[0] * parent(t, y), params)
    parent.field = Doubled()
    return result


@pytest.mark.parametrize(
    "program",
    [
        rebound_by_the_owner,
        rebound_in_a_loop,
        rebound_by_a_sibling,
        edited_in_a_captured_list,
        edited_in_a_partial,
        replaced_in_a_parent,
    ],
)
def test_swapping_the_module_reaches_backward(program):
    def run(library):
        params = [nn.Parameter(torch.ones(2))]
        result = program(library, params)
        solve_again()
        return gradients(result, params)

    same_in_both(run)


def test_what_one_backward_writes_reaches_the_next():
    class Drifting(Field):
        def forward(self, t, y):
            self.k += 0.125
            return super().forward(t, y)

    def run(library):
        m = Drifting()
        params = [m.rate]
        first, second = solve(library, m, params), solve(library, m, params)
        del m
        return gradients(first, params), gradients(first + second, params), gradients(first, params)

    same_in_both(run)


def test_callbacks_are_the_ones_of_the_solve():
    def run(library):
        m, calls = Field(), []
        m.callback_step_adjoint = lambda *_: calls.append("old")
        result = solve(library, m, [m.rate])
        m.callback_step_adjoint = lambda *_: calls.append("new")
        result.sum().backward()
        return calls

    assert same_in_both(run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_del_with_gradients_off(mode):
    def run(library):
        m = Field()
        params = [m.rate]
        result, m.solution = solve(library, m, params), solve(library, m, params)
        m.shift = m.rate + 1
        with mode():
            del m
            solve_again()
        return gradients(result, params)

    same_in_both(run)


def with_a_replaced_dict(library, m):
    result = solve(library, m, [m.rate])
    m.__dict__ = {**vars(m), "k": 3.0}
    return result


def with_replaced_defaults(library, m):
    def func(t, y, k=1.0):
        return k * m(t, y)

    result = solve(library, func, [m.rate])
    func.__defaults__ = (3.0,)
    return result


def with_a_later_solution(library, m):
    rate = m.rate
    result = solve(library, m, [rate])
    m.shift = solve(library, lambda t, y: rate * y, [rate])
    return result


@pytest.mark.parametrize("program", [with_a_replaced_dict, with_replaced_defaults, with_a_later_solution])
def test_a_change_to_a_callable_that_only_the_graph_holds_reaches_backward(program):
    def run(library):
        m = Field()
        params, result = [m.rate], program(library, m)
        del m
        solve_again()
        return gradients(result, params)

    same_in_both(run)
