"""The state machine's refusals. Producers' remembered outcomes hold the text, so keep it short."""

from meshmq.errors import Problem, quoted
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of

NOWHERE = "The message was stored nowhere."
TENANT_FULL = "tenant-full"
_ALONE_REMEDY = "Let its consumers catch up, or raise that limit."


def queue_not_found(name: str) -> Problem:
    kind = kind_of(name)
    if kind is QueueKind.TOPIC_ENDPOINT:
        return Problem(
            "queue-not-found",
            f"This site has no topic endpoint named {quoted(kind.short_name(name))}.",
            "Nothing was done. Check the name and the tenant, or give a subscription to make it.",
        )
    if kind is QueueKind.TEMPORARY:
        message = f"The temporary queue {quoted(name)} has ended, or never existed."
        return Problem(
            "queue-not-found", message, "It lasts only a grace period without its client."
        )
    return Problem(
        "queue-not-found",
        f"This site has no queue named {quoted(name)}, so nothing was done.",
        "Check the name and the tenant, or create it with `meshmq queue create`.",
    )


def tenant_not_found(name: str) -> Problem:
    return Problem(
        "tenant-not-found",
        f"This site has no tenant named {quoted(name)}.",
        "Check the name, or create it with `meshmq tenant create`, or PUT /api/v1/tenants/<name>.",
    )


def queue_full(name: str, setting: str, limit: int) -> Problem:
    return Problem(
        "queue-full",
        f"Queue {quoted(name)} has no room within its {setting} of {limit:,}. {NOWHERE}",
        f"Let its consumers catch up, or raise its {setting}.",
    )


def too_much_waits(name: str, setting: str, limit: int, is_alone: bool) -> Problem:
    """`is_alone` means that the message was for no other queue or site."""
    full = queue_full(name, setting, limit)
    return Problem(full.code, full.message, _ALONE_REMEDY) if is_alone else full


def is_declined_by_its_only_queue(problem: Problem) -> bool:
    """Whether a message met `x-overflow: reject-publish`, and nothing else missed it by that."""
    return problem.remedy == _ALONE_REMEDY


def tenant_full(name: str, limit: int) -> Problem:
    return Problem(
        TENANT_FULL,
        f"Tenant {quoted(name)} has no room within its max_bytes of {limit:,}. {NOWHERE}",
        "Let its queues and outboxes drain, or raise its max_bytes.",
    )


def outbox_full(site: str, setting: str, limit: int) -> Problem:
    return Problem(
        "outbox-full",
        f"The outbox for site {quoted(site)} has no room within {setting} of {limit:,}. {NOWHERE}",
        f"Let that site catch up, raise {setting}, or, if it is gone, use `meshmq mesh forget`.",
    )


def retained_full(setting: str, limit: int) -> Problem:
    return Problem(
        "retained-full",
        f"The tenant's retained messages have no room within {setting} of {limit:,}. {NOWHERE}",
        f"Clear some by publishing an empty one to their topics, or raise {setting}.",
    )


def kept_for_mqtt(name: str) -> Problem:
    return Problem(
        "queue-protected",
        f"Queue {quoted(name)} belongs to MQTT sessions, so nothing was done.",
        "It can only be read, browsed, emptied or deleted.",
    )


def site_not_found(name: str) -> Problem:
    message = f"This site knows of no other named {quoted(name)}."
    return Problem("site-not-found", message, "`meshmq mesh` lists them.")


def site_retiring(name: str) -> Problem:
    return Problem(
        "site-retiring",
        f"Site {quoted(name)} is retiring, and takes no more messages. {NOWHERE}",
        "Use a queue at another site.",
    )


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


def queue_paused(name: str) -> Problem:
    return Problem(
        "queue-paused",
        f"Publishing to queue {quoted(name)} is paused. {NOWHERE}",
        "Try again later, or resume it with `meshmq queue resume`.",
    )


def left_in_place(refusal: Problem) -> Problem:
    message = refusal.message.replace(NOWHERE, "The message stays where it was.")
    return Problem(refusal.code, message, refusal.remedy)


def queue_protected(name: str, action: str) -> Problem:
    message = f"Queue {quoted(name)} belongs to the broker, and cannot be {action}."
    return Problem("queue-protected", message, "Nothing was changed.")


def not_for_endpoints(action: str) -> Problem:
    message = f"A topic endpoint cannot be {action}. Nothing was stored or changed."
    return Problem("unsupported-by-endpoint", message, "Use a queue instead.")


def queue_in_use(name: str, setting: str) -> Problem:
    return Problem(
        "queue-in-use",
        f"Queue {quoted(name)} has consumers, so {setting} cannot change. Nothing was changed.",
        "Stop its consumers first.",
    )


def endpoint_in_use(name: str) -> Problem:
    message = f"{quoted(name)} has another consumer, so it was not deleted."
    return Problem("queue-in-use", message, "Stop that consumer first.")


def queue_not_empty(name: str, settings: str = "order_by_key and last_value") -> Problem:
    return Problem(
        "queue-in-use",
        f"Queue {quoted(name)} holds messages, so {settings} cannot change.",
        "Nothing was changed. Pause publishing, and let it drain first.",
    )


def bad_settings(cause: str) -> Problem:
    return Problem("invalid-setting", f"{cause}. Nothing was changed.")


def dead_letter_queue_missing(name: str) -> Problem:
    message = f"There is no queue {quoted(name)} to be the dead_letter_queue. Nothing was changed."
    return Problem("invalid-setting", message, "Create it first.")


def not_the_owner(name: str) -> Problem:
    message = f"Queue {quoted(name)} belongs to another client, and only that may consume it."
    return Problem("queue-in-use", message, "Choose another name, or leave the name out.")


def taken_over(name: str) -> Problem:
    return Problem("taken-over", f"A newer consumer of the same client now has {quoted(name)}.")


def message_not_found(name: str, message_id: str) -> Problem:
    return Problem(
        "message-not-found",
        f"Queue {quoted(name)} holds no message {quoted(message_id)}. Nothing was changed.",
        "`meshmq trace` shows what became of it.",
    )


def ambiguous_message(name: str, message_id: str, copies: list[str]) -> Problem:
    return Problem(
        "ambiguous-message",
        f"Queue {quoted(name)} holds several dead letters of message {quoted(message_id)}. "
        "Nothing was changed.",
        f"Name one by its ref: {'; '.join(copies)}.",
    )


def not_logged(message_id: str) -> Problem:
    return Problem(
        "message-not-found",
        f"The replay log holds no message {quoted(message_id)}: it was trimmed, or never logged.",
        "Nothing was deleted. Browse the log for an id, or start from a time.",
    )


def origin_gone(name: str) -> Problem:
    if (kind := kind_of(name)) is QueueKind.OUTBOX:
        message = f"Some were for site {quoted(kind.short_name(name))}, which is forgotten."
        return Problem("site-not-found", message, "Link it again, or move them to a queue.")
    message = f"Some came from queue {quoted(name)}, which no longer exists."
    return Problem("queue-not-found", message, "Create it again, or move them to another.")


def replay_log_not_found(tenant: str) -> Problem:
    return Problem(
        "replay-log-not-found",
        f"Tenant {quoted(tenant)} has no replay log. Nothing was deleted or changed.",
        "Make one with PUT /api/v1/replay-log. It keeps what is published from then on.",
    )


def replay_unavailable(cause: str, remedy: str) -> Problem:
    return Problem(
        "replay-unavailable", f"{cause}, so no replay began. Nothing was deleted.", remedy
    )


def replay_would_disturb(name: str) -> Problem:
    cause = f"Queue {quoted(name)} is non-exclusive, or has another consumer"
    return replay_unavailable(cause, "Start the replay through the API or the command line.")


def replay_failed(name: str, reason: str) -> Problem:
    message = f"The replay into {quoted(name)} did not finish. {reason}"
    return Problem("replay-failed", message, "Ask for it again, or consume what is there without.")


def no_replay(name: str) -> Problem:
    return Problem("replay-unavailable", f"Queue {quoted(name)} has no replay to cancel.")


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
