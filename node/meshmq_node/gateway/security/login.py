"""What a client offers to prove who it is, and what it is then known as."""

from dataclasses import dataclass, field
from hashlib import blake2b

from meshmq.errors import Problem
from meshmq.wire import TOKEN_CHARACTERS_MAX
from meshmq_node.statemachine.access.users import ANONYMOUS

# These stand for the hashes of the operator's passwords, which a node knows and so never hashes.
ADMIN_PROOF, OLD_ADMIN_PROOF = "admin", "old admin"
METRICS_TOKEN = "metrics token"  # A method of logging in, which is good for nothing but a scrape.

LOGIN_FAILED = Problem(
    "login-failed",
    "The user name, the password, the token or the certificate is wrong or missing.",
    "Check them and the tenant. The node's log says which.",
)
# A node starts with the users and rights that it last knew, and some may have gone since.
NOT_CAUGHT_UP = Problem(
    "no-quorum", "This node has not yet learnt its site's users.", "Try again, or use another node."
)
LOGIN_BUSY = Problem(
    "overloaded",
    "The node cannot check this login now: too many wait, or the token's issuer is unreachable.",
    "Try again in a moment.",
)
TOKEN_TOO_LONG = Problem(
    "login-failed",
    f"A token may have at most {TOKEN_CHARACTERS_MAX:,} characters, and this login has more.",
    "Have its issuer put fewer groups or other claims in it.",
)


@dataclass(frozen=True, slots=True)
class Credentials:
    user: str = ""
    password: str = field(default="", repr=False)  # Or a token.
    tenant: str = ""
    client_id: str = ""
    source: str = ""
    certificate: str = ""  # The common name of one that TLS has verified.
    is_scrape: bool = False
    protocol: str = ""
    connection: str = ""  # It tells clients apart where a login comes with no client id.


@dataclass(frozen=True, slots=True)
class Login:
    tenant: str
    user: str  # Empty unless something proves it.
    client_id: str
    account: str = ANONYMOUS  # Whose rights it has.
    is_operator: bool = False  # It may manage the whole site.
    method: str = ""  # password, certificate, token, metrics token, or unchecked.
    proof: object = field(default=None, repr=False)  # What it was checked against.
    expires_ms: int = 0
    source: str = ""  # The address that it came from. A client id is only what a client claims.

    @property
    def scope(self) -> str | None:
        """The one tenant that it may know of, or None if it may know of all."""
        return None if self.is_operator else self.tenant

    @property
    def client(self) -> tuple[str, str]:
        """Whose turn its work waits for."""
        return self.tenant, self.client_id

    @property
    def user_hash(self) -> str:
        """A level of its reply addresses, so that no other user can listen on them."""
        return blake2b(self.user.encode(), digest_size=8).hexdigest()
