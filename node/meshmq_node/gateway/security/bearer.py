"""What a login needs to know of OAuth tokens. Checking one takes I/O, and is in tokens.py."""

import re
from typing import NamedTuple

# A JWT starts with `{"` in Base64 or, where its issuer formats JSON, with `{` and white space.
_SHAPE = re.compile(
    r"\s*(?:OAUTH~[^~]*~)?((?:eyJ|(?:eyA|ewo|ew0)[\w-]{16})[\w-]*\.[\w-]+\.[\w-]*)\s*", re.ASCII
)


class TokenHolder(NamedTuple):
    user: str
    expires_ms: int


TokenResult = (
    TokenHolder | str | None
)  # Who it is; or why it was refused; or None, if that is not known.


def token_in(password: str) -> str | None:
    found = _SHAPE.fullmatch(password)
    return found[1] if found else None
