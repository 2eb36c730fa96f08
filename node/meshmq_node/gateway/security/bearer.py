"""Recognises OAuth tokens. Verifying one needs I/O, and is done in transport/oauth/tokens.py."""

import re
from typing import NamedTuple

# A JWT starts with `{"` in Base64 or, where its issuer formats JSON, with `{` and white space.
_SHAPE = re.compile(
    r"\s*(?:OAUTH~[^~]*~)?((?:eyJ|(?:eyA|ewo|ew0)[\w-]{16})[\w-]*\.[\w-]+\.[\w-]*)\s*", re.ASCII
)


class TokenHolder(NamedTuple):
    user: str
    expires_ms: int


# The holder, or the reason why the token was refused, or None if it could not be checked.
TokenResult = TokenHolder | str | None


def token_in(password: str) -> str | None:
    found = _SHAPE.fullmatch(password)
    return found[1] if found else None
