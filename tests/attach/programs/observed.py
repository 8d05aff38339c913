"""`observed.py STEPS PROCESSES ARGS...` is `unleak ARGS...` for a test that ends the watch by Ctrl-C, not by the clock.

It creates the file `seen` once unleak has attached to that many processes, and has then counted that many steps.
"""

import sys
from pathlib import Path

from unleak.__main__ import main
from unleak.attach import host, visit
from unleak.thresholds import attach as thresholds

STEPS, PROCESSES = int(sys.argv.pop(1)), int(sys.argv.pop(1))
thresholds.HURRIED_SECONDS = thresholds.ANSWER_SECONDS  # so that a busy machine gives the same report
thresholds.LEAST_AGE = 0  # the job says when its children are ready
thresholds.SETTLING_SECONDS = 0


class ObservedVisit(visit.Visit):
    first_step = None

    def _poll(self):
        state = super()._poll()
        if len(state.watched) >= PROCESSES and host.STARTING not in state.refusals.values():
            steps = state.report.loop.steps if state.report and state.report.loop else 0
            self.first_step = steps if self.first_step is None else self.first_step
            if steps - self.first_step >= STEPS:
                Path("seen").touch()
        return state


visit.Visit = ObservedVisit
main()
