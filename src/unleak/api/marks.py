"""`unleak.step`, which may stay in a program for good: outside `unleak run` it loads nothing and does nothing."""

import sys


def step() -> None:
    """Say that a step has ended, from a callback or middleware. `unleak run` then counts these steps and no others."""
    agents = getattr(sys.modules.get("unleak.agent.loop_agent"), "LoopAgent", None)  # an attach may be loading it
    if agents and (agent := agents.at_work):
        agent.mark_step(sys._getframe(1))
