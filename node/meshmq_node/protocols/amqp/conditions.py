"""Problems as AMQP errors. The stable code goes beside the condition, in the error's info."""

from meshmq.errors import MeshMQError, Problem, Refused
from meshmq.wire import PASSING_LOGIN_CODES
from meshmq_node.protocols.amqp.performatives import Error
from meshmq_node.protocols.amqp.value_types import Map, Symbol

_CONDITION_BY_CODE = {
    "body-too-large": "link:message-size-exceeded",
    "client-too-slow": "resource-limit-exceeded",
    "credit-exceeded": "link:transfer-limit-exceeded",
    "frame-size-too-small": "frame-size-too-small",
    "handle-in-use": "session:handle-in-use",
    "heartbeat-timeout": "resource-limit-exceeded",
    "illegal-state": "illegal-state",
    "invalid-encoding": "decode-error",
    "invalid-frame": "connection:framing-error",
    "limit-reached": "resource-limit-exceeded",
    "login-failed": "unauthorized-access",
    "login-timeout": "resource-limit-exceeded",
    "not-authorized": "unauthorized-access",
    "not-exported": "not-allowed",
    "site-not-listed": "unauthorized-access",
    "rate-limited": "resource-limit-exceeded",
    "node-stopping": "connection:forced",
    "outcome-unknown": "connection:forced",
    "queue-in-use": "resource-locked",
    "queue-locked": "resource-locked",
    "queue-protected": "not-allowed",
    "stale-prefetch": "connection:forced",
    "transaction-expired": "transaction:timeout",
    "transaction-too-large": "resource-limit-exceeded",
    "unknown-transaction": "transaction:unknown-id",
    "unattached-handle": "session:unattached-handle",
}

UNKNOWN_TRANSACTION = Problem(
    "unknown-transaction",
    "No transaction with this id is open here, so nothing was done.",
    "Declare another. A transaction ends with its discharge, or with its coordinator's link.",
)


def error_of(problem: Problem, description_bytes_max: int, condition: str = "") -> Error:
    """`condition` replaces the one that follows from the problem's code."""
    description = str(problem).encode(errors="replace")[:description_bytes_max]
    info = Map([(Symbol("code"), problem.code)])
    condition = condition or _condition_of(problem.code)
    return Error(f"amqp:{condition}", description.decode(errors="ignore"), info)


def _condition_of(code: str) -> str:
    if code in _CONDITION_BY_CODE:
        return _CONDITION_BY_CODE[code]
    if code.endswith("-full"):
        return "resource-limit-exceeded"
    if code.endswith("-not-found"):
        return "not-found"
    if code.startswith("invalid-"):
        return "invalid-field"
    return "not-implemented" if code.startswith("unsupported-") else "precondition-failed"


def refusal_of_open(problem: Problem, description_bytes_max: int) -> Error:
    """Report a temporary fault as `connection:forced`, the only error after which clients retry."""
    error = error_of(problem, description_bytes_max)
    if problem.code in PASSING_LOGIN_CODES:
        return Error("amqp:connection:forced", error.description, error.info)
    return error


def violation(code: str, message: str) -> MeshMQError:
    """Return the error for a protocol violation, which closes the client's connection."""
    return MeshMQError(Problem(code, message, "Report it to the makers of the client library."))


def unsupported(subject: str, message: str, remedy: str) -> Refused:
    return Refused(Problem(f"unsupported-{subject}", message, remedy))
