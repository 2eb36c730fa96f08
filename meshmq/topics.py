"""The syntax of topics, subscriptions and names."""

import re
from collections.abc import Iterable

from meshmq.errors import InvalidInput, Problem, invalid, quoted
from meshmq.matching import SubscriptionTree as SubscriptionTree

TOPIC_BYTES_MAX = 250
TOPIC_LEVELS_MAX = 128
QUEUE_NAME_CHARACTERS_MAX = 200

QUEUE_PREFIX = "#P2P/QUE/"  # A topic with this prefix names a queue, and matches no subscription.
EXCHANGE_PREFIX = "#P2P/EXC/"  # An exchange's name and a routing key follow.
ADDRESSED_PREFIXES = QUEUE_PREFIX, EXCHANGE_PREFIX  # No direct subscriber gets these topics.
INBOX_PREFIX = "#P2P/INBOX/"  # Starts a reply address. The site, the node's id and a token follow.
NO_EXPORT_PREFIX = "#noexport/"
SHARE_PREFIX = "#share/"
DEAD_MESSAGE_QUEUE = "#DEAD_MSG_QUEUE"
# These seven prefixes start the names of the broker's own kinds of queue.
TEMPORARY_PREFIX = "#P2P/QTMP/"
ENDPOINT_PREFIX = "#ENDPOINT/"
OUTBOX_PREFIX = "#OUTBOX/"
SESSION_PREFIX = "#MQTT/"
GROUP_PREFIX = "#SHARE/"
RULE_PREFIX = "#RULE/"
DEAD_LETTER_EXCHANGE_PREFIX = "#DLX/"
MQTT_PREFIXES = SESSION_PREFIX, GROUP_PREFIX
DEFAULT_TENANT = "default"

_OWN_PREFIXES = (
    TEMPORARY_PREFIX,
    ENDPOINT_PREFIX,
    OUTBOX_PREFIX,
    RULE_PREFIX,
    DEAD_LETTER_EXCHANGE_PREFIX,
    *MQTT_PREFIXES,
)
_QUEUE_NAME_BYTES_MAX = TOPIC_BYTES_MAX - len(QUEUE_PREFIX)
_FORBIDDEN_IN_QUEUE_NAME = re.compile(r"['<>*?&;\x00-\x1f\x7f]")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}")


def _encode(text: str, subject: str) -> bytes:
    """Apply the rules that topics and subscriptions share."""
    if not isinstance(text, str):
        raise invalid(subject, f"A {subject} must be text, not {type(text).__name__}.")
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        fault = "is not valid Unicode"
    else:
        if not encoded:
            fault = "is empty"
        elif len(encoded) > TOPIC_BYTES_MAX:
            fault = f"is {len(encoded)} bytes long, and the limit is {TOPIC_BYTES_MAX}"
        elif "\0" in text:
            fault = "holds a NUL character"
        elif (levels := text.count("/") + 1) > TOPIC_LEVELS_MAX:
            fault = f"has {levels} levels, and the limit is {TOPIC_LEVELS_MAX}"
        else:
            return encoded
    raise invalid(subject, f"The {subject} {quoted(text)} {fault}.", "Correct it and try again.")


def encode_topic(topic: str) -> bytes:
    """Return a topic as UTF-8. Raises InvalidInput."""
    return _encode(topic, "topic")


def check_subscription(subscription: str, *, on_queue: bool = False) -> None:
    """Raise InvalidInput unless this is a subscription. Only on a queue is `!` an exception."""
    _encode(subscription, "subscription")
    plain = subscription.removeprefix("!") if on_queue else subscription
    if share := share_of(plain):
        name = share.split("/")[1]
        if on_queue:
            message = f"{quoted(subscription)} is shared, which only a direct subscription can be."
            remedy = "To share a queue's messages between consumers, make it non-exclusive."
            raise InvalidInput(Problem("unsupported-subscription", message, remedy))
        if not name or "*" in name or ">" in name:
            message = f"The name in {quoted(subscription)} is empty or has a wildcard."
            raise invalid("subscription", message, "Write it as #share/<name>/<pattern>.")
    if not (pattern := pattern_of(plain)):
        raise invalid("subscription", f"The subscription {quoted(subscription)} has no pattern.")
    if pattern.startswith((NO_EXPORT_PREFIX, SHARE_PREFIX)):
        message = f"The prefixes of {quoted(subscription)} are repeated or out of order."
        raise invalid("subscription", message, "Write #noexport/#share/<name>/<pattern>.")


def check_new_patterns(patterns: Iterable[str], stored: Iterable[str] = ()) -> None:
    """Raise InvalidInput for a pattern that would not match what it seems to.

    Patterns that are already `stored` are let through.
    """
    if not (doubtful := [each for each in patterns if each != _as_meant(each)]):
        return
    known = set(stored)
    for pattern in (each for each in doubtful if each not in known):
        meant = _as_meant(pattern)
        if {"#", "+"}.isdisjoint(_split_prefixes(pattern)[1].split("/")):
            fault = "has space at one end, which a topic would need to have too"
        else:
            fault = "has one of MQTT's wildcards, which here matches only itself"
        message = f"The pattern {quoted(pattern)} {fault}. Nothing was changed."
        remedy = f"Write {quoted(meant)}." if meant.removeprefix("!") else "Leave it out."
        raise invalid("subscription", message, remedy)


def _split_prefixes(pattern: str) -> tuple[str, str]:
    """Split a pattern into its `!` and `#noexport/` prefixes, and the rest. Both are stripped."""
    prefixes, rest = "", pattern.strip()
    for prefix in ("!", NO_EXPORT_PREFIX):
        if rest.startswith(prefix):
            prefixes, rest = prefixes + prefix, rest.removeprefix(prefix).lstrip()
    return prefixes, rest


def _as_meant(pattern: str) -> str:
    """Return the pattern that was probably meant: trimmed, and with native wildcards for MQTT's."""
    prefixes, rest = _split_prefixes(pattern)
    if "#" not in rest and "+" not in rest:
        return prefixes + rest
    *first, last = rest.split("/")
    levels = (
        "*" if each in ("+", "#") else each for each in (*first, ">" if last == "#" else last)
    )
    return prefixes + "/".join(levels)


def level_count(subscriptions: Iterable[str]) -> int:
    """Count levels, which limits cover too, since each costs a few hundred bytes in a tree."""
    return sum([subscription.count("/") + 1 for subscription in subscriptions])


def share_of(subscription: str) -> str:
    """Return what the members of a shared subscription have in common, or "" if not shared."""
    if not subscription.startswith("#"):
        return ""
    plain = subscription.removeprefix(NO_EXPORT_PREFIX)
    return plain if plain.startswith(SHARE_PREFIX) else ""


def pattern_of(subscription: str) -> str:
    """Return the part of a subscription that is matched against topics."""
    if not subscription.startswith("#"):
        return subscription
    plain = subscription.removeprefix(NO_EXPORT_PREFIX)
    if plain.startswith(SHARE_PREFIX):
        return plain.removeprefix(SHARE_PREFIX).partition("/")[2]
    return plain


def check_queue_name(name: str) -> None:
    """Raise InvalidInput unless this can name a queue, the broker's own included."""
    if not isinstance(name, str):
        raise invalid("queue-name", f"A queue name must be text, not {type(name).__name__}.")
    if not name:
        fault = "is empty"
    elif len(name) > QUEUE_NAME_CHARACTERS_MAX:
        fault = f"has {len(name)} characters, and the limit is {QUEUE_NAME_CHARACTERS_MAX}"
    elif any("\ud800" <= character <= "\udfff" for character in name):
        fault = "is not valid Unicode"
    elif (size := len(name.encode())) > _QUEUE_NAME_BYTES_MAX:
        fault = f"is {size} bytes long, and the limit is {_QUEUE_NAME_BYTES_MAX}"
    elif forbidden := _FORBIDDEN_IN_QUEUE_NAME.search(name):
        fault = f"holds {forbidden.group()!r}, and may hold no control character or ' < > * ? & ;"
    elif "" in name.split("/"):
        fault = "has an empty level"
    elif name in (".", ".."):
        fault = "cannot be written in a URL"
    elif name.startswith("#") and name != DEAD_MESSAGE_QUEUE and not name.startswith(_OWN_PREFIXES):
        fault = "starts with '#', which is kept for the broker's own queues"
    else:
        return
    raise invalid("queue-name", f"The queue name {quoted(name)} {fault}.", "Choose another name.")


def queue_topic(name: str) -> str:
    """Return the topic that sends a message straight to a queue. Raises InvalidInput."""
    check_queue_name(name)
    return QUEUE_PREFIX + name


def check_name(name: str, subject: str) -> None:
    """Raise InvalidInput unless this can name a tenant, a site or a node."""
    if not _NAME.fullmatch(name):
        raise invalid(
            f"{subject}-name",
            f"{quoted(name)} cannot name a {subject}.",
            "Use 1 to 63 letters, digits, '_', '.' or '-', not starting with '.' or '-'.",
        )


def matches(subscription: str, topic: str) -> bool:
    """Say whether a direct subscription takes a topic. Raises InvalidInput if either is bad."""
    check_subscription(subscription)
    encode_topic(topic)
    tree: SubscriptionTree[None] = SubscriptionTree()
    tree.add(pattern_of(subscription), None)
    return bool(tree.match(topic))
