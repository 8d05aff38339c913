"""A loop that the program runs again and again, from lines that no loop repeats: `trial(1)`, `trial(2)` and so on.

Each run is a nest of its own, so only total memory can be compared between them.
"""

from collections import defaultdict
from collections.abc import Iterable

from unleak.findings import Location
from unleak.judge.history import for_outer_step, growing
from unleak.judge.nests import NestRecord
from unleak.protocol import LoopState
from unleak.series import Point
from unleak.sizes import size
from unleak.thresholds.pacing import LEAST_GROWTH


def doubt_about_reruns(nests: Iterable[NestRecord], least_rate: float) -> str:
    """Why they cannot be called clean, if they cannot. `least_rate` is for a step within a run."""
    runs: dict[Location, list[LoopState]] = defaultdict(list)
    for nest in nests:
        states = [nest.state(key) for key in nest.moment.loops]
        if nest.moment.work and (state := max(states, key=lambda state: state.iterations)).levels:
            runs[state.location].append(state)
    for location, states in runs.items():
        ends = [Point(number, state.levels[-1][1]) for number, state in enumerate(states)]
        if trend := growing(ends, for_outer_step(least_rate, min(state.iterations for state in states)), LEAST_GROWTH):
            return (
                f"`{location.source}` is run from one line after another, and each run leaves {size(int(trend.rate))} "
                "behind. Make the calls in a loop, and unleak will name the variable that keeps it."
            )
    return ""
