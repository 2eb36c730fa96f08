"""Errors. Each has a stable code, and says what failed, what became of it, and what to do."""

from collections.abc import Iterable

from msgspec import Struct


class Problem(Struct, frozen=True, array_like=True):
    """An error as data, so that it can be sent over the wire and stored in the log."""

    code: str
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


class MeshMQError(Exception):
    """The base of every error that MeshMQ raises.

    `code` is a stable name for the cause. `problem` has that code, a `message` and a `remedy`.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem

    @property
    def code(self) -> str:
        """A stable name for the cause, such as `queue-full`."""
        return self.problem.code


class Refused(MeshMQError):
    """The request had no effect. A refused message is stored nowhere."""


class InvalidInput(Refused, ValueError):
    """The request is malformed, so sending it again cannot help."""


class NotFound(Refused):
    """The queue, message, replay log or tenant does not exist."""


class StaleEpoch(Refused):
    """The consumer has been replaced, and its messages go to its successor."""


class WindowFull(Refused):
    """Too many messages are waiting for their receipts."""


class OutcomeUnknown(MeshMQError):
    """No answer came in time. The request may or may not have taken effect."""


class NoReply(MeshMQError, TimeoutError):
    """A request got no reply in time. It may have been received all the same."""


class ConnectionFailed(MeshMQError, ConnectionError):
    """No node could be reached."""


class LoginFailed(MeshMQError):
    """The node did not accept the credentials."""


class ClientClosed(MeshMQError):
    """The client was used before it connected, or after it closed."""


_ERROR_BY_CODE: dict[str, type[MeshMQError]] = {
    "body-too-large": InvalidInput,
    "client-closed": ClientClosed,
    "connection-failed": ConnectionFailed,
    "exchange-not-found": NotFound,
    "login-failed": LoginFailed,
    "message-not-found": NotFound,
    "outcome-unknown": OutcomeUnknown,
    "queue-not-found": NotFound,
    "replay-log-not-found": NotFound,
    "stale-consumer-epoch": StaleEpoch,
    "tenant-not-found": NotFound,
    "topic-template-not-found": NotFound,
    "transaction-too-large": InvalidInput,
    "window-full": WindowFull,
}


def error_for(problem: Problem) -> MeshMQError:
    """Return the exception that stands for a problem."""
    if problem.code.startswith(("invalid-", "unsupported-")):
        return InvalidInput(problem)
    return _ERROR_BY_CODE.get(problem.code, Refused)(problem)


def invalid(subject: str, message: str, remedy: str = "") -> InvalidInput:
    return InvalidInput(Problem(f"invalid-{subject}", message, remedy))


def outcome_unknown(cause: str) -> Problem:
    return Problem(
        "outcome-unknown",
        f"{cause}, so the request may or may not have taken effect.",
        "Check that most of the site's nodes are up. Repeat the request if a duplicate is safe.",
    )


def stale_epoch(queue: str, epoch: int) -> Problem:
    return Problem(
        "stale-consumer-epoch",
        f"Queue {quoted(queue)} no longer takes acknowledgements from epoch {epoch}. "
        "The message goes to the active consumer, marked as redelivered.",
        "Stop working on messages from that epoch.",
    )


def body_too_large(body_bytes: int, body_bytes_max: int) -> Problem:
    return Problem(
        "body-too-large",
        f"A body of {body_bytes:,} bytes is over the limit of {body_bytes_max:,}. "
        "It was stored nowhere.",
        "Send a smaller body, or raise the node's --max-body-bytes (at most 30 MB).",
    )


def quoted(text: str) -> str:
    """Show users' text in a message: escaped, and short enough to read."""
    return repr(text if len(text) <= 250 else text[:60] + "...")


def nearest(word: str, known: Iterable[str], likeness_min: float = 0.0) -> str:
    """Return the known word that a mistyped one most resembles, or "" if none is alike enough."""
    from difflib import get_close_matches  # An idle node does without its memory.

    return "".join(get_close_matches(word[:100].lower(), list(known), n=1, cutoff=likeness_min))
