"""The explanation and the fix of a native finding. An explanation continues the blamed line, which is its subject."""

import os
from collections.abc import Iterable
from enum import Enum, auto

from unleak.findings import Advice
from unleak.native.events import BlamedStack, Fate, FoundChain, NativeCall
from unleak.thresholds import native as thresholds


class AtExit(Enum):
    """What became of the memory when the program ended."""

    FREED = auto()
    NEVER_FREED = auto()
    UNKNOWN = auto()  # the program was killed, or the recording ended early


FOR_FOREIGN_BUFFER = "Free each buffer when you are done with it, or wrap it in an object that does."
_REMOVE = "Remove each entry when it is no longer needed, or limit the container's size."
_FREE = "Free it when it is no longer needed, or remove it from the container that keeps it."
_FREE_IN_TIME = "Free it before the last pointer to it is overwritten or goes out of scope, or use a smart pointer."
_WEAK = "If these objects point at each other, make one direction weak (`Weak`, `std::weak_ptr`)."
_CPP_FILES = (".cpp", ".cc", ".cxx", ".hpp", ".cu")
_MOST_PLACES = 8


def for_growth(blamed: BlamedStack, is_one_buffer: bool, at_exit: AtExit) -> Advice:
    """For steady growth whose holder is not known."""
    if blamed.is_python_code:
        return Advice(
            "Python code creates objects that pile up.",
            "Run the script with `unleak run`, which names the line and the variable that keeps them. If it finds no "
            "variable, an extension keeps a reference to objects that are passed to it: look for a missing "
            "`Py_DECREF`.",
        )
    if blamed.is_python_object:
        ending = " and are never freed." if at_exit is AtExit.NEVER_FREED else "."
        return Advice(
            f"creates Python objects that pile up{ending}",
            "Look for a missing `Py_DECREF` here. If Python code keeps the objects, `unleak run` names the line.",
        )
    if blamed.is_foreign_call:
        return Advice(
            "calls a C function from Python, through ctypes or cffi, and the memory that it returns piles up. unleak "
            "cannot name the function, because it is `malloc` itself or jumps straight to it.",
            "Find the Python code that allocates through ctypes or cffi, and free each buffer when you are done with "
            "it. If this is a known leak of a library, `unleak run` names the line.",
        )
    if is_one_buffer:
        return Advice("keeps enlarging a table or a buffer that never shrinks.", _REMOVE)
    if at_exit is AtExit.FREED:
        return Advice(
            "allocates memory that piles up until the program exits. It is freed then, so a long-lived container "
            "holds it, and leak checkers that look only at exit miss it.",
            f"Find the container in which this memory is stored. {_REMOVE}",
        )
    if at_exit is AtExit.NEVER_FREED and blamed.is_counted:
        return Advice(
            "creates reference-counted objects that are never freed, not even at exit. They form a cycle, or a static "
            "container holds them.",
            f"{_WEAK} Otherwise remove them from their container when they are no longer needed.",
        )
    if at_exit is AtExit.NEVER_FREED:
        return Advice("allocates memory that is never freed, not even at exit.", _FREE)
    return Advice("allocates memory that piles up.", f"{_FREE} {_WEAK}" if blamed.is_counted else _FREE)


def for_chain(blamed: BlamedStack, chain: FoundChain, is_one_buffer: bool) -> Advice:
    """For steady growth whose holder was found."""
    holder = f"`{chain.holder}`" if chain.holder else "the container shown below"
    what = "keeps enlarging a table or a buffer" if is_one_buffer else "allocates memory that piles up"
    if chain.fate is Fate.HELD:
        fix = f"Remove each entry from {holder} when it is no longer needed, or limit its size."
        words = Advice(f"{what} in {holder}.", fix)
    elif chain.fate is Fate.HELD_BY_PYTHON:
        words = Advice(
            f"{what} inside a Python object.",
            "Run the script with `unleak run`, which names any Python objects that pile up. If it finds none, one "
            "object that this line uses keeps growing: clear it, or replace it now and then.",
        )
    elif chain.fate is Fate.CYCLE:
        words = _for_cycle(blamed, chain.is_counted)
    elif blamed.is_python_object:
        words = Advice(
            "creates Python objects that are lost: nothing points to them, so they are never freed.",
            "Look for a missing `Py_DECREF` here.",
        )
    else:
        words = Advice("allocates memory that is lost: nothing points to it, so it is never freed.", _FREE_IN_TIME)
    return words._replace(explanation=words.explanation + _doubt(chain))


def _for_cycle(blamed: BlamedStack, is_counted: bool) -> Advice:
    """Without debug information, a stack does not show whether its block is reference-counted."""
    weak = "`Weak`" if blamed.calls[0].is_rust else "`std::weak_ptr`"
    if is_counted:
        return Advice(
            "creates objects that keep each other alive in a cycle. Nothing else points to them.",
            f"Make the pointer that leads back to its owner a {weak}.",
        )
    is_c = not any("::" in call.function for call in blamed.calls) and not blamed.calls[0].file.endswith(_CPP_FILES)
    return Advice(
        "allocates blocks that point to each other in a cycle. Nothing else points to them, so they are lost.",
        _FREE_IN_TIME if is_c else f"If they are reference-counted, make one pointer a {weak}. Otherwise free them.",
    )


def _doubt(chain: FoundChain) -> str:
    if chain.is_doubtful:
        return " The chain below is uncertain: one of its pointers may be stale, or a number that looks like a pointer."
    if chain.share < thresholds.CERTAIN_CHAIN_SHARE:
        return f" The chain below is uncertain: it leads to only {chain.share:.0%} of the leaked blocks."
    return ""


def for_short_run(blamed: BlamedStack) -> Advice:
    return Advice(
        f"{_subject(blamed)} that piled up during this short run.",
        "Run the program for longer, to tell a leak from warm-up. If it leaks, look here first.",
    )


def for_note(blamed: BlamedStack, change: str) -> Advice:
    return Advice(
        f"{_subject(blamed)} that {change}",
        "None is needed if this is a cache of limited size. Run the program for longer to check.",
    )


def _subject(blamed: BlamedStack) -> str:
    if blamed.is_foreign_call:
        return "is a call from Python, through ctypes or cffi. It allocates memory"
    return "Python code allocates memory" if blamed.is_python_code else "allocates memory"


def place(call: NativeCall) -> str:
    """The call's file and line, or else its function, or else an empty string."""
    return f"{os.path.basename(call.file)}:{call.line}" if call.line else call.function and f"`{call.function}`"


def other_places(stacks: Iterable[BlamedStack], blamed: BlamedStack) -> str:
    """The sentence that names the other lines whose growth is part of a finding."""
    places = {place(stack.calls[0]) for stack in stacks if not stack.is_python_code}
    others = sorted(places - {"", place(blamed.calls[0])})[:_MOST_PLACES]
    return f" The rate includes related allocations in {', '.join(others)}." if others else ""
