"""Reply codes, and the one exception that the codec and the mapping raise."""

from enum import IntEnum

from meshmq.errors import MeshMQError, Problem


class Reply(IntEnum):
    SUCCESS = 200
    CONTENT_TOO_LARGE = 311
    NO_ROUTE = 312
    NO_CONSUMERS = 313
    CONNECTION_FORCED = 320
    INVALID_PATH = 402
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540
    INTERNAL_ERROR = 541

    @property
    def closes_connection(self) -> bool:
        """Whether this is a "hard error". Any other closes only its channel."""
        return self >= 500 or self in (Reply.CONNECTION_FORCED, Reply.INVALID_PATH)


class Violation(MeshMQError):
    """The client broke the protocol or a limit, so its channel or its connection ends."""

    def __init__(self, reply: Reply, problem: Problem) -> None:
        super().__init__(problem)
        self.reply = reply


def violation(reply: Reply, message: str, remedy: str = "", code: str | None = None) -> Violation:
    return Violation(reply, Problem(code or reply.name.lower().replace("_", "-"), message, remedy))


def malformed(fault: str) -> Violation:
    return violation(Reply.FRAME_ERROR, f"A frame is malformed: {fault}.")


def reply_text(reply: Reply, problem: Problem) -> str:
    """The text starts as RabbitMQ's does, since applications look for the code's name in it."""
    return f"{reply.name} - {problem}".encode(errors="replace")[:255].decode(errors="ignore")
