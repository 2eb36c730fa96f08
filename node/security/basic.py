"""Names with a colon in HTTP Basic, which ends the name at the first one (RFC 7617)."""

from collections.abc import Callable
from dataclasses import replace
from urllib.parse import unquote

from node.security.bearer import token_in
from node.security.login import Credentials

_COLONS_MAX = 16


def resolved(given: Credentials, names_user: Callable[[str], bool]) -> Credentials:
    """Return the first reading that names a user: as sent, percent-decoded, or to a later colon.

    Only one reading is ever checked, so a request earns no more than one guess.
    """
    if names_user(given.user):
        return given
    if names_user(decoded := unquote(given.user)):
        return replace(given, user=decoded)
    name, password = given.user, given.password
    for _ in range(_COLONS_MAX):
        more, colon, password = password.partition(":")
        if not colon:
            break
        name = f"{name}:{more}"
        if names_user(name) or token_in(password):  # A token's subject need not be a user.
            return replace(given, user=name, password=password)
    return given
