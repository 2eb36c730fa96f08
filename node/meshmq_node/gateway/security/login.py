"""The credentials that a client presents, and the login that it gets if they are right."""

from dataclasses import dataclass, field
from hashlib import blake2b

from meshmq.errors import Problem
from meshmq.wire import TOKEN_CHARACTERS_MAX
from meshmq_node.statemachine.access.users import ANONYMOUS

# These stand in for hashes of the operator's passwords, which the node has in plain text and so
# never hashes.
ADMIN_PROOF, OLD_ADMIN_PROOF = "admin", "old admin"
METRICS_TOKEN = "metrics token"  # A login method that allows only reading the metrics.

LOGIN_FAILED = Problem(
    "login-failed",
    "The user name, the password, the token or the certificate is wrong or missing.",
    "Check them and the tenant. The node's log says which.",
)
# A node starts with the users and rights that it last stored, and some of those may have been
# removed since.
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
    password: str = field(default="", repr=False)  # A password or a token.
    tenant: str = ""
    client_id: str = ""
    source: str = ""
    certificate: str = ""  # The common name of a client certificate that TLS has verified.
    is_scrape: bool = False
    protocol: str = ""
    connection: str = ""  # Tells clients apart when a login has no client id.


@dataclass(frozen=True, slots=True)
class Login:
    tenant: str
    user: str  # Empty unless the name has been authenticated.
    client_id: str
    account: str = ANONYMOUS  # The user whose rights apply to this login.
    is_operator: bool = False  # Whether this login may manage the whole site.
    method: str = ""  # password, certificate, token, metrics token, or unchecked.
    # The password hash or OAuth settings that the login was checked against.
    proof: object = field(default=None, repr=False)
    expires_ms: int = 0
    source: str = ""  # The client's address. Unlike the client id, the client cannot choose it.
    # The key under which this client's work is queued, so that clients take turns.
    client: tuple[str, str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "client", (self.tenant, self.client_id))

    @property
    def scope(self) -> str | None:
        """The only tenant that this login may see, or None if it may see all."""
        return None if self.is_operator else self.tenant

    @property
    def user_hash(self) -> str:
        """A hash of the user name.

        It is a level of reply addresses, to keep other users off them.
        """
        return blake2b(self.user.encode(), digest_size=8).hexdigest()
