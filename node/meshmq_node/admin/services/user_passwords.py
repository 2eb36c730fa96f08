"""What a change to a user makes of its password, and of the old one that may overlap with it."""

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
    """It hashes, so call it off the event loop. Raises InvalidInput."""
    new, old = user.password_hash, user.old_password_hash
    if password is not UNSET:
        new = None if password is None else hashing.hash_unless_same(password, user.password_hashes)
    if isinstance(old_password, str):
        if new is None:
            message = "A user with no password cannot have an old one. Nothing was changed."
            raise invalid("setting", message, "Give the password too.")
        old = hashing.hash_unless_same(old_password, (new, *user.password_hashes))
    elif new is not None and new != user.password_hash and keep_old:
        if old_password is None:  # A file that said both would retire it when next applied.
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
        old = None  # A password that has leaked must not outlive its change.
    return Hashes(new, None if old == new else old)
