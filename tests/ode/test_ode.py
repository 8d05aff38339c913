"""`unleak.ode` gives torchdiffeq's results, and holds a callable exactly as long as a backward can need it."""

import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torchdiffeq
from conftest import TORCH
from support.ode import new_program, node_counts, solve_again  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

from unleak import ode

TIMES = torch.tensor([0.0, 0.5, 1.0])
LOOSE = {"rtol": 1e-2, "atol": 1e-2}
needs_node_counts = pytest.mark.usefixtures("node_counts")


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


def back_until_doubled(library, model):
    """The event's solution, for a tuple state and falling time."""
    keywords = {"event_fn": lambda t, y: y[0][0] - 2, "reverse_time": True, "odeint_interface": library.odeint_adjoint}
    return library.odeint_event(model, (torch.ones(2), torch.ones(2)), TIMES[0], **LOOSE, **keywords)[1]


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
    "reversed event": back_until_doubled,
    "event_fn": lambda library, m: solve(library, m, t=TIMES[:2], event_fn=m.halved)[1],
    "half-changed import": lambda library, m: until_halved(library, m, odeint_interface=torchdiffeq.odeint_adjoint),
}
PLACES = {
    "submodule": lambda m, solution: setattr(m.child, "solution", solution),
    "list": lambda m, solution: m.history.append({"solution": solution}),
    "buffer": lambda m, solution: m.buffer.copy_(solution[-1]),
    "any other object": lambda m, solution: setattr(m, "last", SimpleNamespace(solution=solution)),
    "a list with two owners": lambda m, solution: setattr(m.child, "history", m.history) or m.history.append(solution),
}


def total(solution):
    return sum(part.sum() for part in solution) if isinstance(solution, tuple) else solution.sum()


@pytest.mark.parametrize("form", FORMS)
def test_a_deleted_module_lives_until_the_last_backward(form):
    def run(library):
        model = Watched()
        solution = model.solution = FORMS[form](library, model)
        rate, alive = model.rate, weakref.ref(model)
        del model
        total(solution).backward(retain_graph=True)
        solve_again()
        assert alive() is not None
        total(solution).backward()
        return alive() is not None, total(solution).item(), rate.grad.tolist()

    ours, theirs = run(ode), run(torchdiffeq)
    assert (ours[0], theirs[0]) == (False, True)
    assert ours[1:] == theirs[1:]


@pytest.mark.parametrize("library", [ode, torchdiffeq])
@pytest.mark.parametrize("form", FORMS)
@needs_node_counts
def test_the_next_solve_frees_a_module_whose_backward_never_ran(form, library):
    model = Watched()
    model.solution = FORMS[form](library, model)
    rate = weakref.ref(model.rate)
    del model
    solve_again()
    assert (rate() is None) == (library is ode)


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
@needs_node_counts
def test_parameters_are_freed_wherever_the_solution_is_stored(place, library):
    model = Decay()
    PLACES[place](model, solve(library, model))
    rate = weakref.ref(model.rate)
    del model
    solve_again()
    assert (rate() is None) == (library is ode)


@pytest.mark.parametrize("library", [ode, torchdiffeq])
@needs_node_counts
def test_a_parent_that_stores_the_solution_is_freed(library):
    parent = Wrapper(Decay())
    parent.solution = solve(library, parent.forward, adjoint_params=parent.parameters())
    rate = weakref.ref(parent.func.rate)
    del parent
    solve_again()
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
    solve_again()
    solution.sum().backward()
    return rate.grad.tolist()


def earlier_solution(library, model):
    return solve(library, partial(Decay.forward, model), adjoint_params=[model.rate], method="euler")[-1]


def derived_weight(library, model):
    return model.rate.exp()


@pytest.mark.parametrize("start", [0, 0.5])
@pytest.mark.parametrize("make_drive", [derived_weight, earlier_solution])
def test_gradients_flow_through_attributes_that_func_computes_with(make_drive, start):
    ours, theirs = (gradient_without_the_module(library, make_drive, start) for library in (ode, torchdiffeq))
    assert ours == theirs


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


def test_a_kept_history_costs_no_more_tensors_than_with_torchdiffeq():
    def tensors():
        return sum(type(candidate) is torch.Tensor for candidate in gc.get_objects(0))

    def run(library):
        model, before = Decay(), tensors()
        model.history += [solve(library, model, method="euler") for _ in range(10)]
        return tensors() - before

    assert 10 <= run(ode) <= run(torchdiffeq)


def test_a_backward_that_raised_can_be_tried_again():
    def run(library):
        model = Decay()
        solution = solve(library, model)
        model.child = None
        with pytest.raises(TypeError):
            solution.sum().backward()
        model.child = nn.Identity()
        solution.sum().backward()
        return model.rate.grad.tolist()

    assert run(ode) == run(torchdiffeq)


@needs_node_counts
def test_a_backward_that_raised_does_not_leak_the_module():
    model = Decay()
    model.solution = solve(ode, model, adjoint_options={"max_num_steps": 0})
    with pytest.raises(AssertionError, match="max_num_steps"):
        model.solution.sum().backward()
    alive = weakref.ref(model)
    del model
    solve_again()
    assert alive() is None


@pytest.mark.parametrize("form", ["direct", "tuple", "event"])
def test_a_second_backward_raises_the_usual_error(form):
    solution = FORMS[form](ode, Decay())
    total(solution).backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        total(solution).backward()


def twice_differentiated(library, model):
    solution = solve(library, model)
    (slope,) = torch.autograd.grad((solution * model.rate).square().sum(), model.rate, create_graph=True)
    slope.sum().backward()


def through_one_output_at_a_time(library, model):
    first, second = FORMS["tuple"](library, model)
    first.sum().backward(retain_graph=True)
    del first
    solve_again()
    second.sum().backward()


def after_a_backward_that_passed_it_by(library, model):
    solution, other = solve(library, model), torch.ones(2, requires_grad=True)
    (solution + other).sum().backward(inputs=[other])
    solution.sum().backward()


def checkpointed(library, model, use_reentrant):
    def block(y0):
        return solve(library, partial(model), y0, adjoint_params=[model.rate])[-1]

    run = partial(checkpoint, block, use_reentrant=use_reentrant)
    run(run(torch.ones(2, requires_grad=True))).sum().backward()


BACKWARDS = {
    "double backward": twice_differentiated,
    "several outputs": through_one_output_at_a_time,
    "partial backward": after_a_backward_that_passed_it_by,
    "reentrant checkpoint": partial(checkpointed, use_reentrant=True),
    "non-reentrant checkpoint": partial(checkpointed, use_reentrant=False),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_every_way_to_run_backward_gives_torchdiffeqs_gradient(name):
    def run(library):
        BACKWARDS[name](library, model := Decay())
        return model.rate.grad.tolist()

    assert run(ode) == run(torchdiffeq)


def stored_solution(model):
    model.solution = solve(ode, model, method="euler")[-1]
    return model.solution


def test_a_graph_that_only_compiled_code_holds_is_not_released():
    model, future = Decay(), torch.futures.Future()
    future.set_result(stored_solution(model) + 1)
    rate = model.rate
    del model
    solve_again()
    future.value().sum().backward()
    assert rate.grad is not None


@needs_node_counts
def test_a_finalizer_sees_a_whole_module():
    class Final(Decay):
        def __del__(self):
            seen.append(self.solution.shape)

    seen = []
    stored_solution(Final())
    solve_again()
    assert seen == [(2,)]


SELF_REFERENCES = {
    "bound method": lambda m: setattr(m, "step", m.forward),
    "parent": lambda m: vars(m.child).update(parent=m),
    "hook": lambda m: m.child.register_forward_hook(lambda module, inputs, output: m.rate * output),
}


@pytest.mark.parametrize("name", SELF_REFERENCES)
@needs_node_counts
def test_a_module_that_refers_to_itself_is_left_whole_for_pythons_collector(name):
    model = Decay()
    SELF_REFERENCES[name](model)
    stored_solution(model)
    alive = weakref.ref(model)
    del model
    solve_again()
    with pytest.raises(RuntimeError, match="only weak references led to its solution"):
        alive().solution.sum().backward()
    gc.collect(0)
    assert alive() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@needs_node_counts
def test_a_solve_without_gradients_also_frees_earlier_ones(mode):
    alive = weakref.ref(stored_solution(Decay()))
    with mode():
        solve_again()
    assert alive() is None


@pytest.fixture
def visits(monkeypatch):
    """How many objects each search for unreachable solves has visited."""

    def counted(nodes):
        found = search(nodes)
        counts.append(found.live_objects + found.garbage_objects)
        return found

    counts, search = [], ode.find_unreachable
    monkeypatch.setattr(ode, "find_unreachable", counted)
    return counts


@needs_node_counts
def test_a_loop_that_drops_modules_stays_flat_and_does_not_visit_their_data_set(visits):
    data, alive = [[index] for index in range(20_000)], weakref.WeakSet()
    for _ in range(150):
        model = Decay()
        model.data = data
        alive.add(model)
        kept = stored_solution(model)  # so the previous module is still in use during each solve
        assert len(alive) <= 2
    assert kept.grad_fn is not None and max(visits) < 500


@needs_node_counts
def test_the_search_does_not_grow_quadratically_with_a_chain_of_solves(visits):
    state = torch.ones(2)
    for _ in range(300):
        state = solve(ode, Decay(), state, TIMES[:2], method="euler")[-1]
    one_search = ode.find_unreachable(ode._solves._nodes.valuerefs()).live_objects
    assert one_search > 300 * 50 and sum(visits[:-1]) < 3 * one_search  # a search at each solve would cost 150 times


def test_training_and_repeated_solves_of_one_module_search_nothing(visits):
    for _ in range(3):
        model = Decay()
        sum(stored_solution(model) for _ in range(3)).sum().backward()
    assert sum(visits) == 0


@needs_node_counts
def test_a_solve_made_while_others_are_released_is_kept_though_it_has_a_freed_ones_address():
    """A finalizer stands for another thread, which may run at the same moment."""
    kept, first, witness = [], Decay(), Decay()
    stored_solution(first)
    first.history += [witness, *(solve(ode, Decay()) for _ in range(5))]  # freed as soon as `first` is released
    weakref.finalize(witness, lambda: kept.extend(solve(ode, Decay()) for _ in range(20)))
    del first, witness
    solve(ode, Decay())
    assert len(kept) == 20
    for solution in kept:
        solution.sum().backward()


def test_threads_that_solve_at_once_do_not_release_each_others_solves():
    def train(wait):
        slopes = []
        for _ in range(15):
            model = Decay()
            rate, solution = model.rate, stored_solution(model) * 2
            del model
            wait()
            stored_solution(Decay())  # garbage
            solution.sum().backward()
            slopes.append(rate.grad.tolist())
        return slopes

    expected, meeting = train(lambda: None), threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, [meeting.wait] * 3)) == [expected] * 3


def test_exit_is_silent(workspace):
    source = """
        from unleak.ode import odeint_adjoint
        start, times = torch.ones(8), torch.ones(2).cumsum(0)
        model.solution = odeint_adjoint(lambda t, y: y * model[2].bias, start, times, adjoint_params=model.parameters())
        torch.kept = model.solution
    """
    outcome = workspace.python(workspace.write(source, prelude=TORCH))
    assert (outcome.status, outcome.stderr) == (0, "")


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
