"""Decides whether a trial computed what the unedited program does. Two unedited runs show what is noise."""

import math
import re
from collections import Counter
from typing import Any

from unleak.fix.trials import Series, TrialRun
from unleak.frameworks.probes import Figure

REPEATING = "Running the unedited program again, to see which results vary between runs"

_NUMBER = re.compile(r"[-+]?(?:0x[\da-f]+|\d+(?:[.:]\d+)*(?:e[-+]?\d+)?|\bnan\b|\binf\b)")
# A number that varies is a result, unless it has the unit or the name of a time, a speed or a size.
_MEASUREMENT = re.compile(r"# ?(?:[mun]?s|sec\w*|min\w*|\w+/s\w*|[kmg]i?b)\b|(?:time|took|elapsed)[^#]*#", re.I)
_TOLERANCE = 1e-4
_FEWEST_LINES = 3  # with a number, where the program was stopped. Fewer may be a banner
_SHORTEST_SHARE = 0.5  # of the events. Where a job is stopped, its other processes are at any step
_KINDS = {"loss": "losses", "parameters": "parameters", "output": "model outputs"}


class Expectation:
    def __init__(self, first: TrialRun[Any], second: TrialRun[Any]) -> None:
        self._run = first
        self._lines, others = _lines(first), _lines(second)
        self._has_steady_length = len(self._lines) == len(others) and not first.was_stopped
        self._loose: set[int] = set()  # the lines whose very text varies, as with "compiled" and then "cached"
        # A number that varies in one line, such as a time, may by chance be equal in the next.
        self._varying: set[tuple[str, int]] = set()
        for index, ((text, numbers), (other_text, other_numbers)) in enumerate(zip(self._lines, others, strict=False)):
            if text == other_text:
                pairs = enumerate(zip(numbers, other_numbers, strict=False))
                self._varying |= {(text, place) for place, (one, other) in pairs if one != other}
            else:
                self._loose.add(index)
        self.doubt = self._doubt(second)  # why sameness cannot be shown, if it cannot

    def _doubt(self, second: TrialRun[Any]) -> str:
        if second.status != self._run.status:
            return "two runs of the unedited program ended with different exit statuses"
        if kind := _different_result(self._run, second):
            # Which of a pool's workers gets a task is up to chance, whatever the seed.
            workers = Counter((key[0], key[-1]) for key, several in self._run.results.items() for _ in several)
            alone = ", and use one worker if several share its tasks" * (max(workers.values(), default=0) > 1)
            return f"the {kind} differ between two runs of the unedited program. Seed its random generators{alone}"
        if self._run.results:
            return ""
        changing = [text.split("#")[place : place + 2] for text, place in self._varying]
        texts = [*(f"{before}#{after}" for before, after in changing), *(self._lines[i][0] for i in self._loose)]
        if not all(map(_MEASUREMENT.search, texts)):
            return "two runs of the unedited program print different results. Seed its random generators"
        lines = (line for index, line in enumerate(self._lines) if index not in self._loose)
        steady = sum(any((text, place) not in self._varying for place in range(len(found))) for text, found in lines)
        if steady < (_FEWEST_LINES if self._run.was_stopped else 1):
            return "the program prints too few results to compare. Print a result, such as the loss"
        return ""

    @property
    def evidence(self) -> list[str]:
        """What is compared."""
        kinds = {key[-1] for key in self._run.results}
        printed = ["stdout (except what varies between runs)" if self._varying or self._loose else "stdout"]
        return ["the exit status", *printed * bool(self._lines), *(_KINDS[kind] for kind in _KINDS if kind in kinds)]

    def difference(self, trial: TrialRun[Any]) -> str:
        """How the trial differs from the unedited run, if it does. With a doubt, only the exit status counts."""
        if trial.status != self._run.status:
            return f"the program ended with status {trial.status}: {trial.last_error}".removesuffix(": ")
        if self.doubt:
            return ""
        if kind := _different_result(self._run, trial):
            return f"the {kind} changed"
        lines = _lines(trial)
        for number, ((text, numbers), (new_text, new)) in enumerate(zip(self._lines, lines, strict=False), 1):
            pairs = enumerate(zip(numbers, new, strict=False))
            has_other_number = any(a != b and (text, place) not in self._varying for place, (a, b) in pairs)
            if (text != new_text or has_other_number) and number - 1 not in self._loose:
                return f"line {number} of stdout changed"
        if self._has_steady_length and len(lines) != len(self._lines):
            return f"stdout has {len(lines)} lines instead of {len(self._lines)}"
        return ""


def _lines(run: TrialRun[Any]) -> list[tuple[str, list[str]]]:
    """Each line of stdout, as its text with `#` for each number, and the numbers."""
    lines = run.stdout.splitlines()[: -1 if run.was_stopped and not run.stdout.endswith("\n") else None]
    return [(" ".join(_NUMBER.sub("#", line.replace("#", "")).split()), _NUMBER.findall(line)) for line in lines]


def _different_result(one: TrialRun[Any], other: TrialRun[Any]) -> str:
    for kind, words in _KINDS.items():
        for key in {key for key in (*one.results, *other.results) if key[-1] == kind}:
            ours, theirs = one.results.get(key, []), other.results.get(key, [])
            if len(ours) != len(theirs) or not all(map(_agree, ours, theirs, [one.was_stopped] * len(ours))):
                return words
    return ""


def _agree(one: Series, other: Series, was_stopped: bool) -> bool:
    shared = one.keys() & other.keys()
    is_complete = len(shared) >= (_SHORTEST_SHARE if was_stopped else 1) * max(len(one), len(other))
    return is_complete and all(_is_same(one[count], other[count]) for count in shared)


def _is_same(one: Figure, other: Figure) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return math.isclose(one, other, rel_tol=_TOLERANCE) or (math.isnan(one) and math.isnan(other))
