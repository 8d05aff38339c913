"""The words of each diagnosis. An explanation continues the blamed line, as its subject. Code is in backticks."""

from dataclasses import dataclass
from typing import NamedTuple

from unleak.heap.shape import Cure, Dialect, Operation

NATIVE_COMMAND = "unleak native -- python PROGRAM"
COLLECT = "If the code is not yours, call `unleak.collect()` now and then, or run with `--collect`."


class Advice(NamedTuple):
    explanation: str
    fix: str


@dataclass(frozen=True)
class Case:
    """The program's own names for the things that a diagnosis is about."""

    holder: str
    value: str | None  # what the blamed line stores
    dialect: Dialect
    is_scalar: bool = False
    runs_backward: bool = True
    in_worker_thread: bool = False
    library: str | None = None
    bundle: type | None = None  # the holder is a tuple, list or dict of the values in question

    def spelled(self, form: str, otherwise: str) -> str:
        return (
            f"`{form.format(self.value)}`"
            if self.value
            else f"{otherwise} (`{form.format('' if form.startswith('{}') else '...')}`)"
        )

    @property
    def without_graph(self) -> str:
        if self.is_scalar:
            return self.spelled(self.dialect.number, "a plain number")
        return self.spelled(self.dialect.detach, "a detached value")

    @property
    def verb(self) -> str:
        return "pass" if self.library else "store"

    @property
    def keeps(self) -> str:
        return f"makes {self.library} keep" if self.library else "keeps"

    @property
    def no_grad(self) -> str:
        """The fix for a loop that records graphs and never uses them, or nothing."""
        if self.runs_backward or not self.dialect.no_grad:
            return ""
        where = " inside this thread (grad mode is per thread)" if self.in_worker_thread else ""
        return f"Backward never runs in this loop. Put it under `{self.dialect.no_grad}`{where}, or "


def _sentence(opening: str, rest: str) -> str:
    return opening + rest if opening else rest[0].upper() + rest[1:]


def kept_graph(case: Case, saves_tensors: bool, is_mostly_data: bool) -> Advice:
    if not case.dialect.no_grad:
        what = f"each step's {case.dialect.graph}, with the arrays that no backward pass has released from it"
    elif case.no_grad:
        what = "a graph that each step records and never uses" + (", with all that it saved" if saves_tensors else "")
    elif saves_tensors:
        what = "each step's autograd graph, and the tensors that backward has not released from it"
    else:
        what = "each step's autograd graph. Backward frees a graph's saved tensors, but never its nodes"
    fix = _sentence(case.no_grad, f"{case.verb} {case.without_graph}.")
    if is_mostly_data:
        fix += f" Most of the growth is the values themselves, though, so also keep fewer of them in `{case.holder}`."
    return Advice(f"{case.keeps} {what}.", fix)


def ctx_state(case: Case, attribute: str, place: str) -> Advice:
    return Advice(
        f"{case.keeps} each step's autograd graph, and with it `ctx{attribute}`{place}. "
        "Backward releases saved tensors, but not the attributes of a `ctx`.",
        _sentence("", f"{case.verb} {case.without_graph}. ") + _release_at_backward(attribute),
    )


def spent_state(holder: str, attribute: str, nbytes: int) -> Advice:
    return Advice(
        f"keeps {nbytes / 1e6:,.1f} MB in `ctx{attribute}` after backward has run, for as long as `{holder}` lives. "
        "It does not grow, but it adds to the peak of the next step.",
        _release_at_backward(attribute),
    )


def _release_at_backward(attribute: str) -> str:
    return (
        f"To let backward release `ctx{attribute}`, derive the Function from `unleak.autograd.Function`, "
        "or use `ctx.save_for_backward(...)`."
    )


def growing_graph(case: Case, operations: frozenset[Operation]) -> Advice:
    holder = f"`{case.holder}`"
    each = case.dialect.detach.format("t")
    cuts: dict[type | None, str] = {
        None: case.dialect.detach.format(case.holder),
        tuple: f"tuple({each} for t in {case.holder})",
        list: f"[{each} for t in {case.holder}]",
        dict: f"{{k: {each} for k, t in {case.holder}.items()}}",
    }
    detached = f"`{case.holder} = {cuts[case.bundle]}`"
    if case.holder.endswith(".grad"):
        how = f"accumulates a gradient that has a graph in {holder}, which then holds the graph of every step"
        fix = "set the gradients to None between steps, or use `torch.autograd.grad` with `create_graph=True`."
    elif Operation.WRITE in operations:
        how = f"writes a value that has a graph into {holder}, which makes the buffer part of every step's graph"
        fix = f"write {case.spelled(case.dialect.detach, 'a detached value')}."
    elif operations <= {Operation.ADD}:
        how = f"adds a value that has a graph to {holder}, so the sum holds the graph of every step"
        fix = f"add {case.without_graph}."
    elif operations <= {Operation.ADD, Operation.SCALE}:
        how = f"updates {holder} from its old value, so this running value holds the graph of every step"
        fix = f"detach what goes into it, or update it under `{case.dialect.no_grad}`."
    elif Operation.JOIN in operations and Operation.OTHER not in operations:
        how = f"joins a value that has a graph onto {holder}, which then holds the graph of every step"
        fix = "detach each part before you join it."
    else:
        how = f"carries {holder} into the next step together with its graph, so one graph spans every step"
        fix = f"cut the history between steps: {detached}."
        if case.runs_backward and case.dialect.no_grad:
            fix += " Then drop any `retain_graph=True`. If it is being optimised, call `.requires_grad_()` on it again."
    return Advice(how + ".", _sentence(case.no_grad, fix))


def kept_expression(case: Case, dialect: Dialect) -> Advice:
    return Advice(
        f"{case.keeps} a value that was never evaluated. Its expression holds every array that it depends on.",
        f"Evaluate it first, with `{dialect.evaluate.format(case.value or '...')}`.",
    )


def growing_expression(case: Case, dialect: Dialect) -> Advice:
    return Advice(
        f"computes `{case.holder}` from its old value but never evaluates it, so one expression spans every step "
        "and holds every array that went into it.",
        f"Evaluate it at each step: `{dialect.evaluate.format(case.holder)}`.",
    )


def kept_tape(case: Case) -> Advice:
    record = case.dialect.graph
    return Advice(
        f"{case.keeps} each step's {record}, and with it every array that was saved for the backward pass.",
        f"Use the {record} within its step, and keep only the gradients or numbers that you need.",
    )


def reused_tape(case: Case) -> Advice:
    return Advice(
        f"records on the same tape at every step, so `{case.holder}` keeps the arrays of all of them.",
        "Make a new tape for each step.",
    )


def piled_hooks(case: Case) -> Advice:
    return Advice(
        f"registers one more hook each time and never removes it. `{case.holder}` keeps every hook, "
        "with all that it refers to, and runs them all.",
        "Register it once, outside the loop, or keep the handle that the call returns and call `.remove()` on it.",
    )


def pinned_base(case: Case) -> Advice:
    copy = case.spelled(case.dialect.number if case.is_scalar else case.dialect.copy, "a copy")
    return Advice(
        f"{case.keeps} a small view of a large array, and a view keeps the whole of its base in memory.",
        _sentence("", f"{case.verb} {copy}. Detaching does not help, since it shares the same memory."),
    )


def unbounded_cache(function: str, keyed_on_self: bool) -> Advice:
    if keyed_on_self:
        return Advice(
            f"caches `{function}` with `self` in the key, so the class keeps every instance that ever called it.",
            "Cache a static method or a plain function that takes only the values it needs, "
            "or keep the result on the instance.",
        )
    return Advice(
        f"caches `{function}`, and each step calls it with a new key, so it keeps every argument and every result.",
        f"Give the cache a small `maxsize`, or call `{function}.cache_clear()`. "
        "A tensor is a new key every time, because it is hashed by identity.",
    )


def stored_exception(case: Case) -> Advice:
    name = case.value or "error"
    return Advice(
        f"{case.keeps} an exception. Its traceback keeps the frames that it passed through, with all their locals.",
        _sentence("", f"{case.verb} the text: `str({name})` or `traceback.format_exc()`."),
    )


def stored_frames(case: Case) -> Advice:
    return Advice(
        f"{case.keeps} a frame or an unfinished generator, and so all of its locals.",
        f"Take out the values that you need and drop it from `{case.holder}`, or `.close()` the generator.",
    )


def stored_data(case: Case) -> Advice:
    return Advice(
        f"{case.keeps} more plain data in `{case.holder}` at every step. No graph is involved, so this may be meant.",
        f"If it is not, keep less in `{case.holder}`: a running total, only the latest items, or a file on disk.",
    )


def cycle(cure: Cure, value: str | None, is_hidden: bool) -> Advice:
    fate = (
        "The cycle passes through the autograd graph, where Python's collector cannot follow: it is never freed."
        if is_hidden
        else "Only Python's collector can free such a cycle, and it runs by object counts, not by bytes."
    )
    fix = cure.fix.replace("{value}", value or "tensor")
    return Advice(f"{cure.reason}. {fate}", f"{fix} {COLLECT}" if is_hidden else fix)


def stored_result_cure(name: str, dialect: Dialect) -> Cure:
    return Cure(
        f"stores a value in `{name}` whose graph leads back to its own holder",
        f"Store `{dialect.detach.format('{value}')}`, or set `{name}` to None when you are done with it.",
    )


def closure_cure(variable: str) -> Cure:
    return Cure(
        f"attaches a function that captures `{variable}`, and `{variable}` holds that function",
        f"Work out what the function needs beforehand, or let it capture a detached copy, not `{variable}` itself.",
    )


def recursion_cure(name: str) -> Cure:
    return Cure(
        f"defines an inner function that calls itself, so `{name}` holds itself and all that it captures",
        f"Move `{name}` to the top level and pass it what it needs, or end the outer function with `del {name}`.",
    )


def exception_cure(name: str) -> Cure:
    return Cure(
        f"keeps an exception in `{name}`, and its traceback holds this very frame with all its locals",
        f"Keep only its text, or `del {name}` before the function returns.",
    )


def bound_method_cure(name: str) -> Cure:
    return Cure(
        f"stores one of the object's own bound methods in `{name}`, so the object refers to itself",
        "Look the method up when you need it, or store the plain function or a `weakref.WeakMethod`.",
    )


def plain_cycle_cure(name: str) -> Cure:
    return Cure(
        f"closes a reference cycle through `{name}`",
        f"Hold a `weakref` there, or clear `{name}` when you are done with the object.",
    )


def native_growth(holds: str | None) -> Advice:
    if holds:
        return Advice(
            f"makes a {holds} at every step that no Python object refers to. The holder is native code.",
            "Look at the extensions that are given this value, and pass them a detached copy. "
            f"To find the call that allocates it, run `{NATIVE_COMMAND}`.",
        )
    return Advice(
        "Memory grows that no Python object, array or graph accounts for. The holder is native code, "
        "such as an extension or a library's own cache.",
        f"To find the call that allocates it, run `{NATIVE_COMMAND}` for a few seconds or more. If the shapes of "
        "your inputs keep changing, try fixed ones first: convolution libraries cache a kernel for each shape.",
    )


def unwalked_growth() -> Advice:
    return Advice(
        "The process's memory grows steadily. Only its meters were read, so the holder is unknown.",
        "Run it once with less data in memory, and unleak will name the line.",
    )


def hidden_holder(name: str, what: str) -> Advice:
    return Advice(
        f"makes the {what} `{name}` keep more at every step, inside compiled code where Python cannot see it.",
        f"Clear `{name}` or make a new one now and then, and give it only detached values.",
    )
