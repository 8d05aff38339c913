"""The explanation, the fix and the edits for each kind of leak that a snapshot can show.

The report prints an explanation right below the blamed line, which is its subject. So it starts with a verb.
Code that belongs to one framework comes from that framework's `Wording`.
"""

import itertools
import re
from dataclasses import replace

from unleak.edits import Action, Edit
from unleak.findings import Advice
from unleak.frameworks import GRADIENT_ATTRIBUTES
from unleak.heap.shape import Operation, Wording
from unleak.protocol import NATIVE_COMMAND
from unleak.snapshot.carriers import Carrier
from unleak.snapshot.spelling import Case, listed

COLLECT = "If you cannot change this code, call `unleak.collect()` regularly, or run with `--collect`."
_MOST_QUOTED = 4
_SMALL_CACHE = Edit(Action.REDECORATE, "functools.lru_cache(maxsize=8)")
_MAY_BE_INTENDED = "No graph is involved, so this may be intended."
# An update that has several of these operations is described by the first.
_OPERATIONS = (Operation.WRITE, Operation.OTHER, Operation.JOIN, Operation.SCALE, Operation.ADD)

EXIT_HANDLERS = Advice(
    "registers another exit handler every step. `atexit` keeps each handler, and everything that it refers to, "
    "until the program exits.",
    "Pass the same function to `atexit.unregister` when you are done with the object, or register only one handler.",
    (Edit(Action.UNDO, "unregister", "register"),),
)
CHAINED_HANDLERS = Advice(
    "sets a signal handler that refers to the previous one, so every earlier handler stays in memory with its data.",
    "Set the handler once, outside the loop, or restore the previous one with `signal.signal` when you are done.",
)
NESTED_WRAPPERS = Advice(
    "wraps the previous step's wrapper, so every earlier wrapper stays in memory with the variables that it captures. "
    + _MAY_BE_INTENDED,
    "If it is not intended, wrap the original function only once, or restore it at the end of the step.",
)


def with_cleanup(words: Advice, fix: str, edits: tuple[Edit, ...], is_second_choice: bool) -> Advice:
    """Recommend the holder's own cleanup method, such as `reset()`, after the usual fix or instead of it."""
    if is_second_choice:
        fix, edits = f"{words.fix} {fix}", words.edits + edits
    return Advice(words.explanation, fix, edits)


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _or_stop_recording(case: Case, fix: str, edits: tuple[Edit, ...]) -> tuple[str, tuple[Edit, ...]]:
    """Add the option of recording no graph at all. It comes first if the loop never runs backward.

    Otherwise only `unleak fix` tries it, last, because some part of the step may still need no graph.
    """
    no_grad = case.wording.no_grad
    stop = (Edit(Action.UNDER, no_grad),) if no_grad else ()
    if not case.needs_no_graph:
        return _capitalised(fix), edits + stop
    where = " inside this thread (the setting is per thread)" if case.in_worker_thread else ""
    return f"Backward never runs in this loop. Put it under `{no_grad}`{where}, or {fix}", stop + edits


def kept_graph(case: Case, saves_tensors: bool, is_mostly_values: bool) -> Advice:
    explanation = f"{case.keeps} each step's {case.wording.graph}"
    if saves_tensors:
        explanation += ", and the tensors that it saved for backward."
    elif case.runs_backward and case.wording.no_grad:
        explanation += ". Backward frees the saved tensors, but the graph's nodes stay in memory."
    else:
        explanation += "."
    fix = f"{case.verb} {case.without_graph}."
    if is_mostly_values and not case.pins_base:
        fix += f" Most of the growth is the values themselves, though, so also keep fewer of them in `{case.holder}`."
    if case.pins_base and not case.is_scalar:  # without a graph, the view would still keep its base
        return Advice(explanation, _capitalised(fix), case.detaching)
    return Advice(explanation, *_or_stop_recording(case, fix, case.detaching))


def node_state(case: Case, node: Wording, attribute: str, line: int | None) -> Advice:
    state, place = node.node + attribute, f" (line {line})" if line else ""
    return Advice(
        f"{case.keeps} each step's {node.graph}, and with it `{state}`{place}. "
        f"Backward frees saved tensors, but not the attributes of a `{node.node}`.",
        _capitalised(f"{case.verb} {case.without_graph}. ") + node.release.format(state),
        (*case.detaching, *node.release_edits),
    )


def spent_state(holder: str, node: Wording, attribute: str, nbytes: int) -> Advice:
    state = node.node + attribute
    return Advice(
        f"keeps {nbytes / 1e6:,.1f} MB in `{state}` after backward has run, for as long as `{holder}` exists. "
        "This does not grow, but it raises the next step's peak memory.",
        node.release.format(state),
    )


def growing_graph(case: Case, carrier: Carrier, others: list[Case]) -> Advice:
    """The advice depends on how the old value is combined with the new one."""
    holder = f"`{case.holder}`" if case.is_named else "the running result"
    edits = case.wrapped(case.wording.detach)
    # If the old value is the only input that has a graph, detaching the other inputs would change nothing.
    operations = frozenset([Operation.OTHER]) if carrier.is_only_source else carrier.operations
    match next((each for each in _OPERATIONS if each in operations), Operation.ADD):
        case _ if case.holder.endswith(GRADIENT_ATTRIBUTES):
            how = f"accumulates a gradient that has its own graph into {holder}"
            fix, edits = case.wording.gradient_fix, (Edit(Action.AT_END, case.wording.clear_gradient, case.holder),)
        case Operation.WRITE:
            how = f"writes a value that has a graph into {holder}"
            fix = f"write {case.spelled(case.wording.detach, 'a detached value')}."
        case Operation.JOIN:
            how = f"concatenates a value that has a graph onto {holder}"
            fix = "detach each part before you concatenate it."
        case Operation.SCALE:
            how = f"computes {holder} from its previous value, graph included"
            no_grad = case.wording.no_grad and f", or update it under `{case.wording.no_grad}`"
            fix = f"detach what goes into it{'' if case.needs_no_graph else no_grad}."
        case Operation.ADD:
            how = f"adds a value that has a graph to {holder}"
            fix, edits = f"{'store' if case.value_has_holder else 'add'} {case.without_graph}.", case.detaching
        case _:
            how = f"carries {holder} into the next step together with its graph"
            fix, edits = _cut_history(case, others, is_optimised=carrier.is_only_source and case.runs_backward)
    return Advice(f"{how}, so one graph spans every step and is never freed.", *_or_stop_recording(case, fix, edits))


def _cut_history(case: Case, others: list[Case], is_optimised: bool) -> tuple[str, tuple[Edit, ...]]:
    """Detach the carried values between steps. One that is being optimised must then require gradients again."""
    detached = case.wording.detach
    tracked = case.wording.track.format(detached)
    forms = [tracked] if is_optimised else [detached]
    if case.runs_backward and tracked not in forms:
        forms.append(tracked)
    if case.is_named:
        named = list({each.holder: each for each in (case, *others) if each.is_named}.values())
        quoted = [f"`{each.reassignment(forms[0]).replace('{}', each.holder)}`" for each in named[:_MOST_QUOTED]]
        rest_named = [f"`{each.holder}`" for each in named[_MOST_QUOTED:]]
        way = listed(quoted) + (f", and the same for {listed(rest_named)}" if rest_named else "")
        edits = []
        # Try both ends of the step: the value may be None at the start, and the updating method may have no loop.
        for form, action in itertools.product(forms, (Action.BEFORE, Action.AT_END)):
            first, *rest = (Edit(action, each.reassignment(form), each.holder) for each in named)
            edits.append(replace(first, together=tuple(rest)))
    else:
        way = f"pass on {case.spelled(forms[0], 'a detached value')}"
        edits = [edit for form in forms for edit in case.wrapped(form)]
    after = case.wording.after_cut if case.runs_backward and not is_optimised else ""
    return f"cut the graph between steps: {way}.{after}", tuple(edits)


def kept_expression(case: Case, wording: Wording) -> Advice:
    return Advice(
        f"{case.keeps} a lazy value that was never evaluated, so every array that it depends on stays in memory.",
        f"Evaluate it first, with `{wording.evaluate.format(case.value or '...')}`.",
        (Edit(Action.AFTER, wording.evaluate, case.value or case.holder), *case.as_number),
    )


def growing_expression(case: Case, wording: Wording) -> Advice:
    return Advice(
        f"computes `{case.holder}` from its previous value but never evaluates it, so one lazy expression spans "
        "every step and keeps all its input arrays in memory.",
        f"Evaluate it at each step: `{wording.evaluate.format(case.holder)}`.",
        (Edit(Action.AFTER, wording.evaluate, case.holder),),
    )


def kept_tape(case: Case) -> Advice:
    tape = case.wording.graph
    return Advice(
        f"{case.keeps} each step's {tape}, and every array that it saved for the backward pass.",
        f"Use the {tape} within its step, and keep only the gradients or numbers that you need.",
        case.detaching,
    )


def reused_tape(case: Case) -> Advice:
    return Advice(
        f"records every step on the same tape, so `{case.holder}` keeps the arrays of all earlier steps.",
        "Make a new tape for each step.",
        (Edit(Action.RENEW, subject=case.holder),),
    )


def piled_hooks(case: Case) -> Advice:
    return Advice(
        f"registers another hook every step and never removes it. `{case.holder}` keeps every hook and the data "
        "that it refers to, and all of them run.",
        "Register the hook once, outside the loop, or keep the handle that the call returns and `.remove()` it.",
        (Edit(Action.RELEASE, "{}.remove()", "handle"),),
    )


def pinned_base(case: Case) -> Advice:
    copy = case.spelled(case.wording.number if case.is_scalar else case.wording.copy, "a copy")
    warning = " Detaching is not enough, because the result shares the same memory." if case.wording.no_grad else ""
    return Advice(
        f"{case.keeps} a small view of a large array, and the view keeps the whole array in memory.",
        _capitalised(f"{case.verb} {copy}.{warning}"),
        (*case.as_number, *case.wrapped(case.wording.copy)),
    )


def unbounded_cache(function: str, keyed_on_self: bool) -> Advice:
    if keyed_on_self:
        return Advice(
            f"caches `{function}` with `self` in the key, so the cache keeps every instance that has called it.",
            "Cache a static method or a plain function that takes only the values it needs, "
            "or keep the result on the instance. A small `maxsize` at least limits the growth.",
            (_SMALL_CACHE,),
        )
    return Advice(
        f"caches `{function}`, which gets new arguments every step, so the cache keeps every argument and result.",
        f"Give the cache a small `maxsize`, or call `{function}.cache_clear()`. "
        "An argument that is hashed by identity, as a tensor is, makes a new key even if its values are the same.",
        (_SMALL_CACHE,),
    )


def stored_exception(case: Case) -> Advice:
    text = f"`str({case.value})`" if case.value else "`str(...)`"
    return Advice(
        f"{case.keeps} an exception, whose traceback keeps the local variables of every function that it came through.",
        _capitalised(f"{case.verb} its text instead: {text} or `traceback.format_exc()`."),
        case.wrapped("str({})", Action.CONVERT),
    )


def stored_frames(case: Case) -> Advice:
    return Advice(
        f"{case.keeps} a stack frame or an unfinished generator, and with it all its local variables.",
        f"Copy out the values that you need and remove it from `{case.holder}`, or `.close()` the generator.",
    )


def stranded_thread(waits_in: str, line: int | None, library: str | None) -> Advice:
    where = f"`{waits_in}`" + (f" (line {line})" if line else "")
    return Advice(
        f"starts a thread that never ends. Each such thread is still in {where}, and keeps all its variables.",
        f"Close or shut down the {library} object that owns the thread when you are done with it, or make only one."
        if library
        else "Let each thread finish, even when its consumer stops early: set a `threading.Event` in a `finally`, "
        "and have the thread check it between waits that have a `timeout`.",
    )


def endless_recursion(function: str) -> Advice:
    return Advice(
        f"recurses one level deeper every step, and each unfinished call of `{function}` keeps its local variables.",
        "Write it as a loop, or `del` the large variables before this line.",
    )


def kept_referent(case: Case, referent: str, is_finalizer: bool) -> Advice:
    if is_finalizer:
        return Advice(
            f"sets up a finalizer that refers to the {referent} that it waits for, so the {referent} is never freed.",
            "Give the finalizer a plain function and only the arguments that it needs: no bound method, "
            "and not the object itself.",
        )
    return Advice(
        f"adds an entry to the weak container `{case.holder}` that refers back to its own {referent}. "
        f"So the {referent} is never freed, and the entry is never removed.",
        f"Store something that does not lead back to the {referent}, such as a copy, or skip the entry.",
    )


def stored_data(case: Case) -> Advice:
    return Advice(
        f"{case.keeps} more plain data in `{case.holder}` every step. {_MAY_BE_INTENDED}",
        f"If it is not intended, keep less in `{case.holder}`: a running total, only the latest items, or a file on "
        "disk.",
    )


def cycle(closing: Advice, value: str | None, is_hidden: bool) -> Advice:
    """Complete `closing`, the advice about the reference that closes the cycle. `value` is what its line stores."""
    fate = (
        "This cycle passes through the autograd graph, which Python's garbage collector cannot see into, "
        "so it is never freed."
        if is_hidden
        else "Only Python's garbage collector can free this cycle, and it is triggered by the number of objects, "
        "not by their size."
    )
    fix = closing.fix.replace("{value}", value) if value else re.sub(r"`\{value\}(.+?)`", r"it with `\1`", closing.fix)
    edits = [replace(edit, subject=value or "") if edit.action is Action.WRAP else edit for edit in closing.edits]
    edits.append(Edit(Action.AT_STEP_END, "unleak.collect()" if is_hidden else "gc.collect()"))
    return Advice(f"{closing.explanation}. {fate}", f"{fix} {COLLECT}" if is_hidden else fix, tuple(edits))


def librarys_cycle(library: str) -> Advice:
    return Advice(
        f"leaves arrays in a reference cycle of {library}'s own objects. Only Python's garbage collector can free "
        "them, and it is triggered by the number of objects, not by their size.",
        f"Call `gc.collect()` every few steps, and tell {library}'s maintainers of the cycle.",
        (Edit(Action.AT_STEP_END, "gc.collect()"),),
    )


def stored_result_advice(name: str, wording: Wording) -> Advice:
    return Advice(
        f"stores a value in `{name}` whose graph refers back to the object that stores it",
        f"Store `{wording.detach.format('{value}')}`, or set `{name}` to None when you are done with it.",
        (Edit(Action.WRAP, wording.detach),),
    )


def closure_advice(variable: str, wording: Wording) -> Advice:
    return Advice(
        f"attaches a function that captures `{variable}`, and `{variable}` in turn refers to that function",
        f"Compute what the function needs beforehand, or let it capture a detached copy, not `{variable}` itself.",
        (Edit(Action.CAPTURE, wording.detach, variable),),
    )


def recursion_advice(name: str) -> Advice:
    return Advice(
        f"defines an inner function that calls itself, so `{name}` refers to itself and keeps all that it captures",
        f"Move `{name}` to the top level and pass it what it needs, or end the outer function with `del {name}`.",
    )


def exception_advice(name: str) -> Advice:
    return Advice(
        f"keeps an exception in `{name}`, and its traceback refers back to this call and all its local variables",
        f"Keep only the exception's text, or `del {name}` before the function returns.",
        (Edit(Action.CONVERT, "str({})"), Edit(Action.AT_END, "{} = None", name)),
    )


def bound_method_advice(name: str) -> Advice:
    return Advice(
        f"stores one of the object's own bound methods in `{name}`, so the object refers to itself",
        "Look the method up when you need it, or store the plain function or a `weakref.WeakMethod`.",
    )


def plain_cycle_advice(name: str) -> Advice:
    return Advice(
        f"closes a reference cycle through `{name}`",
        f"Store a `weakref` there, or clear `{name}` when you are done with the object.",
    )


def native_growth(class_name: str) -> Advice:
    return Advice(
        f"creates a new {class_name} every step that is never freed. No Python object refers to it, so native code "
        "holds it.",
        "Check the compiled extensions that receive this value, and pass them a detached copy. "
        f"To find the call that allocates it, run `{NATIVE_COMMAND}`.",
    )


def unexplained_growth(has_line: bool) -> Advice:
    what = "allocates memory that stays in use" if has_line else "Memory in use keeps growing"
    return Advice(
        f"{what}, and no Python object, array or graph holds it. It belongs to native code, "
        "such as a compiled extension or a library's own cache.",
        f"To find the call that allocates it, run `{NATIVE_COMMAND}` for a few seconds or more. If the shapes of "
        "your inputs keep changing, try fixed shapes first: convolution libraries cache a kernel for each shape.",
    )
