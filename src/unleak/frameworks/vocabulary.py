"""The names by which a program's source code uses a framework's automatic differentiation."""

from dataclasses import dataclass, field

from unleak.heap.shape import Wording


@dataclass(frozen=True)
class Vocabulary:
    """What to look for in the program's source, and what to write into it. An empty field has no counterpart."""

    wording: Wording = field(default_factory=Wording)  # how a fix is spelled for the framework's arrays
    modules: dict[str, str] = field(default_factory=dict)  # that an edit may have to import, by their usual aliases
    backward_calls: tuple[str, ...] = ()  # the functions and methods that run a backward pass
    accumulating_call: str = ""  # the one of those that stores gradients on the arrays
    gradient_attribute: str = ""  # where it stores them, with the dot
    recording_argument: str = ""  # makes backward record a graph of its own, for a higher derivative
    keeping_argument: str = ""  # makes backward keep the graph, for a second backward pass
    gradient_words: tuple[str, ...] = ()  # source that contains one of these needs a graph
    gradient_use: str = "(?!)"  # a regular expression for source that may read a stored gradient
    without_graph: tuple[str, ...] = ()  # calls that take a value out of its graph
    against_fragments: str = ""  # the setting that keeps its GPU allocator from splitting memory, as a sentence
    release_attribute: str = ""  # the advice for an attribute of a graph node that backward does not free
