"""Password hashes. Each takes tens of milliseconds, so call these off the event loop."""

from collections.abc import Sequence

# The least that OWASP's password storage guide advises for Argon2id.
_MEMORY_KIB = 19 * 1024
_PASSES = 2


def hash_password(password: str) -> str:
    import argon2

    return argon2.PasswordHasher(_PASSES, _MEMORY_KIB, parallelism=1).hash(_encoded(password))


def verify(password_hash: str, password: str) -> bool:
    import argon2

    try:
        return argon2.PasswordHasher().verify(password_hash, _encoded(password))
    except (argon2.exceptions.VerificationError, argon2.exceptions.InvalidHashError):
        return False


def matching(hashes: Sequence[str], password: str) -> str | None:
    return next((each for each in hashes if verify(each, password)), None)


def hash_unless_same(password: str, stored: Sequence[str]) -> str:
    """Reuse a stored hash that matches, because a new hash would end the user's connections."""
    return matching(stored, password) or hash_password(password)


def _encoded(password: str) -> bytes:
    return password.encode(errors="replace")
