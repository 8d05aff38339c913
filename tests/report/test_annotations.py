import io
import re

from support.reports import leak

from unleak.findings import Location
from unleak.report.annotations import annotated
from unleak.report.terminal import print_report


def printed(report):
    with annotated([report], stream := io.StringIO()):
        print_report(report, stream)
    return stream.getvalue().splitlines()


def test_elsewhere_there_is_none():
    assert not [line for line in printed(leak()) if line.startswith("::")]


def test_a_finding_is_an_annotation_and_the_users_text_no_command(monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", "/project")
    blame = Location("/project/a,b:100%.py", 7, "print('##[error]no')")
    _, opening, *report, closing, command = printed(leak(blame=blame, explanation="keeps it.", fix="x\n::error::no"))
    assert closing == f"::{opening.removeprefix('::stop-commands::')}::" and "##[error]" in "".join(report)
    assert re.fullmatch(
        r"::error file=a%2Cb%3A100%25.py,line=7,title=[^:,]+::This line keeps it.%0AFix: x%0A::error::no", command
    )


def test_the_commands_annotate(workspace):
    workspace.environment["GITHUB_ACTIONS"] = "true"
    source = "import numpy\nkept = []\nfor step in range(30):\n    kept.append(numpy.ones(50_000)[:1])\n"
    outcome = workspace.run(workspace.write(source))
    assert outcome.stdout == "" and "\n::error file=program.py,line=4," in outcome.stderr
    (workspace.folder / "saved.json").write_text(leak().to_json())
    assert "\n::error file=" in workspace.unleak("report", "saved.json").stdout
