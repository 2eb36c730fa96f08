"""Bounded waits on the core, for the parts of a node that are written as coroutines."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from meshmq.errors import MeshMQError, Problem, outcome_unknown
from meshmq.futures import resolve
from meshmq_node.cluster.admission import SITE, ClientKey
from meshmq_node.cluster.change_requests import NO_QUORUM
from meshmq_node.cluster.log_view import DEADLINE_S
from meshmq_node.gateway.gateway import Gateway

Value = TypeVar("Value")

ANSWER_S_MAX = DEADLINE_S
_QUORUM_S_MAX = 3.0
_POLL_S = 0.005

OVERLOADED = Problem(
    "overloaded",
    "This node has more waiting for its log than it may hold. Nothing was stored or changed.",
    "Try again in a moment.",
)


async def until(condition: Callable[[], object], seconds: float) -> bool:
    """Return whether the condition came true in time."""
    loop = asyncio.get_running_loop()
    deadline, pause = loop.time() + seconds, _POLL_S / 4
    while not condition():
        if loop.time() >= deadline:
            return False
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, _POLL_S * 5)
    return True


def unanswered() -> Problem:
    return outcome_unknown(f"The site did not answer within {ANSWER_S_MAX:g} s")


async def callback(
    start: Callable[[Callable[[Value], None]], None],
    timed_out: Callable[[], Problem] = unanswered,
) -> Value:
    """Await what the core gives to a callback. Raises MeshMQError if nothing comes in time."""
    future: asyncio.Future[Value] = asyncio.get_running_loop().create_future()
    start(partial(resolve, future))
    try:
        async with asyncio.timeout(ANSWER_S_MAX):
            return await future
    except TimeoutError:
        raise MeshMQError(timed_out()) from None


async def room_in_log(gateway: Gateway, client: ClientKey = SITE) -> None:
    """Wait until the log can take a request from this client. Raises MeshMQError if it cannot.

    Call this before submitting anything, so that the error can truthfully say that nothing changed.
    """
    if gateway.is_full(client):
        gateway.slowed["log"] += 1
    if not await until(lambda: gateway.is_ready and not gateway.is_full(client), _QUORUM_S_MAX):
        raise MeshMQError(OVERLOADED if gateway.is_ready else gateway.standby_problem or NO_QUORUM)
