"""Which line is blamed, from a journal that is recorded here and a small heap. No agent and no fork take part."""

import runpy
import sys
import textwrap
import types

import pytest

from unleak.frameworks import AUTHORS
from unleak.heap.roots import Anchor, Root
from unleak.heap.walk import Heap
from unleak.journal.lines import Journal, Line, Origins
from unleak.snapshot.blame import Blamer

# In each, `holder` ends up naming the list or dict that grows, and the line to blame says so.
PROGRAMS = {
    "append": """
        holder = []
        for step in range(5):
            value = [step]
            holder.append(value)  # blamed
    """,
    "alias": """
        holder, other = [], []
        def keep(into, value):
            into.append(value)  # blamed
        for step in range(5):
            keep(holder, [step])
            other.append([step])
    """,
    "two lines store": """
        holder = []
        for step in range(5):
            value = [step]
            holder.append(None)
            holder.append(value)  # blamed
            holder.append(0)
            holder.pop()
    """,
    "attribute": """
        class Log: pass
        log, other = Log(), Log()
        log.items, other.items = {}, {}
        for step in range(5):
            log.items[step] = [step]  # blamed
            other.items[step] = [step]
        holder = log.items
    """,
    "rebuilt": """
        holder = []
        for step in range(5):
            holder = holder + [[step]]  # blamed
            count = len(holder)
    """,
    "filled before the loop": """
        holder = []
        holder.append([0])
        for step in range(5):
            holder.extend([[step]])  # blamed
    """,
    "stored, and then trimmed": """
        holder = []
        for step in range(5):
            holder.append([step])  # blamed
            if step < 3:
                holder = holder[-100:]
    """,
    "stored on a line that tracing missed": """
        holder = [[0]]
        def rarely(step):
            holder.append([step])  # blamed
        for step in range(5):
            library.look_at(holder[-1])
    """,
    "replaced": """
        for step in range(5):
            holder = [[index] for index in range(step + 1)]  # blamed
            library.look_at(holder[-1])
    """,
}
LIBRARY = """
class Log:
    def __init__(self):
        self.rows = []
    def add(self, row):
        self.rows.append(row)
    def add_through_alias(self, row):
        into = self.rows
        into.append(row)
    def tick(self):
        into = self.rows
        into.append([0])
    def count(self):
        return len(self.rows)
def look_at(value):
    pass
"""
# Here a library stores, into `log.rows`. Each loop ends with a line that has weaker evidence than the one to blame.
CALLS = {
    "the library function that adds": """
        log.add([step])  # blamed
        library.look_at(log.rows[-1])
    """,
    "of two such calls, the one that was given the value": """
        other.add([step])
        log.add(value)  # blamed
        other.add([step])
    """,
    "a call that was given the value": """
        log.add_through_alias(value)  # blamed
        log.count()
    """,
    "a call that makes the value in its arguments": """
        log.add_through_alias(list(range(step)))  # blamed
        log.count()
    """,
    "a method of the owner": """
        log.tick()  # blamed
        other.tick()
    """,
}


def record(folder, source):
    """Runs the program, and returns a Blamer for it with the walked heap and the program's variables."""
    path, installed = folder / "program.py", folder / "site-packages" / "library.py"
    installed.parent.mkdir()
    installed.write_text(LIBRARY)
    path.write_text(source)
    library = types.SimpleNamespace(**{k: v for k, v in runpy.run_path(str(installed)).items() if k[0] != "_"})
    journal, namespace = Journal(), {"__name__": "program", "library": library}

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename == str(installed):
            caller = frame.f_back
            journal.lines_of(caller.f_code)[caller.f_lineno].calls[id(frame.f_code)] = frame.f_code
        elif event == "line":
            lines, number = journal.lines_of(frame.f_code), frame.f_lineno
            journal.order += 1
            lines.setdefault(number, Line(frame.f_code, number)).note(frame, journal.order)
        return note if frame.f_code.co_filename == str(path) else None

    code, before = compile(path.read_text(), str(path), "exec"), sys.gettrace()
    sys.settrace(note)
    try:
        exec(code, namespace)
    finally:
        sys.settrace(before)
    heap = Heap(AUTHORS, lambda cls: None)
    heap.walk([[Root(Anchor.GLOBAL, "program", [pair for pair in namespace.items() if pair[0][0] != "_"])]])
    return Blamer(heap, journal, Origins()), heap, namespace


def blame_for(blamer, heap, holder):
    item = list(holder.values() if type(holder) is dict else holder)[-1]
    return blamer.for_growth(heap.route(holder), [heap.reference(holder, item)])


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_line_that_stores_is_blamed(tmp_path, name):
    blamer, heap, namespace = record(tmp_path, textwrap.dedent(PROGRAMS[name]))
    blame = blame_for(blamer, heap, namespace["holder"])
    assert blame.location.source.endswith("# blamed") and blame.direct


@pytest.mark.parametrize("name", CALLS)
def test_where_a_library_stores_the_call_with_the_best_evidence_is_blamed(tmp_path, name):
    body = textwrap.indent(textwrap.dedent(CALLS[name]), "    ")
    source = f"log, other = library.Log(), library.Log()\nfor step in range(5):\n    value = [step]{body}"
    blamer, heap, namespace = record(tmp_path, source)
    blame = blame_for(blamer, heap, namespace["log"].rows)
    assert blame.location.source.endswith("# blamed") and not blame.direct


# In order of preference: a method of the object, a call that is given it, and a method of its owner.
USES = ["log.rows.count(0)", "library.look_at(log.rows)", "log.count()"]


@pytest.mark.parametrize("first", range(len(USES)))
def test_the_closest_use_of_an_object_is_blamed(tmp_path, first):
    body = "".join(f"    {use}\n" for use in USES[first:])
    blamer, heap, namespace = record(tmp_path, f"log = library.Log()\nfor step in range(5):\n{body}")
    assert blamer.for_use(heap.route(namespace["log"].rows)).location.source == USES[first]
