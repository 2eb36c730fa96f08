"""Works out a user's password hashes after a change, including an old password that still works."""

from typing import NamedTuple

from msgspec import UNSET, UnsetType

from meshmq.errors import invalid
from meshmq_node.gateway.security import hashing
from meshmq_node.statemachine.access.users import User


class Hashes(NamedTuple):
    password_hash: str | None
    old_password_hash: str | None


def hashes_after(
    user: User,
    password: str | UnsetType | None,
    old_password: str | UnsetType | None,
    *,
    keep_old: bool,
) -> Hashes:
    """Return the hashes to store.

    Hashing is slow, so call this in a thread. Raises InvalidInput.
    """
    new, old = user.password_hash, user.old_password_hash
    if password is not UNSET:
        new = None if password is None else hashing.hash_unless_same(password, user.password_hashes)
    if isinstance(old_password, str):
        if new is None:
            message = "A user with no password cannot have an old one. Nothing was changed."
            raise invalid("setting", message, "Give the password too.")
        old = hashing.hash_unless_same(old_password, (new, *user.password_hashes))
    elif new is not None and new != user.password_hash and keep_old:
        # A file of definitions with both settings would retire the kept password when next applied.
        if old_password is None:
            raise invalid(
                "setting",
                "keep_old_password keeps the password that a null old_password retires. "
                "Nothing was changed.",
                "Leave one of them out.",
            )
        if old not in (None, new):
            raise invalid(
                "setting",
                "The user still has an old password, which this would end. Nothing was changed.",
                "Retire it first, once its clients have the present one.",
            )
        old = user.password_hash
    elif old_password is None or new != user.password_hash:
        old = None  # A password may be changed because it leaked, so no earlier one stays valid.
    return Hashes(new, None if old == new else old)
