import gc
import inspect
import weakref
from functools import partial

import pytest
import torch
import torchdiffeq
from torch import nn

from unleak import ode

TIMES = torch.tensor([0.0, 0.5, 1.0])
LOOSE = {"rtol": 1e-2, "atol": 1e-2}


@pytest.fixture(autouse=True)
def without_collector():
    gc.disable()
    yield
    gc.enable()


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor([0.7, 1.1]))
        self.child = nn.Identity()
        self.history = []
        self.buffer = torch.zeros(2)
        self.evaluations = 0

    def forward(self, t, y):
        self.evaluations += 1
        return tuple(-self.rate * part for part in y) if isinstance(y, tuple) else -self.rate * self.child(y)

    def halved(self, t, y):
        return y[0] - 0.5

    def norm(self, state):
        return max(part.abs().max() for part in state)


class Watched(Decay):
    def callback_step(self, t, y, dt):
        self.history.append(("forward", t.item()))

    def callback_accept_step_adjoint(self, t, y, dt):
        self.history.append(("adjoint", t.item()))


class Wrapper(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.func = func

    def forward(self, t, y):
        return self.func(t, y)


def solve(library, func, y0=None, t=TIMES, **keywords):
    return library.odeint_adjoint(func, torch.ones(2) if y0 is None else y0, t, **LOOSE, **keywords)


def until_halved(library, model, **keywords):
    return library.odeint_event(model, torch.ones(2), TIMES[0], event_fn=model.halved, **LOOSE, **keywords)[0]


FORMS = {
    "direct": solve,
    "indexed": lambda library, m: solve(library, m)[-1],
    "tuple": lambda library, m: solve(library, m, (torch.ones(2), torch.ones(3, 2))),
    "reversed": lambda library, m: solve(library, m, t=TIMES.flip(0)),
    "method": lambda library, m: solve(library, m.forward, adjoint_params=m.parameters()),
    "closure": lambda library, m: solve(library, lambda t, y: m(t, y), adjoint_params=m.parameters()),
    "default": lambda library, m: solve(library, lambda t, y, f=m: f(t, y), adjoint_params=m.parameters()),
    "partial": lambda library, m: solve(library, partial(Decay.forward, m), adjoint_params=m.parameters()),
    "wrapper": lambda library, m: solve(library, Wrapper(m)),
    "norm": lambda library, m: solve(library, m, adjoint_options={"norm": m.norm}),
    "event": until_halved,
    "adjoint event": lambda library, m: until_halved(library, m, odeint_interface=library.odeint_adjoint),
    "half-changed import": lambda library, m: until_halved(library, m, odeint_interface=torchdiffeq.odeint_adjoint),
}
PLACES = {
    "submodule": lambda m, solution: setattr(m.child, "solution", solution),
    "list": lambda m, solution: m.history.append({"solution": solution}),
    "buffer": lambda m, solution: m.buffer.copy_(solution[-1]),
}


def total(solution):
    return sum(part.sum() for part in solution) if isinstance(solution, tuple) else solution.sum()


@pytest.mark.parametrize("kind", [Decay, Watched])
@pytest.mark.parametrize("form", FORMS)
def test_del_frees_the_module_and_backward_works_from_the_solution(form, kind):
    def run(library):
        model = kind()
        solution = model.solution = FORMS[form](library, model)
        rate, alive = model.rate, weakref.ref(model)
        del model
        leaked = alive() is not None
        total(solution).backward(retain_graph=True)
        total(solution).backward()
        return leaked, total(solution).item(), rate.grad.tolist()

    ours, theirs = run(ode), run(torchdiffeq)
    assert (ours[0], theirs[0]) == (False, True)
    assert ours[1:] == theirs[1:]


@pytest.mark.parametrize("form", FORMS)
def test_counters_and_callbacks_reach_a_living_module_which_is_freed_after_backward(form):
    def run(library):
        model = Watched()
        for _ in range(2):
            model.solution = FORMS[form](library, model)
            total(model.solution).backward()
        return weakref.ref(model), model.evaluations, model.history, model.rate.grad.tolist()

    ours, theirs = run(ode), run(torchdiffeq)
    assert ours[1:] == theirs[1:]
    assert ours[0]() is None
    assert theirs[0]() is not None


@pytest.mark.parametrize("library", [ode, torchdiffeq])
@pytest.mark.parametrize("place", PLACES)
def test_parameters_are_freed_wherever_the_solution_is_stored(place, library):
    model = Decay()
    PLACES[place](model, solve(library, model))
    rate = weakref.ref(model.rate)
    del model
    assert (rate() is None) == (library is ode)


@pytest.mark.parametrize("library", [ode, torchdiffeq])
def test_a_parent_that_stores_the_solution_is_freed(library):
    parent = Wrapper(Decay())
    parent.solution = solve(library, parent.forward, adjoint_params=parent.parameters())
    rate = weakref.ref(parent.func.rate)
    del parent
    assert (rate() is None) == (library is ode)


@pytest.mark.parametrize("keep_all", [False, True])
@pytest.mark.parametrize("form", ["direct", "indexed", "closure", "event", "adjoint event"])
def test_solving_again_keeps_no_chain(form, keep_all):
    model, markers = Decay(), []
    for _ in range(4):
        model.solution = FORMS[form](ode, model)
        marker = model.solution.grad_fn.metadata["marker"] = torch.zeros(1)  # lives as long as the node
        markers.append(weakref.ref(marker))
        if keep_all:
            model.history.append(model.solution)
    assert [marker() is not None for marker in markers] == [keep_all, keep_all, keep_all, True]


class Driven(Decay):
    start = 0.0

    def forward(self, t, y):
        return super().forward(t, y) + (self.drive if t >= self.start else 0)


def gradient_without_the_module(library, make_drive, start):
    model = Driven()
    model.start = start
    model.drive = make_drive(library, model)
    solution, rate = solve(library, model, method="rk4"), model.rate
    del model
    solution.sum().backward()
    return rate.grad.tolist()


def earlier_solution(library, model):
    return solve(library, partial(Decay.forward, model), adjoint_params=[model.rate], method="euler")[-1]


def derived_weight(library, model):
    return model.rate.exp()


@pytest.mark.parametrize(("make_drive", "start"), [(derived_weight, 0), (derived_weight, 0.5), (earlier_solution, 0)])
def test_gradients_flow_through_attributes_that_func_computes_with(make_drive, start):
    ours, theirs = (gradient_without_the_module(library, make_drive, start) for library in (ode, torchdiffeq))
    assert ours == theirs


def test_a_gradient_lost_to_a_cut_is_an_error():
    with pytest.raises(RuntimeError, match="Keep func alive until backward"):
        gradient_without_the_module(ode, earlier_solution, start=0.5)


def test_a_closure_keeps_its_side_effects():
    def run(library):
        model, calls, count = Decay(), [], 0

        def func(t, y):
            nonlocal count
            count += 1
            calls.append(t.item())
            return model(t, y)

        solve(library, func, adjoint_params=model.parameters()).sum().backward()
        return calls, count, model.evaluations

    assert run(ode) == run(torchdiffeq)


def test_a_kept_history_costs_memory_in_proportion_to_its_length():
    def tensors():
        return sum(type(candidate) is torch.Tensor for candidate in gc.get_objects())

    model, before = Decay(), tensors()
    for _ in range(40):
        model.history.append(solve(ode, model, method="euler"))
    assert 40 <= tensors() - before < 40 * 6


def test_a_failed_backward_does_not_hold_the_module():
    model = Decay()
    model.solution = solve(ode, model, adjoint_options={"max_num_steps": 0})
    with pytest.raises(AssertionError, match="max_num_steps"):
        model.solution.sum().backward()
    alive = weakref.ref(model)
    assert alive() is not None
    del model
    assert alive() is None


@pytest.mark.parametrize("name", ode.__all__)
def test_signatures_match(name):
    def described(library):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(library, name)).parameters.values()]

    assert described(ode) == described(torchdiffeq)


@pytest.mark.parametrize(("func", "keywords"), [(lambda t, y: y, {}), (Decay(), {"method": "unknown"})])
def test_errors_match(func, keywords):
    messages = set()
    for library in (ode, torchdiffeq):
        with pytest.raises(ValueError) as caught:
            solve(library, func, **keywords)
        messages.add(str(caught.value))
    assert len(messages) == 1
