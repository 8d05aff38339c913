"""A leaky program with its healthy twin, and the checks that every such pair must pass."""

from dataclasses import dataclass

import pytest
from conftest import TORCH


def variant(source, is_healthy):
    """`source` has lines of the form `LEAKY  ## HEALTHY`."""
    lines = [line.partition("  ## ") for line in source.splitlines()]
    return "".join(
        (leaky[: len(leaky) - len(leaky.lstrip())] + healthy if is_healthy and marker else leaky) + "\n"
        for leaky, marker, healthy in lines
    )


@dataclass
class Case:
    """`source` has one line of the form `LEAKY  ## FIXED`. Without `blame`, that is the line to blame."""

    name: str
    source: str
    kind: str
    holder: str
    rate: int | None  # None where only the meters can tell
    fix: str = ""
    blame: str = ""
    library: str | None = None
    prelude: str = TORCH
    known: str | None = None

    def variant(self, fixed):
        return variant(self.source, fixed)

    def check_leak(self, workspace):
        outcome = workspace.diagnose(self.variant(fixed=False), prelude=self.prelude)
        verdict = "growth" if self.kind == "stored-data" else "leak"
        assert (outcome.verdict, outcome.status) == (verdict, 3 if verdict == "leak" else 0), outcome.stderr
        finding = outcome.finding
        blame = self.blame or next(line for line in self.source.splitlines() if "  ## " in line).partition("  ## ")[0]
        assert finding["kind"] == self.kind, outcome.stderr
        assert blame.strip() in finding["blame"]["source"], outcome.stderr
        assert self.holder in outcome.path, outcome.stderr
        assert self.fix in finding["fix"], outcome.stderr
        assert finding["library"] == self.library, outcome.stderr
        assert finding["known_leak"] == self.known, outcome.stderr
        assert self.rate is None or finding["bytes_per_step"] == pytest.approx(self.rate, rel=0.2), outcome.stderr
        assert finding["cycle"] == self.kind.endswith("cycle")
        assert len(finding["chain"]) <= 12
        assert finding["other_holders"] == [], outcome.stderr
        if self.kind != "native-growth":
            held = dict(finding["history"]).get(finding["proved_step"])
            assert held and finding["proved_bytes"] >= 0.6 * held - 2_000, outcome.stderr

    def check_twin(self, workspace):
        outcome = workspace.diagnose(self.variant(fixed=True), prelude=self.prelude)
        assert (outcome.verdict, outcome.status) == ("clean", 0), outcome.stderr


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)
