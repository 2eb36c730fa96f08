"""Objects that are stored and read back, and have no effect.

Scripts make them along with what they need. None of them keeps a message or restricts a client.
"""

from collections.abc import Collection

from meshmq_node.admin.semp import errors, queue_attributes
from meshmq_node.admin.semp.attributes import (
    Attributes,
    Values,
    check_label,
    defaults_of,
    one_of,
    text,
    tuning,
    unusual,
)
from meshmq_node.admin.semp.kinds import DEFAULT, Change, Kind, Place
from meshmq_node.admin.semp.unhonoured import CONNECTION_FACTORY, SPOOL_THRESHOLD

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


class _Recorded(Kind):
    def __init__(self, collection: str, key: str, attributes: Attributes) -> None:
        self.collection, self.keys, self.attributes = collection, (key,), attributes

    def names(self, parent: Place) -> Collection[str]:
        return parent.tenant.semp_notes.of(self.collection)

    async def read(self, place: Place) -> Values | None:
        note = place.tenant.semp_notes.of(self.collection).get(place.name)
        return None if note is None else defaults_of(self.attributes) | note

    async def write(self, place: Place, old: Values | None, new: Values) -> Change:
        check_label(self.keys[0], place.name)
        if old is None and self.count(place.parent) >= _OBJECTS_MAX:
            raise errors.not_allowed(f"A VPN takes {_OBJECTS_MAX:,} {self.collection}.")
        return Change(notes=[(self.collection, place.name, unusual(new, self.attributes))])

    async def remove(self, place: Place, old: Values) -> Change:
        return Change(notes=[(self.collection, place.name, None)])


class _AuthorizationGroups(_Recorded):
    """A group's members come from LDAP or from tokens, so without either it has none."""

    async def write(self, place: Place, old: Values | None, new: Values) -> Change:
        if new["enabled"] and place.tenant.settings.oauth is not None:
            remedy = "A token's groups are not read. Give its user, or the default_user, a profile."
            raise errors.unsupported("enabled", remedy)
        return await super().write(place, old, new)


class _ConnectionFactories(_Recorded):
    """Scripts expect the VPN `default` to have one, and make their own in any other."""

    def names(self, parent: Place) -> Collection[str]:
        built_in = ["/jms/cf/default"] if parent.tenant.name == DEFAULT else []
        return {*built_in, *super().names(parent)}

    async def read(self, place: Place) -> Values | None:
        if (merged_into := await super().read(place)) is not None:
            return merged_into
        return defaults_of(self.attributes) if place.name in self.names(place.parent) else None


def _template(endpoint: Attributes, **more: object) -> Attributes:
    shared = {name: each for name, each in endpoint.items() if name not in _NOT_IN_TEMPLATES}
    sizes = tuning(maxMsgSize=10_000_000, maxMsgSpoolUsage=5000)
    return shared | sizes | tuning(eventMsgSpoolUsageThreshold=SPOOL_THRESHOLD, **more)


KINDS = (
    _AuthorizationGroups(
        "authorizationGroups",
        "authorizationGroupName",
        {
            **tuning(aclProfileName=DEFAULT, clientProfileName=DEFAULT, enabled=False),
            "orderAfterAuthorizationGroupName": text(is_secret=True),
            "orderBeforeAuthorizationGroupName": text(is_secret=True),
        },
    ),
    _ConnectionFactories("jndiConnectionFactories", "connectionFactoryName", CONNECTION_FACTORY),
    _Recorded("jndiQueues", "queueName", tuning(physicalName="")),
    _Recorded("jndiTopics", "topicName", tuning(physicalName="")),
    _Recorded("mqttRetainCaches", "cacheName", tuning(enabled=False, msgLifetime=0)),
    _Recorded(
        "queueTemplates",
        "queueTemplateName",
        {
            **_template(queue_attributes.QUEUE.attributes, queueNameFilter=""),
            "durabilityOverride": one_of("none", "non-durable"),
        },
    ),
    _Recorded(
        "topicEndpointTemplates",
        "topicEndpointTemplateName",
        _template(
            queue_attributes.TOPIC_ENDPOINT.attributes, maxBindCount=1, topicEndpointNameFilter=""
        ),
    ),
)
