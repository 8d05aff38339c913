"""Connects a process of a job to the supervisor, and starts its agent."""

import json
import os
from dataclasses import replace
from types import FrameType

from unleak.agent.loop_agent import LoopAgent
from unleak.heap import interpreter
from unleak.process import channel, fork
from unleak.protocol import Settings


def start_supervised(encoded_settings: str, descriptor: int, is_child: bool, top: FrameType | None) -> None:
    """`descriptor` is negative unless the process has inherited its socket. `top` is the frame that is running."""
    if interpreter.UNSUPPORTED:
        return
    settings = Settings(**json.loads(encoded_settings))
    is_first = os.getppid() == settings.supervisor
    if descriptor < 0:
        descriptor = channel.join(settings.address)
    else:
        fork.die_with_parent()
    LoopAgent(replace(settings, descriptor=descriptor, is_child=is_child), sibling=is_first).run_until_exit(top)
