"""Names with a colon in HTTP Basic, which ends the name at the first one (RFC 7617)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from urllib.parse import unquote

from meshmq_node.gateway.security.bearer import token_in
from meshmq_node.gateway.security.login import Credentials

_COLONS_MAX = 16


def resolved(
    given: Credentials, names_user: Callable[[str], bool], takes_tokens: Callable[[str], bool]
) -> Credentials:
    """Return the first reading that names a user: as sent, percent-decoded, or to a later colon.

    Only one reading is ever checked, so a request earns no more than one guess.
    """
    longer = list(_longer_names(given))
    # A token comes first, or the answer would tell its holder which shorter names are users'.
    for each in longer:
        if token_in(each.password) and takes_tokens(each.user):
            return each
    decoded = replace(given, user=unquote(given.user))
    otherwise = decoded if token_in(given.password) else given  # A subject need not be a user.
    return next((each for each in (given, decoded, *longer) if names_user(each.user)), otherwise)


def _longer_names(given: Credentials) -> Iterator[Credentials]:
    name, password = given.user, given.password
    for _ in range(_COLONS_MAX):
        more, colon, password = password.partition(":")
        if not colon:
            return
        name = f"{name}:{more}"
        yield replace(given, user=name, password=password)
