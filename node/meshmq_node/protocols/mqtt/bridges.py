"""What Mosquitto's bridges need beyond the specification."""

from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.protocols.mqtt.packets import Connect

# Over MQTT 3 a bridge cannot state a Receive Maximum. Mosquitto has this one by default, and it
# acknowledges and drops a QoS 2 message that goes beyond it.
_RECEIVE_MAXIMUM = 20


def is_bridge(connect: Connect) -> bool:
    """Over MQTT 5, or with `try_private` off, only its will shows that a client is a bridge."""
    will_topic = connect.will.topic if connect.will else ""
    return connect.is_bridge or will_topic == _notification_topic(connect.client_id)


def default_receive_maximum(connect: Connect) -> int:
    return _RECEIVE_MAXIMUM if is_bridge(connect) else 65_535


def _notification_topic(client_id: str) -> str:
    return f"$SYS/broker/connection/{client_id}/state"


def is_forbidden_notification(gateway: Gateway, login: Login, topic: str) -> bool:
    """Whether this is a bridge's report of its own state, on a topic forbidden to its user.

    A bridge sends this report by default, as its will and as its first message. The node drops the
    report, because a refusal would disconnect the bridge every time that it connected.
    """
    return (
        topic == _notification_topic(login.client_id)
        and gateway.access.pause(login) is None
        and not gateway.access.rights(login).may_publish(topic)
    )
