"""Finds user names that contain a colon, which HTTP Basic takes as the name's end (RFC 7617)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from urllib.parse import unquote

from meshmq_node.gateway.security.bearer import token_in
from meshmq_node.gateway.security.login import Credentials

_COLONS_MAX = 16


def resolved(
    given: Credentials, names_user: Callable[[str], bool], takes_tokens: Callable[[str], bool]
) -> Credentials:
    """Return the first reading of the credentials that names a user.

    The name is tried as sent, then percent-decoded, then extended to each later colon. Only the
    chosen reading is checked against a password, so one request is never more than one guess.
    """
    longer = list(_longer_names(given))
    # Readings with a token are tried first. Otherwise the answer would tell the token's holder
    # which shorter names belong to users.
    for each in longer:
        if token_in(each.password) and takes_tokens(each.user):
            return each
    decoded = replace(given, user=unquote(given.user))
    # A token's subject need not be a user.
    otherwise = decoded if token_in(given.password) else given
    return next((each for each in (given, decoded, *longer) if names_user(each.user)), otherwise)


def _longer_names(given: Credentials) -> Iterator[Credentials]:
    name, password = given.user, given.password
    for _ in range(_COLONS_MAX):
        more, colon, password = password.partition(":")
        if not colon:
            return
        name = f"{name}:{more}"
        yield replace(given, user=name, password=password)
