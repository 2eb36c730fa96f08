"""Decides which management requests a login may make. An unlisted one needs the stricter role."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from meshmq.errors import MeshMQError, Problem, Refused, quoted
from meshmq_node.cluster.change_requests import ChangeRequest
from meshmq_node.gateway.security.access import Access
from meshmq_node.gateway.security.login import Login
from meshmq_node.statemachine.access.rights import EVERYTHING, Rights, denied, may_not_use

# The request that the running task serves, so that every command that the task submits shares that
# request's deadline and audit entry.
REQUEST: ContextVar[ChangeRequest | None] = ContextVar("request", default=None)

_READS = ("GET", "HEAD")
# These paths concern the whole site, and so every tenant.
_OPERATORS_TO_READ = (["backup"], ["links"], ["mesh", "policy"], ["site", "retirement"])
_OPERATORS_TO_CHANGE = ("backup", "links", "mesh", "site", "standby", "tenants")
_FOR_ANY_LOGIN = (["whoami"],)

_OPERATOR_ONLY = Problem(
    "not-authorized",
    "This user may not manage the site, or another tenant. Nothing was changed.",
    "Log in as admin, with the node's MESHMQ_ADMIN_PASSWORD.",
)


def check_tenant(login: Login, tenant: str) -> None:
    """Raises MeshMQError."""
    if not login.is_operator and tenant != login.tenant:
        raise Refused(_OPERATOR_ONLY)


def check_operator(login: Login) -> None:
    """Raises MeshMQError."""
    if not login.is_operator:
        raise Refused(_OPERATOR_ONLY)


def is_about_site(levels: Sequence[str]) -> bool:
    return bool(levels) and levels[0] in _OPERATORS_TO_CHANGE


def _is_read(method: str, levels: Sequence[str]) -> bool:
    """Testing a rule is a read. It uses POST only to carry the sample message."""
    is_trial = method == "POST" and len(levels) == 3 and (levels[0], levels[2]) == ("rules", "test")
    return method in _READS or is_trial


def visible(access: Access, login: Login) -> Rights:
    """Return the rights that limit which messages a login is shown by the management API.

    An administrator could grant itself any right, so it is shown every message.
    """
    rights = access.rights(login)
    return EVERYTHING if login.is_operator or rights.role == "admin" else rights


def check(access: Access, login: Login, method: str, levels: list[str]) -> None:
    """`levels` are those of the path after /api/v1, decoded. Raises MeshMQError."""
    if not login.is_operator and (problem := _refusal(access, login, method, levels)):
        raise MeshMQError(access.refuse(login, problem, f"{method} {'/'.join(levels)}"))


def _refusal(access: Access, login: Login, method: str, levels: list[str]) -> Problem | None:
    rights, is_read = access.rights(login), _is_read(method, levels)
    if is_read and levels in _FOR_ANY_LOGIN:
        return None
    if is_read and levels[:-1] == ["topic-templates"]:  # Publishers build their topics from one.
        return None
    if any(levels[: len(each)] == each for each in _OPERATORS_TO_READ) or (
        is_about_site(levels) and not is_read
    ):
        return _OPERATOR_ONLY
    if levels[:1] == ["tenants"] and levels[1:2] not in ([], [login.tenant]):
        return _OPERATOR_ONLY
    if rights.role == "admin":
        return None
    if rights.role != "viewer" or not is_read:
        return denied(f"{'read' if is_read else 'change'} the broker's settings", "role")
    match levels:
        case ["queues", name, "messages", *_] if not rights.may_use(name):
            return may_not_use(name)
        case ["routes", *rest] if not (
            rights.may_read(topic := "/".join(rest)) or rights.may_publish(topic)
        ):
            return denied(f"ask about {quoted(topic)}", "subscribe")
    return None


@dataclass(slots=True)
class Outcome:
    text: str = "done"


def outcome_of(answer: Mapping[str, object]) -> str:
    """A dry run has the same method and path as the real change, so the audit must mark it."""
    return "dry run" if answer.get("dry_run") is True else "done"


@contextlib.contextmanager
def audited(
    access: Access, login: Login, method: str, levels: list[str], source: str, path: str
) -> Iterator[Outcome]:
    """Authorize a request, and audit its outcome if it can change anything or takes a backup.

    The request's body is never recorded.
    """
    check(access, login, method, levels)
    outcome = Outcome()
    if _is_read(method, levels) and levels != ["backup"]:
        yield outcome
        return
    # These requests may name any tenant, so only the operator may see the audit entries of those
    # that the operator makes.
    is_wide = is_about_site(levels) or levels[:1] in (["SEMP"], ["definitions"])
    scope = "" if login.is_operator and is_wide else login.tenant
    request = access.auditor.open_change(scope, login.user, source, f"{method} {path}")
    token = REQUEST.set(request)
    try:
        yield outcome
    except BaseException as error:
        outcome.text = error.code if isinstance(error, MeshMQError) else "failed"
        raise
    finally:
        REQUEST.reset(token)
        access.auditor.close_change(request, outcome.text)
