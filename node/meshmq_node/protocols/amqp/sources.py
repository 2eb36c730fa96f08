"""Reads what a receiving client asks for, and gives its link the feed that serves it."""

from meshmq import topics
from meshmq.errors import Problem, Refused, invalid, quoted
from meshmq.wire import QueueDeclaration
from meshmq_node.base import mapping
from meshmq_node.protocols.amqp import addresses, dynamic
from meshmq_node.protocols.amqp.conditions import unsupported
from meshmq_node.protocols.amqp.feeds import BrowsingFeed, DirectFeed, Feed, FeedLink, QueueFeed
from meshmq_node.protocols.amqp.performatives import SETTLED, UNSETTLED, Source
from meshmq_node.protocols.amqp.value_types import Described, Map, Symbol, ULong
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of

_SELECTOR = ULong(0x468C_0000_0004), "apache.org:selector-filter:string"
_DURABLE = 2


def choose_feed(link: FeedLink, asked: Source, settle_mode: int) -> Feed:
    """Start the feed that serves the source which the client asked for. Raises Refused."""
    _check(asked)
    selector = _selector_of(asked.filter)
    own = Source(asked.address, expiry_policy="link-detach", filter=asked.filter)
    own.capabilities, own.distribution_mode = asked.capabilities, "move"
    is_topic = addresses.names_topic(asked.capabilities)
    if asked.dynamic:
        dynamic.check(asked.dynamic_node_properties)
        name = dynamic.new_name(link.connection.login)
        own.address, own.dynamic = mapping.to_amqp_address(name), True
        return QueueFeed(link, own, name, selector, QueueDeclaration((name,)))
    if not asked.address:
        raise invalid("address", "The link's source has no address.", "Name a queue or a topic.")
    topic = mapping.from_amqp_address(asked.address, is_topic)
    queue = topic if topic.startswith(topics.TEMPORARY_PREFIX) else addresses.queue_of(topic)
    if queue is None:
        own.distribution_mode = "copy"
        return _subscribe(link, asked, own, topic, selector, settle_mode)
    if asked.distribution_mode == "copy":
        own.distribution_mode = "copy"
        return BrowsingFeed(link, own, queue, selector)
    if kind_of(queue) is QueueKind.TEMPORARY and queue not in link.connection.reply_queues:
        raise Refused(problems.not_the_owner(queue))
    return QueueFeed(link, own, queue, selector)


def _subscribe(
    link: FeedLink, asked: Source, own: Source, topic: str, selector: str, settle_mode: int
) -> Feed:
    if asked.expiry_policy == "never":
        own.durable, own.expiry_policy = asked.durable, "never"
        name = addresses.endpoint_name(link.connection.login.client_id, link.name)
        return QueueFeed(
            link, own, name, selector, QueueDeclaration((topic,)), is_subscription=True
        )
    if asked.timeout:
        message = "A subscription cannot outlast its link by a timeout."
        raise unsupported("timeout", message, "Use none, or the expiry-policy never.")
    is_direct = settle_mode == SETTLED or (topics.share_of(topic) and settle_mode != UNSETTLED)
    if is_direct and not selector:
        return DirectFeed(link, own, topic)
    return QueueFeed(
        link, own, dynamic.new_name(link.connection.login), selector, QueueDeclaration((topic,))
    )


def resume_subscription(link: FeedLink) -> Feed:
    """Resume the durable subscription that is named after the link. Raises Refused.

    A client asks for this by attaching with no source.
    """
    login = link.connection.login
    name = addresses.endpoint_name(login.client_id, link.name)
    if (settings := link.connection.gateway.queries.queue_settings(login.tenant, name)) is None:
        message = (
            f"The link has no source, and the container {quoted(login.client_id)} "
            f"has no durable subscription named {quoted(link.name)}."
        )
        raise Refused(Problem("queue-not-found", message, "Give the link a source."))
    source = Source(mapping.to_amqp_address(settings.subscriptions[0]), _DURABLE, "never")
    source.capabilities, source.distribution_mode = ("topic",), "copy"
    if selector := settings.selector:
        source.filter = Map([(Symbol("jms-selector"), Described(_SELECTOR[0], selector))])
    return QueueFeed(link, source, name, is_subscription=True)


def _check(asked: Source) -> None:
    """Refuse unsupported options, since a client may not notice that they were ignored."""
    if asked.distribution_mode not in (None, "move", "copy"):
        message = f"The distribution-mode {quoted(str(asked.distribution_mode))} is unknown."
        raise unsupported("distribution-mode", message, "Use move, or copy to browse.")
    for capability in ("shared", "global"):
        if capability in asked.capabilities:
            message = f"A subscription with the capability {capability!r} is not supported."
            remedy = "Subscribe a non-exclusive queue to the topic, and consume from that."
            raise unsupported("subscription", message, remedy)


def _selector_of(filters: Map) -> str:
    selectors = []
    for name, each in filters:
        if each is None:
            continue
        if not (type(each) is Described and each.descriptor in _SELECTOR):
            message = f"The filter {quoted(str(name))} is not supported."
            raise unsupported("filter", message, f"Use a selector: {_SELECTOR[1]}.")
        if not isinstance(each.value, str):
            raise invalid("selector", f"The selector {quoted(str(name))} is not a string.")
        selectors.append(str(each.value))
    if len(selectors) > 1:
        raise unsupported("filter", "A link can have only one selector.", "Join them with AND.")
    return "".join(selectors).strip()
