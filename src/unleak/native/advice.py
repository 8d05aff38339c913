"""The words of a native finding. The blamed function is the subject of each explanation."""

from enum import Enum, auto

from unleak.diagnosis.advice import Advice
from unleak.native.stacks import Origin


class Fate(Enum):
    """What became of the memory when the program ended."""

    FREED = auto()
    NEVER_FREED = auto()
    UNKNOWN = auto()  # it ended abruptly


_REMOVE = "Remove each entry when its step is over, or bound the container."
_WEAK = "If these objects point at each other, make one direction weak (`Weak`, `std::weak_ptr`)."
_NO_HOLDER = "heaptrack sees who allocates, not who holds, so follow the pointer from here."


def for_growth(origin: Origin, is_one_buffer: bool, fate: Fate) -> Advice:
    if origin.is_python_code:
        return Advice(
            "Python code makes objects that pile up.",
            "Run the script with `unleak run`, which names the line and the holder. If it finds no holder, an "
            "extension keeps a reference to objects that it is given: look for a missing `Py_DECREF`.",
        )
    if origin.is_python_object:
        return Advice(
            "makes Python objects that pile up" + (", and that are never freed." if fate is Fate.NEVER_FREED else "."),
            "Look for a missing `Py_DECREF` here. If it is Python code that keeps them, `unleak run` names the line.",
        )
    if origin.is_foreign_call:
        return Advice(
            "calls a C function from Python, through ctypes or cffi, and the memory that it returns piles up. The "
            "function is `malloc`, or hands straight over to it, so it left no frame of its own.",
            "Find the Python code that allocates through ctypes or cffi, and give each buffer an owner that frees it. "
            "`unleak run` names the line, if it is a known leak of a library.",
        )
    if is_one_buffer:
        return Advice("grows a table or a buffer that never shrinks while the program works.", _REMOVE)
    if fate is Fate.FREED:
        return Advice(
            "allocates memory that piles up until the program exits. It is freed then, so a long-lived container "
            "holds it, and checkers that look at exit see nothing.",
            f"Find the container that gets this memory. {_REMOVE}",
        )
    if fate is Fate.NEVER_FREED and origin.is_counted:
        return Advice(
            "makes reference-counted objects that are never freed, not even at exit: a cycle, or a static container.",
            f"{_WEAK} Otherwise remove them from their container when their step is over.",
        )
    if fate is Fate.NEVER_FREED:
        return Advice(
            "allocates memory that is never freed, not even at exit.",
            f"Free it when its step is over, or remove it from the container that keeps it. {_NO_HOLDER}",
        )
    return Advice(
        "allocates memory that piles up.",
        f"Free it when its step is over, or remove it from the container that keeps it. "
        f"{_WEAK if origin.is_counted else _NO_HOLDER}",
    )


def for_trickle(origin: Origin) -> Advice:
    return Advice(
        f"{_subject(origin)} that grows steadily, but by very little for the work that the program does.",
        "None, unless the program runs for days. If it does, record a longer run.",
    )


def for_glimpse(origin: Origin) -> Advice:
    return Advice(
        f"{_subject(origin)} that piled up in the short time that the program worked.",
        "Look here first. Only a longer run can tell a leak from warm-up.",
    )


def for_note(origin: Origin, course: str) -> Advice:
    return Advice(f"{_subject(origin)} that {course}", "None, if it is a cache with a bound. A longer run tells.")


def _subject(origin: Origin) -> str:
    if origin.is_foreign_call:
        return "is a call from Python, through ctypes or cffi. It allocates memory"
    return "Python code allocates memory" if origin.is_python_code else "allocates memory"
