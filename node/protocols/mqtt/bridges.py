"""What Mosquitto's bridges need beyond the specification."""

from node.gateway import Gateway, Login

# Over MQTT 3 a bridge cannot state a Receive Maximum. Mosquitto has this one by default, and it
# acknowledges and drops a QoS 2 message that goes beyond it.
RECEIVE_MAXIMUM = 20


def is_forbidden_notification(gateway: Gateway, login: Login, topic: str) -> bool:
    """Whether this is a bridge's report of its own state, which its user may not publish.

    A bridge sends that unasked, as its will and as its first message. The report is dropped, since
    a refusal would keep the bridge out for ever.
    """
    return (
        topic == f"$SYS/broker/connection/{login.client_id}/state"
        and gateway.access.pause(login) is None
        and not gateway.access.rights(login).may_publish(topic)
    )
