"""Random exchanges, bindings, queues and messages, from so few names that they often meet."""

from msgspec.structs import replace

from meshmq_node.gateway.queue_arguments import QueueRequest
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.exchanges import checks
from meshmq_node.statemachine.exchanges.commands import PutExchange
from meshmq_node.statemachine.exchanges.settings import ExchangeSettings
from meshmq_node.statemachine.settings import QueueChanges, TenantSettings
from tests.simulator.exchanges.letters import TENANT, pack

EXCHANGES = {
    "direct": ExchangeSettings("direct", alternate="fanout"),
    "fanout": ExchangeSettings("fanout"),
    "topic": ExchangeSettings("topic", alternate="headers"),
    "headers": ExchangeSettings("headers", alternate="topic"),
    "in/ner": ExchangeSettings("topic", internal=True),
    "brief": ExchangeSettings("fanout", auto_delete=True),
    "shared": ExchangeSettings("topic", mesh=True),
    "tagged": ExchangeSettings("headers", alternate="fanout", mesh=True),
}
LASTING_QUEUES = "work", "spare", "retry", "short", "quorum"
PAUSED_QUEUE = "paused"

_SOURCES = [*EXCHANGES, "amq.topic", "amq.topic", "shared", "topic", "amq.fanout"]
# The rare words are those that a topic or a subscription would read in a way of its own.
_WORDS = ["a", "b"] * 12 + ["", "a/b", "a*", "*", ">", "$a", "!a", "#"]
_VALUES = {"size": [1, 2, True], "colour": ["red", "blue"], "x-ray": ["red"]}
_MODES = "all", "any", "all-with-x", "any-with-x"


def definitions():
    """Return what an administrator sets up: the things that no client can declare."""
    paused = QueueChanges(subscriptions=(), publishing_paused=True)
    return [
        commands.PutTenant(TENANT, TenantSettings()),
        commands.PutQueue(TENANT, "native", QueueChanges(subscriptions=("a/>", "*/b")), True),
        commands.PutQueue(TENANT, PAUSED_QUEUE, paused, True),
        *(PutExchange(TENANT, name, each) for name, each in EXCHANGES.items() if each.mesh),
    ]


def any_exchange(random, name=None):
    name = name or random.choice(list(EXCHANGES))
    settings = replace(EXCHANGES[name], mesh=False)
    if random.random() < 0.1:
        kind = random.choice(["direct", "fanout", "topic", "headers"])
        settings = replace(settings, type=kind, alternate=random.choice([None, *EXCHANGES]))
    return name, settings


def any_sharing(random, exchanges):
    """Share an exchange with other sites, or stop. Each site decides for itself."""
    name = random.choice([each for each in _SOURCES if each in exchanges and each != "amq.topic"])
    return PutExchange(TENANT, name, replace(exchanges[name], mesh=random.random() < 0.7))


def _any_key(random, words):
    return ".".join(random.choices(words, k=random.choice([0, 1, 1, 2, 2, 3, 3])))


def _any_properties(random):
    names = random.sample(list(_VALUES), random.randint(0, 2))
    return {name: random.choice(_VALUES[name]) for name in names}


def any_binding(random, queues):
    source, arguments = random.choice(_SOURCES), {}
    if source in ("headers", "tagged"):
        arguments = {
            name: random.choice([x, x, None]) for name, x in _any_properties(random).items()
        }
        arguments["x-match"] = random.choice(_MODES)
    key = _any_key(random, _WORDS + ["*", "#", "#"] * 8 * (source != "direct"))
    if random.random() < 0.25:
        return checks.binding(source, random.choice(_SOURCES), key, arguments, to_exchange=True)
    queue = PAUSED_QUEUE if random.random() < 0.015 else random.choice(queues)
    return checks.binding(source, queue, key, arguments)


def any_queue(random, name):
    """A name that starts with `own` is exclusive, and one that starts with `auto` auto-delete."""
    arguments = {
        "retry": {"x-message-ttl": 150},
        "short": {"x-max-length": 2},
        "quorum": {"x-queue-type": "quorum", "x-delivery-limit": 1},
    }.get(name, {})
    if random.random() < (0.85 if name in LASTING_QUEUES else 0.4):
        exchange = arguments["x-dead-letter-exchange"] = random.choice(["", *_SOURCES])
        if random.random() < 0.5:
            key = _any_key(random, _WORDS) if exchange else random.choice(LASTING_QUEUES)
            arguments["x-dead-letter-routing-key"] = key
    is_exclusive, is_auto_delete = name.startswith("own"), name.startswith("auto")
    return QueueRequest(
        name, False, name in LASTING_QUEUES, is_exclusive, is_auto_delete, arguments
    )


def any_message(random, name, queues):
    exchange = random.choice(["", *_SOURCES])
    key = _any_key(random, _WORDS) if exchange else random.choice(queues)
    ttl_ms = random.choice([1, 80]) if random.random() < 0.1 else None
    return pack(name, exchange, key, _any_properties(random).items(), ttl_ms)
