"""Checks the exchange and the routing key to which a queue sends its dead letters."""

from meshmq_node.base.exchange_topics import check_exchange_name, topic_for


def check_dead_letter_address(exchange: str | None, routing_key: str | None) -> None:
    """Raise InvalidInput unless they make a topic. The exchange need not exist yet."""
    if exchange:
        check_exchange_name(exchange)
    if exchange is not None and routing_key is not None:
        topic_for(exchange, routing_key)
