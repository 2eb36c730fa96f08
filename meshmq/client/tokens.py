"""Getting an OAuth access token from the application."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable

from meshmq.errors import ConnectionFailed, Problem, invalid

Token = str | Callable[[], str | Awaitable[str]]

NO_TOKEN = "no-token"


async def fetch(token: Token, timeout: float) -> str:
    """Raises ConnectionFailed if the function fails, as it may do better later; or InvalidInput."""
    found: object = token
    if callable(token):
        try:
            async with asyncio.timeout(timeout):
                found = await asyncio.to_thread(token)  # It may well block on its issuer.
                found = await found if inspect.isawaitable(found) else found
        except Exception as error:
            # Its own words may quote the application's secret.
            message = f"The token function failed with {type(error).__name__}."
            problem = Problem(NO_TOKEN, message, "Check that it can reach its issuer.")
            raise ConnectionFailed(problem) from error
    # Without one, the client would be let in as anonymous.
    if not isinstance(found, str) or not found.strip() or not found.isascii():
        raise invalid("setting", "A token must be ASCII text, and not empty.")
    return found.strip()
