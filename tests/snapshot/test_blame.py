"""Which line is blamed, from a journal that is recorded here and a small heap. No agent and no fork take part."""

import sys
import textwrap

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
}


def record(path):
    journal, namespace = Journal(), {"__name__": "program"}

    def note(frame, event, argument):
        if event == "line":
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
    return journal, namespace


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_line_that_stores_is_blamed(tmp_path, name):
    path = tmp_path / "program.py"
    path.write_text(textwrap.dedent(PROGRAMS[name]))
    journal, namespace = record(path)
    heap, holder = Heap(AUTHORS, lambda cls: None), namespace["holder"]
    heap.walk([[Root(Anchor.GLOBAL, "program", [pair for pair in namespace.items() if pair[0][0] != "_"])]])
    item = list(holder.values() if type(holder) is dict else holder)[-1]
    blame = Blamer(heap, journal, Origins()).for_growth(heap.route(holder), [heap.reference(holder, item)])
    assert blame.location.source.endswith("# blamed") and blame.direct
