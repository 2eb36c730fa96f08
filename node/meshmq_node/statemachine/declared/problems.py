"""The refusals that come of how a client declared or consumes a queue."""

from meshmq.errors import Problem, quoted


def queue_locked(name: str) -> Problem:
    return Problem(
        "queue-locked",
        f"Queue {quoted(name)} is exclusive to another connection. Nothing was done.",
        "Use it on that connection, or use another queue.",
    )


def exclusive_otherwise(name: str, is_exclusive: bool) -> Problem:
    return Problem(
        "queue-locked",
        f"Queue {quoted(name)} exists, and is {'' if is_exclusive else 'not '}exclusive.",
        "Declare it as it is, or use another name.",
    )


def declared_otherwise(name: str, argument: str, asked: object, present: object) -> Problem:
    return Problem(
        "declared-otherwise",
        f"Queue {quoted(name)} exists, and its {argument!r} is {_shown(present)}, "
        f"not {_shown(asked)}. Nothing was changed.",
        "Declare it as it is, or delete it first.",
    )


def _shown(value: object) -> str:
    if value is None:
        return "absent"
    return quoted(value) if isinstance(value, str) else str(value).lower()


def in_sole_use(name: str) -> Problem:
    return Problem(
        "queue-in-sole-use",
        f"Queue {quoted(name)} cannot have both an exclusive consumer and any other.",
        "Wait for its consumers to leave, or consume it without `exclusive`.",
    )


def single_active(code: str, name: str, action: str) -> Problem:
    message = f"Queue {quoted(name)} has x-single-active-consumer, which rules out {action}."
    return Problem(code, message, "Use an ordinary consumer.")


def has_consumers(name: str) -> Problem:
    message = f"Queue {quoted(name)} is in use, so it was not deleted."
    return Problem("queue-in-use", message, "Cancel its consumers, or leave out `if-unused`.")


def has_messages(name: str) -> Problem:
    message = f"Queue {quoted(name)} is not empty, so it was not deleted."
    return Problem("queue-not-empty", message, "Drain it, or leave out `if-empty`.")
