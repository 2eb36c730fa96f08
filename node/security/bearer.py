"""What a login needs to know of OAuth tokens. Checking one takes I/O, and is in tokens.py."""

import re
from typing import NamedTuple

_SHAPE = re.compile(r"(?:OAUTH~[^~]*~)?(eyJ[\w-]*\.[\w-]+\.[\w-]*)", re.ASCII)
_TOKEN_CHARACTERS_MAX = 16_384


class Bearer(NamedTuple):
    user: str
    expires_ms: int


Verdict = Bearer | str | None  # Who it is; or why it was refused; or None, if that is not known.


def token_in(password: str) -> str | None:
    found = _SHAPE.fullmatch(password) if len(password) <= _TOKEN_CHARACTERS_MAX else None
    return found[1] if found else None
