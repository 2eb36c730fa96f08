"""Waiting, within a bound, for other processes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from meshmq.errors import MeshMQError, Problem

WAIT_S_MAX = 60.0
POLL_S = 0.02

Found = TypeVar("Found")


class LaunchError(MeshMQError):
    """A local node did not do what was waited for."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(Problem("launch-failed", message, remedy))


async def wait_for(
    look: Callable[[], Awaitable[Found | None]], what: str, timeout: float = WAIT_S_MAX
) -> Found:
    """Return the first true value that `look` gives. Raises LaunchError after the time-out."""
    try:
        async with asyncio.timeout(timeout):
            while not (found := await look()):
                await asyncio.sleep(POLL_S)
            return found
    except TimeoutError:
        raise LaunchError(f"Waited {timeout:g} s in vain for {what}.") from None
