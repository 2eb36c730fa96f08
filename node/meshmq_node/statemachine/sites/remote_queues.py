"""The rules for remote queues, which are local names for the queues of other sites.

Such a name holds no messages and has no consumers in this site's state. What is published to it
enters the outbox for its home, and federation/remote_queues/ serves its consumers.
"""

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.settings import LOCAL_SETTINGS, QUEUE_SETTINGS, QueueSettings

SITES_MAX = 1000

# The answer to a local Bind. The consumer's node then binds at the home, so no client sees this.
IS_REMOTE = Problem("queue-is-remote", "The queue is at another site.")
HOME_NOT_UPGRADED = Problem(
    "upgrade-unfinished",
    "The home site is at version 1, which has no remote queues. Nothing was changed.",
    "Start every node of that site on the new release.",
)

_ONE_HOP = "A remote queue cannot be the home of another, since there are no chains of them"


def conflict(queue: Queue, new: QueueSettings) -> Problem | None:
    """Return why a queue cannot have these settings, whatever it holds."""
    if new.home is None:
        if new.home_queue is not None:
            return problems.bad_settings("A home_queue needs a home, which names its site")
        if new.remote_sites and queue.kind not in (QueueKind.ORDINARY, QueueKind.DEAD_LETTER):
            return problems.bad_settings("Only an ordinary queue can have remote_sites")
        return None
    if queue.kind is not QueueKind.ORDINARY:
        return problems.bad_settings("Only an ordinary queue can have a home")
    if new.remote_sites:
        return problems.bad_settings(f"{_ONE_HOP}, so it has no remote_sites")
    if foreign := [
        each.name
        for each in QUEUE_SETTINGS
        if each.name not in LOCAL_SETTINGS and getattr(new, each.name) != each.default
    ]:
        message = f"A remote queue has no {' or '.join(foreign)} of its own. Nothing was changed."
        return Problem("invalid-setting", message, f"Set that at site {quoted(new.home)}.")
    return None


def refusal(queue: Queue | None, name: str, site: str) -> Problem | None:
    """Return why another site may not use a queue of this one. It is worded for that site."""
    if queue is None:
        return not_at_home(name)
    if (home := queue.settings.home) is not None:
        message = f"The home's queue {quoted(name)} is itself remote. {_ONE_HOP}."
        remedy = f"Nothing was done. Name site {quoted(home)} as the home."
        return Problem("invalid-setting", message, remedy)
    if site not in queue.settings.remote_sites:
        return Problem(
            "site-not-listed",
            f"The home's queue {quoted(name)} does not list site {quoted(site)} in remote_sites.",
            "Add it there, with `meshmq queue update --remote-site`.",
        )
    return None


def not_at_home(name: str) -> Problem:
    message = f"The home site has no queue named {quoted(name)} in this tenant."
    return Problem("queue-not-found", message, "Nothing was done. Create it there first.")


def only_at_home(queue: Queue, action: str) -> Problem | None:
    """Refuse, for a remote queue, something that needs the messages themselves."""
    if (home := queue.settings.home) is None:
        return None
    return Problem(
        "unsupported-by-remote-queue",
        f"Queue {quoted(queue.name)} is remote, so it cannot be {action}. Nothing was changed.",
        f"Do that at site {quoted(home)}, with its queue {quoted(queue.name_at_home)}.",
    )


def not_in_transactions(name: str) -> Problem:
    return Problem(
        "unsupported-by-remote-queue",
        f"Queue {quoted(name)} is remote, and a transaction covers only its own site.",
        "Run the transaction at the queue's home, or settle the message by itself.",
    )


def home_forgotten(name: str, home: str) -> Problem:
    message = f"The home of queue {quoted(name)}, site {quoted(home)}, has been forgotten."
    return Problem("site-not-found", f"{message} {problems.NOWHERE}", "Link it again.")


def barred(topic: str, site: str, owner: str) -> Problem:
    return Problem(
        "not-exported",
        f"{owner} keeps {quoted(topic)} from site {quoted(site)}. {problems.NOWHERE}",
        "Add that topic to the list, with `meshmq mesh policy`.",
    )


def not_unused(name: str) -> Problem:
    return Problem(
        "queue-in-use",
        f"Queue {quoted(name)} has messages, consumers or a rule, so it cannot become remote.",
        "Nothing was changed. Empty it first, or choose another name.",
    )


def takes_dead_letters(name: str, other: str) -> Problem:
    return Problem(
        "invalid-setting",
        f"Queue {quoted(name)} is the dead_letter_queue of {quoted(other)}, and must be local.",
        "Nothing was changed. Give that queue another dead_letter_queue first.",
    )
