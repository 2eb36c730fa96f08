"""Chooses the reply code for each of the node's problems, as RabbitMQ would."""

from meshmq.errors import MeshMQError, Problem
from meshmq.wire import PASSING_LOGIN_CODES
from meshmq_node.protocols.amqp091.errors import Reply, Violation

# Clients connect again after `CONNECTION_FORCED`, so it stands for every fault that may pass.
_REPLY_BY_CODE = {
    "exchange-not-found": Reply.NOT_FOUND,
    "exchange-protected": Reply.ACCESS_REFUSED,
    "login-failed": Reply.CONNECTION_FORCED,
    "no-quorum": Reply.CONNECTION_FORCED,
    "not-authorized": Reply.ACCESS_REFUSED,
    "outcome-unknown": Reply.CONNECTION_FORCED,
    "queue-in-sole-use": Reply.ACCESS_REFUSED,
    "queue-locked": Reply.RESOURCE_LOCKED,
    "queue-not-found": Reply.NOT_FOUND,
    "queue-protected": Reply.ACCESS_REFUSED,
    "site-not-listed": Reply.ACCESS_REFUSED,
    "tenant-not-found": Reply.CONNECTION_FORCED,
}


def refusal(problem: Problem) -> Violation:
    """Return the error for a method that the node has refused."""
    return Violation(_REPLY_BY_CODE.get(problem.code, Reply.PRECONDITION_FAILED), problem)


def as_violation(error: MeshMQError) -> Violation:
    return error if isinstance(error, Violation) else refusal(error.problem)


def login_refusal(problem: Problem) -> Violation:
    if problem.code in (*PASSING_LOGIN_CODES, "upgrade-unfinished"):
        return Violation(Reply.CONNECTION_FORCED, problem)
    is_denied = problem.code in ("login-failed", "not-authorized")
    return Violation(Reply.ACCESS_REFUSED if is_denied else Reply.NOT_ALLOWED, problem)
