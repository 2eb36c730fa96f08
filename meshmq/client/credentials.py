"""Getting a password or an OAuth access token from the application."""

import asyncio
import inspect
import json
import time
from base64 import urlsafe_b64decode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from meshmq.errors import ConnectionFailed, MeshMQError, Problem, invalid
from meshmq.wire import TOKEN_CHARACTERS_MAX

Secret = str | Callable[[], str | Awaitable[str]]
OnRefused = Callable[[MeshMQError], object]

FUNCTION_FAILED_CODES = "no-token", "no-password"


@dataclass(frozen=True, slots=True)
class Credential:
    """What a client sends as its password. Only a URL's may be empty, meaning no password."""

    kind: Literal["password", "token", "URL's password"]
    source: Secret = field(repr=False)

    async def fetch(self, timeout: float) -> str:
        """Return the password or token, calling the application's function if there is one.

        Raises ConnectionFailed if that function fails, since a later call may work, or InvalidInput
        if the value is unusable.
        """
        found: object = self.source
        if callable(self.source):
            try:
                async with asyncio.timeout(timeout):
                    found = await asyncio.to_thread(self.source)  # The function may block.
                    found = await found if inspect.isawaitable(found) else found
            except Exception as error:
                # The error's own text may quote the application's secret.
                message = f"The {self.kind} function failed with {type(error).__name__}."
                problem = Problem(f"no-{self.kind}", message, "Check that it can reach its source.")
                raise ConnectionFailed(problem) from error
        return self._checked(found)

    def _checked(self, found: object) -> str:
        # With an empty token or password, the client would be let in as anonymous.
        if self.kind == "token":
            if not isinstance(found, str) or not found.strip() or not found.isascii():
                raise invalid("setting", "A token must be ASCII text, and not empty.")
            found = found.strip()
        if not isinstance(found, str) or (self.kind == "password" and not found):
            raise invalid("setting", "A password must be text, and not empty.")
        try:
            size = len(found.encode())
        except UnicodeError:
            raise invalid("setting", "The password is not valid Unicode.") from None
        if size > TOKEN_CHARACTERS_MAX:
            message = (
                f"The {self.kind} has {size:,} bytes, and the limit is {TOKEN_CHARACTERS_MAX:,}."
            )
            raise invalid("setting", message, "Have a token's issuer put fewer claims in it.")
        return found

    def has_expired(self) -> bool:
        """Whether this is a fixed token that has expired, so that no later login can succeed."""
        if not isinstance(self.source, str):
            return False
        try:
            _, claims, _ = self.source.rpartition("~")[2].split(".")
            return bool(float(json.loads(urlsafe_b64decode(claims + "=="))["exp"]) <= time.time())
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            return False
