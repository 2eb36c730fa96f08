"""Polls for a condition in another process, with a time-out."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from meshmq.errors import MeshMQError, Problem

WAIT_S_MAX = 60.0
POLL_S = 0.02

Found = TypeVar("Found")


class LaunchError(MeshMQError):
    """A local node failed to start, or did not reach the awaited state in time."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(Problem("launch-failed", message, remedy))


async def wait_for(
    condition: Callable[[], Awaitable[Found | None]], what: str, timeout: float = WAIT_S_MAX
) -> Found:
    """Poll `condition`, and return its first true value. Raises LaunchError on time-out."""
    try:
        async with asyncio.timeout(timeout):
            while not (found := await condition()):
                await asyncio.sleep(POLL_S)
            return found
    except TimeoutError:
        raise LaunchError(f"Waited {timeout:g} s in vain for {what}.") from None
