"""Turns credentials into a login, by a password, a certificate or a token."""

import hmac
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from meshmq import topics
from meshmq.errors import InvalidInput, Problem, invalid, quoted
from meshmq.wire import TOKEN_CHARACTERS_MAX
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.gateway.security import basic
from meshmq_node.gateway.security.audit import Auditor
from meshmq_node.gateway.security.bearer import TokenHolder, TokenResult, token_in
from meshmq_node.gateway.security.login import (
    ADMIN_PROOF,
    LOGIN_BUSY,
    LOGIN_FAILED,
    METRICS_TOKEN,
    NOT_CAUGHT_UP,
    OLD_ADMIN_PROOF,
    TOKEN_TOO_LONG,
    Credentials,
    Login,
)
from meshmq_node.gateway.security.passwords import Claimant, Passwords
from meshmq_node.statemachine.access.users import ADMIN, ANONYMOUS, User
from meshmq_node.statemachine.settings import OAuthSettings

Done = Callable[[Login | Problem], None]
CheckToken = Callable[[str, OAuthSettings, str, Callable[[TokenResult], None]], None]


class Authenticator:
    def __init__(
        self,
        status: NodeStatus,
        auditor: Auditor,
        admin_password: str,
        passwords: Passwords,
        check_token: CheckToken,
    ) -> None:
        self.is_open = not admin_password
        self._status = status
        self._auditor = auditor
        self._passwords = passwords
        self._check_token = check_token
        # The second is the old password, during a rotation.
        self.admin_passwords = admin_password, ""
        self.metrics_token = ""

    @property
    def admits_anonymous(self) -> bool:
        return self.is_open or any(
            ANONYMOUS in each.users for each in self._status.state.tenants.values()
        )

    @property
    def version(self) -> object:
        """A value that changes whenever a password or a certificate may give another login."""
        state = self._status.state
        return (
            self._status.boot,
            state.users_version,
            len(state.tenants),
            self.admin_passwords,
        )

    def check(self, given: Credentials, done: Done) -> None:
        """Give `done` a login or a problem. It may be called before this method returns."""
        if given.protocol == "http" and given.user:
            names_user = partial(self._names_user, given.tenant)
            given = basic.resolved(given, names_user, partial(self._takes_tokens, given.tenant))
        by_certificate = bool(given.certificate) and not given.password
        subject = given.user if self._may_be_subject(given) else None
        try:
            if subject is not None:
                name, tenant = subject, given.tenant or topics.DEFAULT_TENANT
            elif by_certificate:
                # The tenant must come from the certificate too. Otherwise one tenant's alice could
                # log in as alice of any other tenant.
                name, tenant = self._split(given.certificate, "")
            else:
                name, tenant = self._split(given.user, given.tenant)
        except InvalidInput as error:
            done(error.problem)
            return
        found = self._status.state.tenants.get(tenant)
        login = Login(tenant, name, given.client_id, name, source=given.source)
        fail = partial(self._fail, login, given, done)
        token = token_in(given.password) if found and found.settings.oauth else None
        if token and len(token) > TOKEN_CHARACTERS_MAX:
            fail("the token is too long", TOKEN_TOO_LONG)
        elif found and found.settings.oauth and token:
            self._by_token(login, found.settings.oauth, token, subject, fail, done)
        elif self.is_open and (name in ("", ADMIN) or not (found and found.is_guarded)):
            done(_unchecked(replace(login, tenant=given.tenant or tenant)))
        elif by_certificate:
            is_same = given.tenant in ("", tenant) and given.user in ("", name, given.certificate)
            if is_same and self._account(tenant, name) and name != ANONYMOUS:
                done(replace(login, method="certificate"))
            else:
                fail("the certificate names no user of that tenant")
        elif name in ("", ANONYMOUS) and not given.password:
            if self._account(tenant, ANONYMOUS):
                done(replace(login, user="", account=ANONYMOUS))
            else:
                fail("no credentials")
        elif given.is_scrape and self.metrics_token and not name:
            self._by_metrics_token(given, fail, done)
        else:
            self._by_password(login, given, fail, done)

    def _split(self, name: str, tenant: str) -> tuple[str, str]:
        """Split `user@tenant`, allowing for a user name that contains `@`, as an e-mail does.

        A suffix that names a tenant wins. Otherwise a user called `bob@acme` in the default tenant
        would lock out the user bob of the tenant acme.
        """
        tenants = self._status.state.tenants
        found = tenants.get(tenant or topics.DEFAULT_TENANT)
        names_tenant = not tenant and name.rpartition("@")[2] in tenants
        if "@" in name and (names_tenant or not (found and name in found.users)):
            name, _, named = name.rpartition("@")
            if tenant and named and tenant != named:
                message = "The login and the URL name different tenants."
                raise invalid("tenant-name", message, "Use one.")
            tenant = tenant or named
        topics.check_name(tenant := tenant or topics.DEFAULT_TENANT, "tenant")
        return name, tenant

    def _may_be_subject(self, given: Credentials) -> bool:
        """Whether the user name may be a token's subject, in which an `@` names no tenant."""
        name, _, suffix = given.user.rpartition("@")
        if not name or suffix in self._status.state.tenants or not token_in(given.password):
            return False
        is_user = self._names_user(given.tenant, given.user)
        return not is_user and self._takes_tokens(given.tenant, "")

    def _takes_tokens(self, tenant: str, text: str) -> bool:
        named = text.rpartition("@")[2] if "@" in text else ""
        found = self._status.state.tenants.get(tenant or named or topics.DEFAULT_TENANT)
        return found is not None and found.settings.oauth is not None

    def _names_user(self, tenant: str, text: str) -> bool:
        try:
            name, tenant = self._split(text, tenant)
        except InvalidInput:
            return False
        found = self._status.state.tenants.get(tenant)
        return name == ADMIN or (found is not None and name in found.users)

    def _account(self, tenant: str, name: str) -> User | None:
        found = self._status.state.tenants.get(tenant)
        user = found.users.get(name) if found else None
        return user if user and user.enabled else None

    def _by_password(
        self, login: Login, given: Credentials, fail: Callable[[str], None], done: Done
    ) -> None:
        user = self._account(login.tenant, login.user)
        hashes = user.password_hashes if user else ()
        if is_operator := login.user == ADMIN:
            new, old = self.admin_passwords
            typed = given.password.encode(errors="replace")
            is_old = bool(old) and hmac.compare_digest(typed, old.encode())
            hashes = (OLD_ADMIN_PROOF if is_old else ADMIN_PROOF,)
            self._passwords.learn(hashes[0], old if is_old else new)

        def checked(is_right: bool | None) -> None:
            if is_right:
                proof = self._passwords.hash_of(given.password, hashes)
                done(replace(login, is_operator=is_operator, method="password", proof=proof))
            elif is_right is None:
                self._auditor.refusal("login", "", "", given.source, "log in", "too many at once")
                done(LOGIN_BUSY)
            else:
                fail(
                    "wrong password"
                    if hashes
                    else "no such user, or it is disabled or has no password"
                )

        # All tenants share one operator, so naming another tenant must not give a guesser more
        # attempts.
        claimant = _claimant(given, "" if is_operator else login.tenant, login.user[:256])
        self._passwords.check(claimant, hashes, given.password, checked)

    def _by_metrics_token(
        self, given: Credentials, fail: Callable[[str], None], done: Done
    ) -> None:
        """Check the token from the node's settings, which works even when there is no quorum.

        An ordinary user could not log in then, which is when metrics matter most.
        """

        def checked(is_right: bool | None) -> None:
            if is_right:
                done(Login("", "", given.client_id, "", method=METRICS_TOKEN, source=given.source))
            elif is_right is None:
                done(LOGIN_BUSY)
            else:
                fail("wrong metrics token")

        self._passwords.learn(METRICS_TOKEN, self.metrics_token)
        claimant = _claimant(given, "", METRICS_TOKEN)
        self._passwords.check(claimant, (METRICS_TOKEN,), given.password, checked)

    def _by_token(
        self,
        login: Login,
        oauth: OAuthSettings,
        token: str,
        subject: str | None,
        fail: Callable[[str], None],
        done: Done,
    ) -> None:
        def checked(result: TokenResult) -> None:
            if result is None:
                done(LOGIN_BUSY)
                return
            if not isinstance(result, TokenHolder):
                fail(result)
                return
            # A misspelt tenant name must not log the client in to this tenant.
            if subject not in (None, result.user):
                fail("the login names an unknown tenant")
                return
            found = self._status.state.tenants.get(login.tenant)
            account = result.user if found and result.user in found.users else oauth.default_user
            if result.user == ADMIN or not account or not self._account(login.tenant, account):
                fail(f"the token names no user or default_user: {quoted(result.user)}")
                return
            named = replace(login, user=result.user, account=account)
            done(replace(named, method="token", proof=oauth, expires_ms=result.expires_ms))

        self._check_token(login.tenant, oauth, token, checked)

    def _fail(
        self,
        login: Login,
        given: Credentials,
        done: Done,
        reason: str,
        problem: Problem = LOGIN_FAILED,
    ) -> None:
        tenant = self._status.state.tenants.get(login.tenant)
        # People sometimes type a password as the name, so only a real user's name is audited.
        is_real = login.user == ADMIN or (tenant is not None and login.user in tenant.users)
        needs_state = login.user != ADMIN or token_in(given.password) is not None
        if needs_state and not self._status.has_caught_up:
            # A client that is told that its credentials are wrong does not retry.
            done(NOT_CAUGHT_UP)
            return
        scope = tenant.name if tenant and login.user != ADMIN else ""
        self._auditor.refusal(
            "login", scope, login.user if is_real else "", given.source, "log in", reason
        )
        done(problem)


def _claimant(given: Credentials, tenant: str, user: str) -> Claimant:
    return Claimant(tenant, user, given.source, given.protocol, given.connection or given.client_id)


def _unchecked(login: Login) -> Login:
    """Make a login for an open node. The name is unproven, so consumers must not be shown it."""
    operator = replace(login, user="", is_operator=True)
    if login.user == ADMIN:
        return operator
    return replace(operator, account=ANONYMOUS, method="unchecked" if login.user else "")
