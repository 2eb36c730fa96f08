"""SEMP objects that are stored and read back, but have no effect.

Provisioning scripts create them along with the objects that matter. They are safe to ignore,
because none of them keeps a message or restricts a client.
"""

from collections.abc import Collection

from meshmq_node.admin.semp import errors, queue_attributes
from meshmq_node.admin.semp.attributes import (
    Attributes,
    Values,
    check_label,
    defaults_of,
    ignored,
    non_default,
    one_of,
    text,
)
from meshmq_node.admin.semp.kinds import DEFAULT, Change, Kind, ObjectRef
from meshmq_node.admin.semp.unsupported import CONNECTION_FACTORY, SPOOL_THRESHOLD

_OBJECTS_MAX = 10_000
_NOT_IN_TEMPLATES = (
    "deliveryCountEnabled",
    "egressEnabled",
    "eventSpoolUsageThreshold",
    "ingressEnabled",
    "maxSpoolUsage",
    "owner",
    "partitionCount",
    "partitionRebalanceDelay",
    "partitionRebalanceMaxHandoffTime",
)


class _StoredOnly(Kind):
    def __init__(self, collection: str, key: str, attributes: Attributes) -> None:
        self.collection, self.keys, self.attributes = collection, (key,), attributes

    def names(self, parent: ObjectRef) -> Collection[str]:
        return parent.tenant.semp_notes.of(self.collection)

    async def read(self, ref: ObjectRef) -> Values | None:
        note = ref.tenant.semp_notes.of(self.collection).get(ref.name)
        return None if note is None else defaults_of(self.attributes) | note

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        check_label(self.keys[0], ref.name)
        if old is None and self.count(ref.parent) >= _OBJECTS_MAX:
            raise errors.not_allowed(f"A VPN takes {_OBJECTS_MAX:,} {self.collection}.")
        return Change(notes=[(self.collection, ref.name, non_default(new, self.attributes))])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        return Change(notes=[(self.collection, ref.name, None)])


class _AuthorizationGroups(_StoredOnly):
    """A group's members come from LDAP or from tokens, so without either it has none."""

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        if new["enabled"] and ref.tenant.settings.oauth is not None:
            remedy = "A token's groups are not read. Give its user, or the default_user, a profile."
            raise errors.unsupported("enabled", remedy)
        return await super().write(ref, old, new)


class _ConnectionFactories(_StoredOnly):
    """Scripts expect the VPN `default` to have a factory, and create their own in other VPNs."""

    def names(self, parent: ObjectRef) -> Collection[str]:
        built_in = ["/jms/cf/default"] if parent.tenant.name == DEFAULT else []
        return {*built_in, *super().names(parent)}

    async def read(self, ref: ObjectRef) -> Values | None:
        if (written := await super().read(ref)) is not None:
            return written
        return defaults_of(self.attributes) if ref.name in self.names(ref.parent) else None


def _template(endpoint: Attributes, **more: object) -> Attributes:
    shared = {name: each for name, each in endpoint.items() if name not in _NOT_IN_TEMPLATES}
    sizes = ignored(maxMsgSize=10_000_000, maxMsgSpoolUsage=5000)
    return shared | sizes | ignored(eventMsgSpoolUsageThreshold=SPOOL_THRESHOLD, **more)


KINDS = (
    _AuthorizationGroups(
        "authorizationGroups",
        "authorizationGroupName",
        {
            **ignored(aclProfileName=DEFAULT, clientProfileName=DEFAULT, enabled=False),
            "orderAfterAuthorizationGroupName": text(is_secret=True),
            "orderBeforeAuthorizationGroupName": text(is_secret=True),
        },
    ),
    _ConnectionFactories("jndiConnectionFactories", "connectionFactoryName", CONNECTION_FACTORY),
    _StoredOnly("jndiQueues", "queueName", ignored(physicalName="")),
    _StoredOnly("jndiTopics", "topicName", ignored(physicalName="")),
    _StoredOnly("mqttRetainCaches", "cacheName", ignored(enabled=False, msgLifetime=0)),
    _StoredOnly(
        "queueTemplates",
        "queueTemplateName",
        {
            **_template(queue_attributes.QUEUE.attributes, queueNameFilter=""),
            "durabilityOverride": one_of("none", "non-durable"),
        },
    ),
    _StoredOnly(
        "topicEndpointTemplates",
        "topicEndpointTemplateName",
        _template(
            queue_attributes.TOPIC_ENDPOINT.attributes, maxBindCount=1, topicEndpointNameFilter=""
        ),
    ),
)
