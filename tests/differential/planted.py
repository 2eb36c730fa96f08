"""False differences. Each changes what one broker is sent, as if it had misread the operation."""


def _without(field, name=None):
    """Leave out a field, or one name of a field that is a table."""

    def tamper(operation):
        if not operation.get(field):
            return operation
        if name is None:
            return operation.but(**{field: type(operation.get(field))()})
        kept = {key: each for key, each in operation.get(field).items() if key != name}
        return operation.but(**{field: kept})

    return tamper


def _binding_keys(old, new):
    def tamper(operation):
        if not operation.name.endswith("bind"):
            return operation
        return operation.but(routing_key=operation.get("routing_key", "").replace(old, new))

    return tamper


def _astray(operation):
    is_binding = operation.name == "exchange.bind"
    return operation.but(destination=operation.get("source")) if is_binding else operation


_ARGUMENTS = (
    *("alternate-exchange", "x-match", "x-message-ttl", "x-max-length", "x-max-length-bytes"),
    *("x-overflow", "x-dead-letter-routing-key", "x-max-priority", "x-single-active-consumer"),
    "x-delivery-limit",
)
_FIELDS = "auto_delete", "exclusive", "internal", "mandatory", "multiple", "requeue", "no_ack"

PLANTED = {
    "a # that is not last matches one word": _binding_keys("#.", "*."),
    "empty words are dropped": _binding_keys("..", "."),
    "exchanges' bindings lead nowhere": _astray,
    "the timestamp is lost": _without("properties", "timestamp"),
    "prefetch_count is ignored": _without("prefetch_count"),
    **{f"{each} is ignored": _without("arguments", each) for each in _ARGUMENTS},
    **{f"{each} is ignored": _without(each) for each in _FIELDS},
}
