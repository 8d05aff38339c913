"""The table of kinds, against the manual."""

import re
from pathlib import Path

from unleak.kinds import Kind

DOCS = Path(__file__).parents[2] / "docs"


def test_the_manual_describes_exactly_the_kinds_in_the_table():
    sections = re.findall(r"^## ([a-z-]+)$", (DOCS / "kinds.md").read_text(), re.MULTILINE)
    peak_rows = re.findall(r"^\| `([a-z-]+)` \|", (DOCS / "peak.md").read_text(), re.MULTILINE)
    assert {*sections, *peak_rows} == set(Kind)
