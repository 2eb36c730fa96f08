"""Applies each login's current rights, and ends connections whose logins are no longer valid."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

from meshmq.envelope_bytes import body_start
from meshmq.errors import Problem
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.security import limits
from meshmq_node.gateway.security.audit import Auditor
from meshmq_node.gateway.security.limits import Limits
from meshmq_node.gateway.security.login import NOT_CAUGHT_UP, Login
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.access import restrictions
from meshmq_node.statemachine.access.rights import EVERYTHING, NOTHING, Rights
from meshmq_node.statemachine.access.users import ADMIN, ANONYMOUS
from meshmq_node.statemachine.state import State

_RIGHTS_MAX = 50_000

_EXPIRED = Problem("login-failed", "The token has expired.", "Log in again with a new one.")
_PAUSED = Problem(
    "not-authorized",
    "The tenant's clients are paused.",
    "The operator can clear its clients_paused.",
)
_PAUSED_LOGIN = Problem("login-failed", _PAUSED.message, _PAUSED.remedy)
_REVOKED = Problem(
    "login-failed",
    "The user was deleted or disabled, or its credentials have changed.",
    "Log in again with the present ones.",
)


class AdmittedClient(NamedTuple):
    login: Login
    end: Callable[[Problem], None]
    protocol: str
    address: str
    number: int
    since_ms: int
    since_index: int


class Access:
    def __init__(self, status: NodeStatus, auditor: Auditor, *, is_open: bool) -> None:
        self.auditor = auditor
        self.limits = Limits()
        self.direct_refused = 0
        self._status = status
        self._is_open = is_open
        self._admitted: dict[object, AdmittedClient] = {}
        self._connection_count = 0
        self._rights: dict[tuple[str, str, str], Rights] = {}
        self._seen_state: State | None = None
        self._seen_version = 0
        self._revision = self._cached_for = self._swept_for = 0
        self._expiry_ms: float = inf
        self._has_caught_up = False

    @property
    def knows_users(self) -> bool:
        """Whether the node has caught up with its site at any time since it started."""
        return self._has_caught_up or self._status.has_caught_up

    def revision(self) -> int:
        """Return a number that rises whenever any login's rights or pause may have changed."""
        state = self._status.state
        if state is not self._seen_state or state.users_version != self._seen_version:
            self._seen_state, self._seen_version = state, state.users_version
            self._revision += 1
        return self._revision

    def login_as(self, tenant: str, user: str, client_id: str) -> Login:
        """Make a login for acting in the name of a user who has left, as in publishing a will."""
        found = self._status.state.tenants.get(tenant)
        if user == ADMIN or not user:
            return Login(tenant, user, client_id, user or ANONYMOUS, bool(user) or self._is_open)
        oauth = found.settings.oauth if found and user not in found.users else None
        return Login(tenant, user, client_id, (oauth and oauth.default_user) or user)

    def rights(self, login: Login) -> Rights:
        if login.account == ADMIN and login.is_operator:
            return EVERYTHING
        state = self._status.state
        tenant = state.tenants.get(login.tenant)
        user = tenant.users.get(login.account) if tenant else None
        if tenant is None or user is None:
            return EVERYTHING if login.is_operator else NOTHING
        # `step` deals with expired tokens, so that the client is told to log in again instead of
        # being refused an operation.
        if not user.enabled or self._revocation(login) is not None:
            return NOTHING
        if self._cached_for != (revision := self.revision()) or len(self._rights) > _RIGHTS_MAX:
            self._cached_for, self._rights = revision, {}
        key = login.tenant, login.user, login.account
        if (found := self._rights.get(key)) is None:
            lists = tenant.profiles[user.profile] if user.profile else user
            granted = lists.publish, lists.subscribe, user.queues, user.role
            is_invited = partial(self._is_invited, login)
            barred = restrictions.of_user(
                tenant.semp_notes, login.account, user.profile, login.user
            )
            found = self._rights[key] = Rights(
                login.user,
                login.user_hash,
                *granted,
                is_invited,
                barred,
                exchanges=lists.exchanges,
                declare=lists.declare,
            )
        return found

    def _is_invited(self, login: Login, name: str) -> bool:
        if (queue := self._status.state.find_queue(login.tenant, name)) is None:
            return False
        return queue.settings.open_to_all or queue.settings.owner in (login.user, login.account)

    def lapse(self, login: Login) -> Problem | None:
        """Return the reason why the login is no longer valid, or None if it is valid."""
        is_expired = 0 < login.expires_ms <= self._status.clock.wall_ms
        if problem := _EXPIRED if is_expired else self._revocation(login):
            return problem
        if problem := self.rights(login).restrictions.refuse_address(login.source):
            return problem
        may_manage = login.is_operator or not self.pause(login) or self.rights(login).role != "none"
        return None if may_manage else _PAUSED_LOGIN

    def pause(self, login: Login) -> Problem | None:
        """Return a problem if the tenant's clients are paused, and so may not send or receive.

        A pause is kept separate from rights, because a message is discarded if its reader has no
        right to it.
        """
        tenant = self._status.state.tenants.get(login.tenant)
        return _PAUSED if tenant is not None and tenant.settings.clients_paused else None

    def _reason_to_disconnect(self, login: Login, protocol: str) -> Problem | None:
        """A pause does not end a native connection, because that also carries management."""
        return self.lapse(login) or (None if protocol == "native" else self.pause(login))

    def _revocation(self, login: Login) -> Problem | None:
        tenant = self._status.state.tenants.get(login.tenant)
        if login.is_operator:
            needs_proof = login.method == "unchecked" and tenant and tenant.is_guarded
            return _REVOKED if needs_proof else None
        user = tenant.users.get(login.account) if tenant else None
        if tenant is None or user is None or not user.enabled:
            return _REVOKED
        if login.method == "token" and login.account != login.user and login.user in tenant.users:
            # The token's subject now has its own user entry, which may be meant to lock it out.
            return _REVOKED
        if login.method == "password":
            return None if login.proof in user.password_hashes else _REVOKED
        proof = tenant.settings.oauth if login.method == "token" else None
        return None if login.proof == proof else _REVOKED

    def enter(
        self,
        key: object,
        login: Login,
        end: Callable[[Problem], None],
        protocol: str = "",
        address: str = "",
    ) -> Problem | None:
        """Admit a client, or say why not. `end` is called if its login lapses before `leave`."""
        if not (login.is_operator or self.knows_users):
            return NOT_CAUGHT_UP
        tenant = self._status.state.tenants.get(login.tenant)
        if problem := self._reason_to_disconnect(login, protocol) or (
            tenant and self.limits.refuse_connection(tenant)
        ):
            return problem
        self._connection_count += 1
        facts = protocol, address, self._connection_count, self._status.clock.wall_ms
        self._admitted[key] = AdmittedClient(login, end, *facts, self._status.applied_index)
        self.limits.connections[login.tenant] += 1
        self._expiry_ms = min(self._expiry_ms, login.expires_ms or inf)
        return None

    def connections(self, tenant: str) -> list[tuple[object, AdmittedClient]]:
        return [(key, each) for key, each in self._admitted.items() if each.login.tenant == tenant]

    def count_by_protocol(self) -> Counter[str]:
        return Counter(admitted.protocol for admitted in self._admitted.values())

    def leave(self, key: object) -> None:
        if (admitted := self._admitted.pop(key, None)) is not None:
            self.limits.connections[admitted.login.tenant] -= 1
            if not self.limits.connections[admitted.login.tenant]:
                del self.limits.connections[admitted.login.tenant]

    def step(self) -> bool:
        """End the clients whose logins have lapsed. Returns whether any rights may have changed."""
        self.auditor.step()
        self._has_caught_up = self.knows_users
        state = self._status.state
        if self._swept_for == self.revision() and self._status.clock.wall_ms < self._expiry_ms:
            return False
        self._swept_for, self._expiry_ms = self.revision(), inf
        for key, admitted in list(self._admitted.items()):
            tenant = admitted.login.tenant
            is_gone = not state.has_tenant_since(tenant, admitted.since_index)
            reason = self._reason_to_disconnect(admitted.login, admitted.protocol)
            problem = problems.tenant_not_found(tenant) if is_gone else reason
            if problem is not None:
                self.leave(key)
                admitted.end(problem)
            else:
                self._expiry_ms = min(self._expiry_ms, admitted.login.expires_ms or inf)
        return True

    def add_refusals(
        self,
        login: Login,
        allowed: Rights,
        envelopes: list[bytes],
        faults: dict[int, Problem],
        *,
        is_whole: bool = False,
    ) -> None:
        """Add to `faults` each message that the user's rights or the tenant's rate limit forbid.

        `is_whole` means that one fault refuses all of the messages.
        """
        tenant = self._status.state.tenants.get(login.tenant)
        if tenant is not None and tenant.settings.clients_paused:
            faults |= dict.fromkeys(range(len(envelopes)), _PAUSED)
            return
        if not allowed.is_unlimited:
            refusals: dict[bytes, Problem] = {}  # By topic and header, so each is audited once.
            head, problem = b"", None
            for at, each in enumerate(envelopes):
                if at in faults:
                    continue
                if not (head and each.startswith(head)):
                    head = each[: body_start(each)]
                    problem = refusals.get(head) if refusals else None
                    if problem is None and (problem := allowed.refuse_message(head)) is not None:
                        refusals[head] = self.refuse(login, problem)
                if problem is not None:
                    faults[at] = problem
        if tenant is None or (is_whole and faults):
            return
        if tenant.settings.max_publish_rate is not None:
            valid = [at for at in range(len(envelopes)) if at not in faults]
            now = self._status.clock.now
            count = self.limits.allowance(tenant, len(valid), now, is_whole=is_whole)
            faults |= dict.fromkeys(valid[count:], limits.too_fast(tenant))

    def refuse(self, login: Login, problem: Problem, action: str = "") -> Problem:
        """Audit a refusal, and return its problem. By default, `action` comes from the problem."""
        said = problem.message.removeprefix("This user may not ").rsplit(". Nothing", 1)[0]
        who = login.tenant, login.user, login.source
        self.auditor.refusal("denial", *who, action or said, problem.code)
        return problem
