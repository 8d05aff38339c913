"""`unleak.step`, which is safe to leave in a program: outside `unleak run` it imports nothing and does nothing."""

import sys


def step() -> None:
    """Mark the end of a step, for a program whose steps are not the iterations of a loop that unleak can see.

    Call it from a callback or middleware. `unleak run` and `unleak attach` then count only these steps. When unleak is
    not watching, it does nothing.
    """
    agents = getattr(sys.modules.get("unleak.agent.loop_agent"), "LoopAgent", None)  # it may be half imported
    if agents and (agent := agents.at_work):
        agent.mark_step(sys._getframe(1))
