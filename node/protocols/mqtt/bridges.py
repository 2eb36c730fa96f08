"""What Mosquitto's bridges need beyond the specification."""

from node.gateway import Gateway, Login
from node.protocols.mqtt.packets import Connect

# Over MQTT 3 a bridge cannot state a Receive Maximum. Mosquitto has this one by default, and it
# acknowledges and drops a QoS 2 message that goes beyond it.
_RECEIVE_MAXIMUM = 20


def default_receive_maximum(connect: Connect) -> int:
    """A bridge that has `try_private` off does not announce itself, but its will shows it."""
    has_notification = connect.will and connect.will.topic == _notification_topic(connect.client_id)
    return _RECEIVE_MAXIMUM if connect.is_bridge or has_notification else 65_535


def _notification_topic(client_id: str) -> str:
    return f"$SYS/broker/connection/{client_id}/state"


def is_forbidden_notification(gateway: Gateway, login: Login, topic: str) -> bool:
    """Whether this is a bridge's report of its own state, which its user may not publish.

    A bridge sends that unasked, as its will and as its first message. The report is dropped, since
    a refusal would keep the bridge out for ever.
    """
    return (
        topic == _notification_topic(login.client_id)
        and gateway.access.pause(login) is None
        and not gateway.access.rights(login).may_publish(topic)
    )
