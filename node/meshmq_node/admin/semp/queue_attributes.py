"""The attributes of queues and topic endpoints, and the settings that they stand for."""

from functools import partial

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.admin.semp.attributes import (
    MEGABYTE,
    MEGABYTES_MAX,
    Attribute,
    Translation,
    Values,
    ignored,
    megabytes,
    one_of,
    text,
)
from meshmq_node.admin.semp.unsupported import SPOOL_THRESHOLD, THRESHOLD
from meshmq_node.statemachine.settings import QueueSettings

_SPOOL = Attribute(5000, maximum=MEGABYTES_MAX)
_CONSUMING = "consume", "modify-topic", "delete"
_REJECT = "rejectMsgToSenderOnDiscardBehavior"

_SHARED = {
    "accessType": one_of("exclusive", "non-exclusive"),
    "ingressEnabled": Attribute(False),
    "egressEnabled": Attribute(False),
    "owner": text(),
    "permission": one_of("no-access", "read-only", *_CONSUMING),
    "deadMsgQueue": text(DEAD_MESSAGE_QUEUE),
    "respectTtlEnabled": Attribute(False),
    "maxTtl": Attribute(0),
    "redeliveryEnabled": Attribute(True),
    "maxRedeliveryCount": Attribute(0, maximum=255),
    "redeliveryDelayEnabled": Attribute(False),
    "redeliveryDelayInitialInterval": Attribute(1000, minimum=1, maximum=3_600_000),
    "redeliveryDelayMaxInterval": Attribute(64_000, minimum=1, maximum=10_800_000),
    # Priorities and delivery counts are always on, so these two have no effect.
    "respectMsgPriorityEnabled": Attribute(False),
    "deliveryCountEnabled": Attribute(False),
    "deliveryDelay": one_of(0, advice="A publisher can delay each message."),
    "maxMsgSize": Attribute(None, minimum=1),  # Until it is set, the node's limit is shown.
    **ignored(
        maxDeliveredUnackedMsgsPerFlow=10_000,
        consumerAckPropagationEnabled=True,
        eventBindCountThreshold=THRESHOLD,
        eventRejectLowPriorityMsgLimitThreshold=THRESHOLD,
        redeliveryDelayMultiplier=200,
        rejectLowPriorityMsgEnabled=False,
        rejectLowPriorityMsgLimit=0,
        respectDmqEligibleEnabled=False,
    ),
}


def _to_settings(spool: str, values: Values) -> Values:
    redeliveries = values["maxRedeliveryCount"] or None
    is_shared = values["accessType"] == "non-exclusive"
    is_delayed = values["redeliveryDelayEnabled"]
    return {
        "access": values["accessType"],
        "publishing_paused": not values["ingressEnabled"],
        "delivery_paused": not values["egressEnabled"],
        "owner": values["owner"] or None,
        "open_to_all": values["permission"] in _CONSUMING,
        "dead_letter_queue": values["deadMsgQueue"] or None,
        "max_bytes": values[spool] * MEGABYTE or QueueSettings().max_bytes,
        "last_value": "none" if values[spool] else "one",
        "order_by_key": is_shared and bool(values.get("partitionCount")),
        "ttl_ms": values["maxTtl"] * 1000 or None if values["respectTtlEnabled"] else None,
        "max_redeliveries": redeliveries if values["redeliveryEnabled"] else 0,
        "redelivery_delay_ms": values["redeliveryDelayInitialInterval"] if is_delayed else None,
        "redelivery_delay_max_ms": values["redeliveryDelayMaxInterval"],
    }


def _from_settings(spool: str, settings: Values) -> Values:
    return {
        "accessType": settings["access"],
        "ingressEnabled": not settings["publishing_paused"],
        "egressEnabled": not settings["delivery_paused"],
        "owner": settings["owner"] or "",
        "permission": "consume" if settings["open_to_all"] else "no-access",
        "deadMsgQueue": settings["dead_letter_queue"] or "",
        spool: 0 if settings["last_value"] == "one" else megabytes(settings["max_bytes"]),
        "respectTtlEnabled": settings["ttl_ms"] is not None,
        "maxTtl": -(-(settings["ttl_ms"] or 0) // 1000),
        "redeliveryEnabled": settings["max_redeliveries"] != 0,
        "maxRedeliveryCount": settings["max_redeliveries"] or 0,
        "redeliveryDelayEnabled": settings["redelivery_delay_ms"] is not None,
        "redeliveryDelayInitialInterval": settings["redelivery_delay_ms"] or 1000,
        "redeliveryDelayMaxInterval": settings["redelivery_delay_max_ms"],
    }


def _queue_from_settings(settings: Values) -> Values:
    """MeshMQ orders by key without partitions, so every `partitionCount` above 0 means the same."""
    is_partitioned = settings["order_by_key"] and settings["access"] == "non-exclusive"
    return _from_settings("maxMsgSpoolUsage", settings) | {"partitionCount": int(is_partitioned)}


def _endpoint_from_settings(settings: Values) -> Values:
    permission = "modify-topic" if settings["open_to_all"] else "no-access"
    return _from_settings("maxSpoolUsage", settings) | {"permission": permission}


QUEUE = Translation(
    {
        **_SHARED,
        "maxMsgSpoolUsage": _SPOOL,
        "partitionCount": Attribute(0, maximum=1000),
        "maxBindCount": Attribute(1000, maximum=10_000),
        _REJECT: one_of("when-queue-enabled", "never", "always"),
        **ignored(
            eventMsgSpoolUsageThreshold=SPOOL_THRESHOLD,
            partitionRebalanceDelay=5,
            partitionRebalanceMaxHandoffTime=3,
        ),
    },
    partial(_to_settings, "maxMsgSpoolUsage"),
    _queue_from_settings,
)
TOPIC_ENDPOINT = Translation(
    {
        **_SHARED,
        "maxSpoolUsage": _SPOOL,
        # SEMP's default of 1 would turn away the consumers that stand by.
        "maxBindCount": Attribute(None, maximum=10_000),
        _REJECT: one_of("never", "when-topic-endpoint-enabled", "always"),
        **ignored(eventSpoolUsageThreshold=SPOOL_THRESHOLD),
    },
    partial(_to_settings, "maxSpoolUsage"),
    _endpoint_from_settings,
)
