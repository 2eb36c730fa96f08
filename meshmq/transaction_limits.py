"""The limits on a transaction, and its refusals, which the client and the node both give."""

from meshmq.errors import Problem, quoted

OPERATIONS_MAX = 10_000  # Messages published, plus messages settled.
BYTES_MAX = 30_000_000  # Of the published messages, with their topics and headers.
OPEN_S_MAX = 300

EXPIRED = Problem(
    "transaction-expired",
    f"The transaction was open for {OPEN_S_MAX // 60} minutes, so it was rolled back.",
    "Do the slow work first, or less of it in each transaction.",
)

_LASTING_CODES = (
    "body-too-large",
    "limit-reached",
    "no-match",
    "not-authorized",
    "not-exported",
    "queue-not-found",
    "queue-protected",
    "transaction-too-large",
)


def excess(operations: int, size: int) -> Problem | None:
    """Return why a transaction cannot hold this many operations and bytes, if it cannot."""
    if operations <= OPERATIONS_MAX and size <= BYTES_MAX:
        return None
    limit = f"{BYTES_MAX:,} bytes" if size > BYTES_MAX else f"{OPERATIONS_MAX:,} operations"
    message = f"A transaction holds at most {limit}."
    return Problem("transaction-too-large", message, "Commit more often.")


def already_settled(queue: str) -> Problem:
    return Problem(
        "already-settled",
        f"A message of queue {quoted(queue)} has been settled or removed already.",
        "Settle each delivery once, in a transaction or outside one.",
    )


def would_recur(refusal: Problem) -> bool:
    """Whether the same work would be refused again, however long its client waited.

    Its messages have then failed, so they back off, and are not tried for ever. A full queue, on
    the other hand, is no fault of theirs, and must not make dead letters of them.
    """
    return refusal.code in _LASTING_CODES or refusal.code.startswith(("invalid-", "unsupported-"))


def refused(cause: Problem) -> Problem:
    """Word a problem as the refusal of a whole transaction. It keeps its code."""
    message = f"Nothing of the transaction was done. {cause.message}"
    return Problem(cause.code, message, cause.remedy)
