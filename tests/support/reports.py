"""Small reports, and ways to read what is rendered from them."""

import io
from dataclasses import dataclass, replace
from html.parser import HTMLParser
from pathlib import Path

from unleak.findings import Finding, Kind, Link, Location, Loop, Report, Severity, Verdict
from unleak.report.terminal import print_report

FORMAT_1 = Path(__file__).parents[1] / "report" / "saved" / "format-1.json"
LOOP = Loop(Location("train.py", 3, "for step in range(60):"), 60)
FINDING = Finding(
    Severity.LEAK,
    Kind.KEPT_GRAPH,
    "keeps each step's graph.",
    "Store `loss.item()`.",
    Location("train.py", 5, "losses.append(loss)"),
    (Link("losses", "list", "+1 item per step"), Link("[*]", "Tensor", bytes=4096, made_at=Location("train.py", 4))),
    bytes_per_step=765_234,
    devices={"cpu": 765_234},
    loop=LOOP,
    history=((2, 1_530_468), (60, 45_914_040)),
)
CLEAN = Report(Verdict.CLEAN, loop=LOOP)
GROWTH = Report(Verdict.GROWTH, (replace(FINDING, severity=Severity.GROWTH),), loop=LOOP)
INCONCLUSIVE = Report(Verdict.INCONCLUSIVE, reason="No loop ran.")
MARKUP = "\"'></title></code><script>alert(1)</script><img src=x>&amp;{{ 7 * 7 }}"


def leak(**changes):
    return Report(Verdict.LEAK, (replace(FINDING, **changes),), loop=LOOP)


def text(report, stream=None):
    stream = stream or io.StringIO()
    print_report(report, stream)
    stream.seek(0)
    return stream.read()


@dataclass
class Element:
    tag: str
    attributes: dict
    text: str = ""


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append(Element(tag, dict(attributes)))
        if tag != "meta":
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        for element in self._open:
            element.text += data

    def find(self, name):
        """By tag, or by `.class`."""
        return [e for e in self.elements if name in (e.tag, *(f".{c}" for c in e.attributes.get("class", "").split()))]

    def texts(self, name):
        return [" ".join(element.text.split()) for element in self.find(name)]

    def curves(self):
        lines = [line.attributes["points"].split() for line in self.find("polyline")]
        return [[tuple(map(float, point.split(","))) for point in line] for line in lines]
