"""Why a change to a rule, or to a part of one, is refused."""

from meshmq.errors import Problem, quoted

_NAMED_MAX = 5


def _noun(kind: str) -> str:
    return kind.replace("-", " ")


def not_found(kind: str, name: str) -> Problem:
    message = f"This site has no {_noun(kind)} named {quoted(name)}, so nothing was done."
    return Problem(f"{kind}-not-found", message, "Check the name and the tenant.")


def missing(kind: str, name: str) -> Problem:
    message = f"The rule names the {_noun(kind)} {quoted(name)}, which does not exist."
    return Problem("invalid-reference", f"{message} Nothing was changed.", "Create it first.")


def in_use(kind: str, name: str, rules: list[str]) -> Problem:
    named = ", ".join(map(quoted, rules[:_NAMED_MAX])) + ", ..." * (len(rules) > _NAMED_MAX)
    return Problem(
        "queue-in-use" if kind == "queue" else "part-in-use",
        f"The {_noun(kind)} {quoted(name)} is used by rule {named}, so it was not deleted.",
        "Change or delete the rule first.",
    )


def not_drained(name: str) -> Problem:
    return Problem(
        "part-in-use",
        f"Rule {quoted(name)} still holds messages, so it cannot move to another queue.",
        "Nothing was changed. Let it drain, or delete it and make it again.",
    )


def kept_for_rule(queue: str) -> Problem:
    return Problem(
        "queue-protected",
        f"Queue {quoted(queue)} belongs to a rule, so nothing was done.",
        "Only the rule fills and consumes it. Change the rule instead.",
    )
