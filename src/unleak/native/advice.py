"""The words of a native finding. The blamed function is the subject of each explanation."""

from enum import Enum, auto

from unleak.findings import Advice
from unleak.native.holders import Fate, Holding
from unleak.native.scan import FoundChain
from unleak.native.stacks import BlamedStack
from unleak.thresholds import native as thresholds


class AtExit(Enum):
    """What became of the memory when the program ended."""

    FREED = auto()
    NEVER_FREED = auto()
    UNKNOWN = auto()  # it ended abruptly


_REMOVE = "Remove each entry when its step is over, or bound the container."
_FREE = "Free it when its step is over, or remove it from the container that keeps it."
_FREE_IN_TIME = "Free it before the last pointer to it goes, or give it an owner that does."
_CPP_FILES = (".cpp", ".cc", ".cxx", ".hpp", ".cu")
FOR_FOREIGN_BUFFER = "Give each buffer an owner that frees it."
_WEAK = "If these objects point at each other, make one direction weak (`Weak`, `std::weak_ptr`)."


def for_growth(blamed: BlamedStack, is_one_buffer: bool, at_exit: AtExit) -> Advice:
    if blamed.is_python_code:
        return Advice(
            "Python code makes objects that pile up.",
            "Run the script with `unleak run`, which names the line and the holder. If it finds no holder, an "
            "extension keeps a reference to objects that it is given: look for a missing `Py_DECREF`.",
        )
    if blamed.is_python_object:
        ending = ", and that are never freed." if at_exit is AtExit.NEVER_FREED else "."
        return Advice(
            f"makes Python objects that pile up{ending}",
            "Look for a missing `Py_DECREF` here. If it is Python code that keeps them, `unleak run` names the line.",
        )
    if blamed.is_foreign_call:
        return Advice(
            "calls a C function from Python, through ctypes or cffi, and the memory that it returns piles up. The "
            "function is `malloc`, or hands straight over to it, so it left no frame of its own.",
            "Find the Python code that allocates through ctypes or cffi, and give each buffer an owner that frees it. "
            "`unleak run` names the line, if it is a known leak of a library.",
        )
    if is_one_buffer:
        return Advice("grows a table or a buffer that never shrinks while the program works.", _REMOVE)
    if at_exit is AtExit.FREED:
        return Advice(
            "allocates memory that piles up until the program exits. It is freed then, so a long-lived container "
            "holds it, and checkers that look at exit see nothing.",
            f"Find the container that gets this memory. {_REMOVE}",
        )
    if at_exit is AtExit.NEVER_FREED and blamed.is_counted:
        return Advice(
            "makes reference-counted objects that are never freed, not even at exit: a cycle, or a static container.",
            f"{_WEAK} Otherwise remove them from their container when their step is over.",
        )
    if at_exit is AtExit.NEVER_FREED:
        return Advice(
            "allocates memory that is never freed, not even at exit.",
            _FREE,
        )
    return Advice("allocates memory that piles up.", f"{_FREE} {_WEAK}" if blamed.is_counted else _FREE)


def for_chain(blamed: BlamedStack, chain: FoundChain, is_one_buffer: bool) -> Advice:
    fate, holder = chain.holding.fate, f"`{chain.holder}`" if chain.holder else "the holder below"
    what = "grows a table or a buffer that never shrinks," if is_one_buffer else "allocates memory that piles up"
    if fate is Fate.HELD:
        words = Advice(f"{what} in {holder}.", f"Remove each entry from {holder} when its step is over, or bound it.")
    elif fate is Fate.HELD_BY_PYTHON:
        words = Advice(
            f"{what} under a Python object.",
            "Run the script with `unleak run`, which names the objects that pile up. If none do, have the one that "
            "this line uses drop what it has gathered.",
        )
    elif fate is Fate.CYCLE:
        words = _for_cycle(blamed, chain.is_counted)
    elif blamed.is_python_object:
        words = Advice("makes Python objects to which every pointer is lost.", "Look for a missing `Py_DECREF` here.")
    else:
        words = Advice("allocates memory to which every pointer is lost.", _FREE_IN_TIME)
    return words._replace(explanation=words.explanation + _doubt(chain.holding))


def _for_cycle(blamed: BlamedStack, is_counted: bool) -> Advice:
    """Without debug information, a counted pointer leaves no trace in a stack. Plain ones keep nothing alive."""
    weak = "`Weak`" if blamed.calls[0].is_rust else "`std::weak_ptr`"
    if is_counted:
        return Advice(
            "makes objects that keep each other alive in a cycle. Nothing else points to them.",
            f"Make the link that points back to its owner a {weak}.",
        )
    is_c = not any("::" in call.function for call in blamed.calls) and not blamed.calls[0].file.endswith(_CPP_FILES)
    return Advice(
        "allocates memory to which every pointer is lost, but for those in a cycle of blocks.",
        _FREE_IN_TIME if is_c else f"If they are reference-counted, make one link a {weak}. Otherwise free them.",
    )


def _doubt(holding: Holding) -> str:
    if holding.is_doubtful:
        return " The chain is uncertain: it rests on a word that may be stale, or no pointer at all."
    if holding.share < thresholds.CERTAIN_CHAIN_SHARE:
        return f" The chain is uncertain: only {holding.share:.0%} of the blocks share it."
    return ""


def for_short_run(blamed: BlamedStack) -> Advice:
    return Advice(
        f"{_subject(blamed)} that piled up in the short time that the program worked.",
        "Look here first. Only a longer run can tell a leak from warm-up.",
    )


def for_note(blamed: BlamedStack, change: str) -> Advice:
    return Advice(f"{_subject(blamed)} that {change}", "None, if it is a cache with a bound. A longer run tells.")


def _subject(blamed: BlamedStack) -> str:
    if blamed.is_foreign_call:
        return "is a call from Python, through ctypes or cffi. It allocates memory"
    return "Python code allocates memory" if blamed.is_python_code else "allocates memory"
