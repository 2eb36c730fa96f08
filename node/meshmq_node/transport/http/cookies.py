"""The console's login, as a signed cookie. No node stores it, so any node of the site accepts it.

The signing key includes the user's password hash, or the operator's password. So retiring that
password ends the session, and one user's cookie is of no help in guessing another's password.
"""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Mapping

import msgspec

from meshmq.errors import Problem
from meshmq_node.base.settings import Settings
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.gateway.security.login import NOT_CAUGHT_UP, OLD_ADMIN_PROOF, Login
from meshmq_node.statemachine.access.users import ADMIN

LIFE_MS = 12 * 3_600_000
# A cookie that holds an OAuth token is not signed, since the token is checked on each request.
TOKEN_PREFIX = "token:"
VALUE_CHARACTERS_MAX = 32_000

_PART_CHARACTERS_MAX = 4000  # Browsers silently drop a longer cookie.

ENDED = Problem("login-failed", "The session has ended.", "Log in again.")

_Claim = tuple[str, str, int]  # The tenant, the user, and the expiry time in ms.


class Cookies:
    def __init__(self, gateway: Gateway, settings: Callable[[], Settings]) -> None:
        """`settings` returns the current secrets, which may be changed while the node runs."""
        # The name includes the site, since a browser sends a cookie to every port of a host, and
        # one host may serve several sites.
        self.name = f"meshmq-{gateway.site_name}"
        extra = range(1, VALUE_CHARACTERS_MAX // _PART_CHARACTERS_MAX)
        self.part_names = [self.name, *(f"{self.name}~{number}" for number in extra)]
        self._gateway = gateway
        self._settings = settings

    def split(self, value: str) -> dict[str, str]:
        """A long token is spread over several cookies."""
        size = _PART_CHARACTERS_MAX
        parts = (value[at : at + size] for at in range(0, len(value), size))
        return dict(zip(self.part_names, parts, strict=False))

    def joined(self, sent: Mapping[str, str]) -> str:
        return "".join(sent.get(name, "") for name in self.part_names)

    def sign(self, login: Login) -> str:
        """Return the cookie for a login that was made with a password."""
        claim = login.tenant, login.user, self._gateway.wall_ms + LIFE_MS
        text = urlsafe_b64encode(msgspec.json.encode(claim)).decode().rstrip("=")
        proof = str(login.proof)
        if login.user == ADMIN:
            settings, is_old = self._settings(), proof == OLD_ADMIN_PROOF
            proof = settings.old_admin_password if is_old else settings.admin_password
        return f"{text}.{self._signature(text, proof)}"

    def verify(self, cookie: str, tenant: str, client_id: str) -> Login | Problem:
        """Verify a cookie, and return its login. `tenant` is the one in the request, if any."""
        text, _, signature = cookie.partition(".")
        if (claim := _claim_in(text)) is None:
            return ENDED
        home, user, end_ms = claim
        if (proof := self._signer(text, signature, home, user)) is None:
            return ENDED if user == ADMIN or self._gateway.has_caught_up else NOT_CAUGHT_UP
        if end_ms <= self._gateway.wall_ms:
            return ENDED
        if user == ADMIN:
            return Login(tenant or home, user, client_id, user, True, "password")
        if tenant not in ("", home):
            return ENDED
        return Login(home, user, client_id, user, False, "password", proof, end_ms)

    def password_behind(self, cookie: str) -> str | None:
        """Return the password attempt that an operator's cookie amounts to, if it is one.

        If the node has no secret, the key depends only on the operator's password, so forging the
        cookie is a way to guess it. The caller therefore passes the result through the usual limits
        on guessing. A valid cookie gives the right password, and any other a wrong one.
        """
        settings, (text, _, signature) = self._settings(), cookie.partition(".")
        if settings.secret or not settings.admin_password:
            return None
        if (claim := _claim_in(text)) is None or claim[1] != ADMIN:
            return None
        return self._signer(text, signature, "", ADMIN) or cookie

    def _signer(self, text: str, signature: str, tenant: str, name: str) -> str | None:
        """Which of the user's proofs the cookie was signed with, if any."""
        if text.isascii() and signature.isascii():
            for proof in self._proofs(tenant, name):
                if hmac.compare_digest(signature, self._signature(text, proof)):
                    return proof
        return None

    def _proofs(self, tenant: str, name: str) -> tuple[str, ...]:
        if name == ADMIN:
            new, old = self._settings().admin_password, self._settings().old_admin_password
            return tuple(filter(None, (new, old))) if new else ()
        return self._gateway.queries.password_hashes(tenant, name)

    def _signature(self, text: str, proof: str) -> str:
        parts = "console", self._gateway.site_name, self._settings().secret, proof
        key = b"\0".join(each.encode(errors="replace") for each in parts)
        return hmac.new(key, text.encode(), "sha256").hexdigest()


def _claim_in(text: str) -> _Claim | None:
    try:
        return msgspec.json.decode(urlsafe_b64decode(text + "=="), type=_Claim)
    except ValueError:
        return None
