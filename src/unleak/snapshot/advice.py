"""The words of each diagnosis, and the edits that they describe."""

import itertools
import re
from dataclasses import replace

from unleak.edits import Action, Edit
from unleak.findings import Advice
from unleak.heap.shape import Operation, Wording
from unleak.protocol import NATIVE_COMMAND
from unleak.snapshot.carriers import Carrier
from unleak.snapshot.spelling import Case, listed

COLLECT = "If the code is not yours, call `unleak.collect()` now and then, or run with `--collect`."
_MOST_QUOTED = 4
_SMALL_CACHE = Edit(Action.REDECORATE, "functools.lru_cache(maxsize=8)")


def _sentence(opening: str, rest: str) -> str:
    return opening + rest if opening else rest[0].upper() + rest[1:]


def kept_graph(case: Case, saves_tensors: bool, is_mostly_data: bool) -> Advice:
    if not case.wording.no_grad:
        what = f"each step's {case.wording.graph}, with the arrays that no backward pass has released from it"
    elif case.no_grad:
        what = "a graph that each step records and never uses" + (", with all that it saved" if saves_tensors else "")
    elif saves_tensors:
        what = "each step's autograd graph, and the tensors that backward has not released from it"
    else:
        what = "each step's autograd graph. Backward frees a graph's saved tensors, but never its nodes"
    fix = _sentence("" if case.pins_base and not case.is_scalar else case.no_grad, f"{case.verb} {case.without_graph}.")
    if is_mostly_data and not case.pins_base:
        fix += f" Most of the growth is the values themselves, though, so also keep fewer of them in `{case.holder}`."
    is_view = case.pins_base and not case.is_scalar
    return Advice(f"{case.keeps} {what}.", fix, case.detaching if is_view else case.in_order(*case.detaching))


def node_state(case: Case, node: Wording, attribute: str, place: str) -> Advice:
    state = node.node + attribute
    return Advice(
        f"{case.keeps} each step's autograd graph, and with it `{state}`{place}. "
        f"Backward releases saved tensors, but not the attributes of a `{node.node}`.",
        _sentence("", f"{case.verb} {case.without_graph}. ") + node.release.format(state),
        (*case.detaching, *node.release_edits),
    )


def spent_state(holder: str, node: Wording, attribute: str, nbytes: int) -> Advice:
    state = node.node + attribute
    return Advice(
        f"keeps {nbytes / 1e6:,.1f} MB in `{state}` after backward has run, for as long as `{holder}` lives. "
        "It does not grow, but it adds to the peak of the next step.",
        node.release.format(state),
    )


def growing_graph(case: Case, carrier: Carrier, others: list[Case]) -> Advice:
    holder = f"`{case.holder}`" if case.is_named else "the running result"
    edits = case.wrapped(case.wording.detach)
    # If it is the only source of a graph, what goes into it has none to detach.
    operations = frozenset([Operation.OTHER]) if carrier.is_only_source else carrier.operations
    if case.holder.endswith(".grad"):
        edits = (Edit(Action.AT_END, case.wording.clear_gradient, case.holder),)
        how = f"accumulates a gradient that has a graph in {holder}, which then holds the graph of every step"
        fix = case.wording.gradient_fix
    elif Operation.WRITE in operations:
        how = f"writes a value that has a graph into {holder}, which makes the buffer part of every step's graph"
        fix = f"write {case.spelled(case.wording.detach, 'a detached value')}."
    elif operations <= {Operation.ADD}:
        how = f"adds a value that has a graph to {holder}, so the sum holds the graph of every step"
        fix, edits = f"{'store' if case.value_has_holder else 'add'} {case.without_graph}.", case.detaching
    elif operations <= {Operation.ADD, Operation.SCALE}:
        how = f"updates {holder} from its old value, so this running value holds the graph of every step"
        fix = f"detach what goes into it, or update it under `{case.wording.no_grad}`."
    elif Operation.JOIN in operations and Operation.OTHER not in operations:
        how = f"joins a value that has a graph onto {holder}, which then holds the graph of every step"
        fix = "detach each part before you join it."
    else:
        how = f"carries {holder} into the next step together with its graph, so one graph spans every step"
        fix, edits = _cut_history(case, others, is_optimised=carrier.is_only_source and case.runs_backward)
    return Advice(how + ".", _sentence(case.no_grad, fix), case.in_order(*edits))


def _cut_history(case: Case, others: list[Case], is_optimised: bool) -> tuple[str, tuple[Edit, ...]]:
    """Once it is detached, only another graph that goes into a value makes it one that backward reaches."""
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
        # At the start it may still be None, and a method that updates it may have no loop.
        for form, action in itertools.product(forms, (Action.BEFORE, Action.AT_END)):
            first, *rest = (Edit(action, each.reassignment(form), each.holder) for each in named)
            edits.append(replace(first, together=tuple(rest)))
    else:
        way = f"hand on {case.spelled(forms[0], 'a detached value')}"
        edits = [edit for form in forms for edit in case.wrapped(form)]
    after = case.wording.after_cut if case.runs_backward and not is_optimised else ""
    return f"cut the history between steps: {way}.{after}", tuple(edits)


def kept_expression(case: Case, wording: Wording) -> Advice:
    return Advice(
        f"{case.keeps} a value that was never evaluated. Its expression holds every array that it depends on.",
        f"Evaluate it first, with `{wording.evaluate.format(case.value or '...')}`.",
        (Edit(Action.AFTER, wording.evaluate, case.value or case.holder), *case.as_number),
    )


def growing_expression(case: Case, wording: Wording) -> Advice:
    return Advice(
        f"computes `{case.holder}` from its old value but never evaluates it, so one expression spans every step "
        "and holds every array that went into it.",
        f"Evaluate it at each step: `{wording.evaluate.format(case.holder)}`.",
        (Edit(Action.AFTER, wording.evaluate, case.holder),),
    )


def kept_tape(case: Case) -> Advice:
    record = case.wording.graph
    return Advice(
        f"{case.keeps} each step's {record}, and with it every array that was saved for the backward pass.",
        f"Use the {record} within its step, and keep only the gradients or numbers that you need.",
        case.detaching,
    )


def reused_tape(case: Case) -> Advice:
    return Advice(
        f"records on the same tape at every step, so `{case.holder}` keeps the arrays of all of them.",
        "Make a new tape for each step.",
        (Edit(Action.RENEW, subject=case.holder),),
    )


def piled_hooks(case: Case) -> Advice:
    return Advice(
        f"registers one more hook each time and never removes it. `{case.holder}` keeps every hook, "
        "with all that it refers to, and runs them all.",
        "Register it once, outside the loop, or keep the handle that the call returns and call `.remove()` on it.",
        (Edit(Action.RELEASE, "{}.remove()", "handle"),),
    )


def chained_handlers() -> Advice:
    return Advice(
        "sets a signal handler that keeps the one before it, and so all the earlier ones with what they refer to.",
        "Set it once, outside the loop, or put the earlier handler back with `signal.signal` when you are done.",
    )


def pinned_base(case: Case) -> Advice:
    copy = case.spelled(case.wording.number if case.is_scalar else case.wording.copy, "a copy")
    return Advice(
        f"{case.keeps} a small view of a large array, and a view keeps the whole of its base in memory.",
        _sentence("", f"{case.verb} {copy}. Detaching does not help, since it shares the same memory."),
        (*case.as_number, *case.wrapped(case.wording.copy)),
    )


def unbounded_cache(function: str, keyed_on_self: bool) -> Advice:
    if keyed_on_self:
        return Advice(
            f"caches `{function}` with `self` in the key, so the class keeps every instance that ever called it.",
            "Cache a static method or a plain function that takes only the values it needs, "
            "or keep the result on the instance. A small `maxsize` at least bounds it.",
            (_SMALL_CACHE,),
        )
    return Advice(
        f"caches `{function}`, and each step calls it with a new key, so it keeps every argument and every result.",
        f"Give the cache a small `maxsize`, or call `{function}.cache_clear()`. "
        "A tensor is a new key every time, because it is hashed by identity.",
        (_SMALL_CACHE,),
    )


def stored_exception(case: Case) -> Advice:
    text = f"`str({case.value})` or " if case.value else "`str` of it, or "
    return Advice(
        f"{case.keeps} an exception. Its traceback keeps the frames that it passed through, with all their locals.",
        _sentence("", f"{case.verb} the text: {text}`traceback.format_exc()`."),
        case.wrapped("str({})", Action.CONVERT),
    )


def stored_frames(case: Case) -> Advice:
    return Advice(
        f"{case.keeps} a frame or an unfinished generator, and so all of its locals.",
        f"Take out the values that you need and drop it from `{case.holder}`, or `.close()` the generator.",
    )


def stranded_thread(waits_in: str, line: int | None, library: str | None) -> Advice:
    where = f"`{waits_in}`" + (f" (line {line})" if line else "")
    return Advice(
        f"starts a thread that never ends. Each is still in {where}, and keeps all its variables.",
        f"Close or shut down the {library} object that owns the thread when you are done with it, or make only one."
        if library
        else "Let each thread finish, also when its consumer stops early: set a `threading.Event` in a `finally`, "
        "and have the thread check it between waits that have a `timeout`.",
    )


def endless_recursion(function: str) -> Advice:
    return Advice(
        f"goes one call deeper at every step, and each call of `{function}` that has not returned keeps its variables.",
        "Write it as a loop, or `del` the large variables before this line.",
    )


def exit_handlers() -> Advice:
    return Advice(
        "registers one more exit handler each time. `atexit` keeps each, with all that it refers to, until the end.",
        "Pass the same function to `atexit.unregister` when you are done with the object, or register only one.",
        (Edit(Action.UNDO, "unregister", "register"),),
    )


def kept_referent(case: Case, referent: str, is_finalizer: bool) -> Advice:
    if is_finalizer:
        return Advice(
            f"sets up a finalizer that refers to the very {referent} that it waits for, which can then never die.",
            "Give the finalizer a plain function and only what that needs: no bound method, and not the object itself.",
        )
    return Advice(
        f"adds an entry to the weak `{case.holder}` that refers to its own {referent}. "
        f"The {referent} can then never die, and so the entry stays.",
        f"Store something that does not lead back to the {referent}, such as a copy, or skip the entry.",
    )


def stored_data(case: Case) -> Advice:
    return Advice(
        f"{case.keeps} more plain data in `{case.holder}` at every step. No graph is involved, so this may be meant.",
        f"If it is not, keep less in `{case.holder}`: a running total, only the latest items, or a file on disk.",
    )


def nested_wrappers() -> Advice:
    return Advice(
        "makes a function that calls the one from the step before, so each keeps all the earlier ones with what they "
        "capture. No graph is involved, so this may be meant.",
        "If it is not, wrap the original function only once, or put it back when the step is done with the wrapper.",
    )


def cycle(closing: Advice, value: str | None, is_hidden: bool) -> Advice:
    fate = (
        "The cycle passes through the autograd graph, where Python's collector cannot follow: it is never freed."
        if is_hidden
        else "Only Python's collector can free such a cycle, and it runs by object counts, not by bytes."
    )
    fix = closing.fix.replace("{value}", value) if value else re.sub(r"`\{value\}(.+?)`", r"it with `\1`", closing.fix)
    edits = [replace(edit, subject=value or "") if edit.action is Action.WRAP else edit for edit in closing.edits]
    edits.append(Edit(Action.AT_STEP_END, "unleak.collect()" if is_hidden else "gc.collect()"))
    return Advice(f"{closing.explanation}. {fate}", f"{fix} {COLLECT}" if is_hidden else fix, tuple(edits))


def stored_result_advice(name: str, wording: Wording) -> Advice:
    return Advice(
        f"stores a value in `{name}` whose graph leads back to its own holder",
        f"Store `{wording.detach.format('{value}')}`, or set `{name}` to None when you are done with it.",
        (Edit(Action.WRAP, wording.detach),),
    )


def closure_advice(variable: str, wording: Wording) -> Advice:
    return Advice(
        f"attaches a function that captures `{variable}`, and `{variable}` holds that function",
        f"Work out what the function needs beforehand, or let it capture a detached copy, not `{variable}` itself.",
        (Edit(Action.CAPTURE, wording.detach, variable),),
    )


def recursion_advice(name: str) -> Advice:
    return Advice(
        f"defines an inner function that calls itself, so `{name}` holds itself and all that it captures",
        f"Move `{name}` to the top level and pass it what it needs, or end the outer function with `del {name}`.",
    )


def exception_advice(name: str) -> Advice:
    return Advice(
        f"keeps an exception in `{name}`, and its traceback holds this very frame with all its locals",
        f"Keep only its text, or `del {name}` before the function returns.",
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
        f"Hold a `weakref` there, or clear `{name}` when you are done with the object.",
    )


def native_growth(holds: str) -> Advice:
    return Advice(
        f"makes a new {holds} at every step that no Python object refers to. The holder is native code.",
        "Look at the extensions that are given this value, and pass them a detached copy. "
        f"To find the call that allocates it, run `{NATIVE_COMMAND}`.",
    )


def unexplained_growth(has_line: bool) -> Advice:
    what = "is where the allocator's meter rises and stays up, by memory" if has_line else "Memory grows"
    return Advice(
        f"{what} that no Python object, array or graph accounts for. The holder is native code, "
        "such as an extension or a library's own cache.",
        f"To find the call that allocates it, run `{NATIVE_COMMAND}` for a few seconds or more. If the shapes of "
        "your inputs keep changing, try fixed ones first: convolution libraries cache a kernel for each shape.",
    )
