"""The refusals that concern exchanges and bindings."""

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine.exchanges.settings import EXCHANGES_PASSED_MAX
from meshmq_node.statemachine.problems import NOWHERE

NOT_FOUND = "exchange-not-found"

TOO_FAR = Problem(
    "limit-reached",
    f"The message's bindings lead through more than {EXCHANGES_PASSED_MAX:,} exchanges. {NOWHERE}",
    "Bind its queues to fewer exchanges.",
)


def not_found(name: str) -> Problem:
    return Problem(
        NOT_FOUND,
        f"This site has no exchange named {quoted(name)}, so nothing was done.",
        "Check the name and the tenant, or create it with `meshmq exchange create`.",
    )


def declared_otherwise(name: str, setting: str, present: object, asked: object) -> Problem:
    return Problem(
        "declared-otherwise",
        f"Exchange {quoted(name)} exists, and its {setting} is {present!r}, not {asked!r}.",
        "Declare it as it is, or delete it first.",
    )


def in_use(name: str, action: str) -> Problem:
    return Problem(
        "exchange-in-use",
        f"Exchange {quoted(name)} has bindings, so it cannot {action}. Nothing was changed.",
        "Remove its bindings first.",
    )


def protected(name: str, action: str) -> Problem:
    subject = f"The name {quoted(name)} starts with 'amq.'" if name else "The default exchange"
    reason = ", which is kept for built-in exchanges" if name else " is built in"
    return Problem(
        "exchange-protected",
        f"{subject}{reason}, so it cannot be {action}. Nothing was changed.",
        "Use an exchange of your own.",
    )


def internal(name: str) -> Problem:
    return Problem(
        "exchange-protected",
        f"Exchange {quoted(name)} is internal, so clients cannot publish to it. {NOWHERE}",
        "Publish to an exchange that is bound to it.",
    )


def not_bindable(queue: str) -> Problem:
    return Problem(
        "invalid-setting",
        f"Only an ordinary queue of this site can be bound, and {quoted(queue)} is not one.",
        "Nothing was changed. Bind a remote queue at its home.",
    )


def has_bindings(queue: str) -> Problem:
    return Problem(
        "queue-in-use",
        f"Queue {quoted(queue)} is bound to an exchange, so it cannot become remote.",
        "Nothing was changed. Remove its bindings first, or choose another name.",
    )


def bad_match(mode: object, modes: tuple[str, ...]) -> Problem:
    return Problem(
        "invalid-binding",
        f"The binding's x-match is {quoted(str(mode))}. Nothing was changed.",
        f"Use one of {', '.join(modes)}.",
    )
