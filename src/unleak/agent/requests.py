"""Does what `unleak attach` asks of an agent, whether it has brought that agent or `unleak run` has."""

import _thread
import contextlib

from unleak.agent import questions
from unleak.agent.base import Agent
from unleak.agent.collecting import collect_for_good
from unleak.collector import collect
from unleak.findings import Collected
from unleak.process.copies import describe_failure
from unleak.protocol import Fulfilled, Request


def fulfil(agent: Agent, request: Request) -> None:
    # Counted first, or a snapshot could mistake the freed memory for the end of the leak.
    agent.asked_collections += request is Request.KEEP_COLLECTING
    try:
        result = _list_holders(agent) if request is Request.LIST_HOLDERS else _collect(request)
    except Exception as error:
        is_listing = request is Request.LIST_HOLDERS
        subject = "unleak could not list what holds the most memory" if is_listing else "--collect failed"
        result = Fulfilled(limits=(f"{subject}: {describe_failure(error)}.",))
    if agent.is_running:
        if request is Request.COLLECT:
            agent.after_first_collection()
        with contextlib.suppress(Exception):
            agent.connection.send(result)


def _list_holders(agent: Agent) -> Fulfilled:
    return Fulfilled(questions.holders_now(is_cancelled=lambda: not agent.is_running))


def _collect(request: Request) -> Fulfilled:
    result = collect()
    if request is Request.KEEP_COLLECTING:
        _thread.start_new_thread(collect_for_good, ())
    limits = tuple(f"--collect could not free some reference cycles: {reason}." for reason in result.left)
    return Fulfilled(collected=Collected(1, result.cycles, result.bytes), limits=limits)
