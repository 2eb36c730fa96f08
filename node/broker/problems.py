"""Why the state machine refuses. The wording is remembered with producers, so keep it short."""

from meshmq.errors import Problem, quoted

NOWHERE = "The message was stored nowhere."


def queue_not_found(name: str) -> Problem:
    return Problem(
        "queue-not-found",
        f"This site has no queue named {quoted(name)}, so nothing was done.",
        "Check the name and the tenant, or create it with `meshmq queue create`.",
    )


def tenant_not_found(name: str) -> Problem:
    return Problem(
        "tenant-not-found",
        f"This site has no tenant named {quoted(name)}.",
        "Check the name, or create it with PUT /api/v1/tenants/<name>.",
    )


def queue_full(name: str, setting: str, limit: int) -> Problem:
    return Problem(
        "queue-full",
        f"Queue {quoted(name)} has no room within its {setting} of {limit:,}. {NOWHERE}",
        f"Let its consumers catch up, or raise its {setting}.",
    )


def tenant_full(name: str, limit: int) -> Problem:
    return Problem(
        "tenant-full",
        f"Tenant {quoted(name)} has no room within its max_bytes of {limit:,}. {NOWHERE}",
        "Let its queues and outboxes drain, or raise its max_bytes.",
    )


def outbox_full(site: str, setting: str, limit: int) -> Problem:
    return Problem(
        "outbox-full",
        f"The outbox for site {quoted(site)} has no room within {setting} of {limit:,}. {NOWHERE}",
        f"Let that site catch up, raise {setting}, or, if it is gone, use `meshmq mesh forget`.",
    )


def site_not_found(name: str) -> Problem:
    message = f"This site knows of no other named {quoted(name)}."
    return Problem("site-not-found", message, "`meshmq mesh` lists them.")


def link_not_found(name: str) -> Problem:
    return Problem(
        "link-not-found",
        f"This site has no link named {quoted(name)}.",
        "`meshmq link list` lists them. One from --link goes only when that flag does.",
    )


def disk_full(node: str) -> Problem:
    return Problem(
        "disk-full",
        f"The disk of node {quoted(node)} is full. {NOWHERE}",
        "Let consumers drain the queues, or free some space. Publishing then resumes by itself.",
    )


def no_match(topic: str) -> Problem:
    return Problem(
        "no-match",
        f"No queue at any site takes the mandatory message on {quoted(topic)}. {NOWHERE}",
        "Subscribe a queue to the topic, or publish without `mandatory`.",
    )


def queue_protected(name: str) -> Problem:
    return Problem(
        "queue-protected",
        f"Queue {quoted(name)} belongs to the broker, and cannot be deleted or subscribed.",
        "Consume its messages to empty it.",
    )


def queue_in_use(name: str) -> Problem:
    return Problem(
        "queue-in-use",
        f"Queue {quoted(name)} has consumers, so its access cannot change. Nothing was changed.",
        "Stop its consumers first.",
    )


def queue_deleted(name: str) -> Problem:
    return Problem("queue-not-found", f"Queue {quoted(name)} was deleted.", "Create it again.")


def too_many(things: str, limit: int) -> Problem:
    return Problem(
        "limit-reached",
        f"There can be at most {limit:,} {things}. Nothing was changed.",
        "Remove some first.",
    )


OUT_OF_SEQUENCE = Problem(
    "out-of-sequence",
    "A producer's messages skipped a number, so they were stored nowhere.",
    "Connect again, and resend from the first message that has no answer.",
)
