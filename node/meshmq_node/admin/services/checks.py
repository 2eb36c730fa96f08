"""Checks of settings that their types cannot express. Each function raises MeshMQError.

The API, SEMP and definitions all run these before a change reaches the log.
"""

from msgspec.structs import replace

from meshmq import topics
from meshmq.addresses import parse_address
from meshmq.errors import MeshMQError, invalid, quoted
from meshmq_mesh import handshake
from meshmq_mesh.policy import Policy
from meshmq_node.base.dead_letter_address import check_dead_letter_address
from meshmq_node.base.selectors import compile_selector
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.settings import LinkSettings, QueueChanges, ReplayLogSettings
from meshmq_node.statemachine.sites import remote_queues


def queue(changes: QueueChanges) -> None:
    changed = changes.add_subscriptions + changes.remove_subscriptions
    for subscription in (*(changes.subscriptions or ()), *changed):
        topics.check_subscription(subscription, on_queue=True)
    if changes.selector:
        compile_selector(changes.selector)
    for name in (changes.dead_letter_queue, changes.home_queue):
        if isinstance(name, str):
            topics.check_queue_name(name)
    if isinstance(exchange := changes.dead_letter_exchange, str):
        routing_key = changes.dead_letter_routing_key
        check_dead_letter_address(exchange, routing_key if isinstance(routing_key, str) else None)
    if isinstance(changes.home, str):
        topics.check_name(changes.home, "site")
    if len(changes.remote_sites or ()) > remote_queues.SITES_MAX:
        raise MeshMQError(problems.too_many("remote_sites of a queue", remote_queues.SITES_MAX))
    for site in changes.remote_sites or ():
        topics.check_name(site, "site")


def replay_log(settings: ReplayLogSettings) -> None:
    if len(settings.subscriptions) > (limit := settings.SUBSCRIPTIONS_MAX):
        raise MeshMQError(problems.too_many("subscriptions on a replay log", limit))
    for subscription in settings.subscriptions:
        topics.check_subscription(subscription, on_queue=True)


def policy(policy: Policy) -> None:
    for site in (*policy.export_to, *(policy.relays or ())):
        topics.check_name(site, "site")
    for patterns in (policy.export, policy.imports, *policy.export_to.values()):
        for pattern in patterns or ():
            topics.check_subscription(pattern, on_queue=True)
            if pattern.removeprefix("!").startswith(topics.NO_EXPORT_PREFIX):
                message = f"{quoted(pattern)} is a subscription, and the list takes topics."
                raise invalid("subscription", message, "To keep a topic in, start it with '!'.")


def link(name: str, settings: LinkSettings) -> LinkSettings:
    """Return the settings, with the default port added to each address that has none."""
    topics.check_name(name, "link")
    listed = (each for text in settings.addresses for each in text.split(","))
    addresses = dict.fromkeys(str(parse_address(each, handshake.PORT)) for each in listed)
    if len(addresses) > LinkSettings.ADDRESSES_MAX:
        message = f"A link takes from 1 to {LinkSettings.ADDRESSES_MAX} addresses."
        raise invalid("setting", message, 'List its nodes, as in {"addresses": ["us1", "us2"]}.')
    return replace(settings, addresses=tuple(addresses))
