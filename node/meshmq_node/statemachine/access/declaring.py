"""Decides what a client may declare, delete and bind. Each function returns a refusal, or None.

A binding, an alternate exchange and a dead-letter exchange go on moving messages with no login to
check. So whoever sets one up must have the right to read all that it could take, and to publish all
that it could pass on.
"""

from meshmq.errors import InvalidInput, Problem, quoted
from meshmq.topics import QUEUE_PREFIX
from meshmq_node.base.exchange_topics import (
    TOPIC_EXCHANGE,
    exchange_root,
    swap_separators,
    topic_for,
)
from meshmq_node.statemachine.access.rights import (
    Rights,
    denied,
    may_not_publish,
    may_not_use,
    may_not_use_exchange,
)
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding


def refuse_name(rights: Rights, action: str, name: str) -> Problem | None:
    """`action` is what the client asked, such as "delete queue"."""
    return None if rights.may_declare(name) else denied(f"{action} {quoted(name)}", "declare")


def refuse_queue(
    rights: Rights, name: str, dead_letter_exchange: str | None, dead_letter_key: str | None
) -> Problem | None:
    if problem := refuse_name(rights, "declare queue", name):
        return problem
    if dead_letter_exchange is None:
        return None
    if not rights.may_use(name):
        return may_not_use(name)
    return _refuse_feeding(rights, dead_letter_exchange, dead_letter_key)


def refuse_exchange(rights: Rights, name: str, alternate: str | None) -> Problem | None:
    if problem := refuse_name(rights, "declare exchange", name):
        return problem
    if alternate is None:
        return None
    return _refuse_taking(rights, name, "#") or _refuse_feeding(rights, alternate, None)


def refuse_passive_queue(rights: Rights, name: str) -> Problem | None:
    """Any right to a queue lets a user ask whether it exists, and how much it holds."""
    if rights.may_declare(name) or rights.may_use(name) or rights.may_publish(QUEUE_PREFIX + name):
        return None
    return may_not_use(name)


def refuse_passive_exchange(rights: Rights, name: str) -> Problem | None:
    if name in ("", TOPIC_EXCHANGE) or rights.may_declare(name) or rights.may_use_exchange(name):
        return None
    return may_not_use_exchange(name)


def refuse_binding(rights: Rights, binding: ExchangeBinding) -> Problem | None:
    """Check adding a binding, or removing it. Either one changes what its destination gets."""
    action = f"change the bindings of {'exchange' if binding.to_exchange else 'queue'}"
    return (
        refuse_name(rights, action, binding.destination)
        or _refuse_taking(rights, binding.source, binding.key)
        or (_refuse_feeding(rights, binding.destination, None) if binding.to_exchange else None)
    )


def _refuse_taking(rights: Rights, exchange: str, binding_key: str) -> Problem | None:
    if exchange == TOPIC_EXCHANGE:
        if binding_key.startswith("#P2P") and not rights.is_unlimited:
            # Such a key does not stand for the topic that it spells, so no right to that applies.
            return denied(f"bind to the private key {quoted(binding_key)}", "subscribe")
        patterns = _patterns_around(binding_key)
    elif rights.may_use_exchange(exchange):
        patterns = _all_topics_of(exchange)  # Some types of exchange ignore the key.
    else:
        return may_not_use_exchange(exchange)
    for pattern in patterns:
        if not rights.may_read_all(pattern):
            return denied(f"bind to all of {quoted(pattern)}", "subscribe")
    return None


def _refuse_feeding(rights: Rights, exchange: str, key: str | None) -> Problem | None:
    """With no `key`, each message keeps its own, which could be any."""
    if rights.is_unlimited:
        return None
    if key is not None:
        try:
            topic = topic_for(exchange, key)
        except InvalidInput as error:
            return error.problem
        return None if rights.may_publish(topic) else may_not_publish(topic)
    if exchange == TOPIC_EXCHANGE:
        patterns = [">"]
    elif not exchange:
        patterns = [f"{QUEUE_PREFIX}>"]
    elif rights.may_use_exchange(exchange):
        patterns = _all_topics_of(exchange)
    else:
        return may_not_use_exchange(exchange)
    for pattern in patterns:
        if not rights.may_publish_all(pattern):
            return denied(f"pass messages on to all of {quoted(pattern)}", "publish")
    return None


def _all_topics_of(exchange: str) -> list[str]:
    return [root := exchange_root(exchange), f"{root}/>"]


def _patterns_around(binding_key: str) -> list[str]:
    """Return patterns that match at least the topics that a key of amq.topic does."""
    words = swap_separators(binding_key).split("/")
    if "#" not in words:
        return ["/".join(words)]
    at = words.index("#")
    first, later_count = words[:at], sum(each != "#" for each in words[at:])
    if later_count or not first:
        return ["/".join([*first, *["*"] * (later_count - 1), ">"])]
    return ["/".join([*first, ">"]), "/".join(first)]  # `#` also stands for no word at all.
