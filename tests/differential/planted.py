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


_THEME_OF_ARGUMENT = {
    "alternate-exchange": "exchanges",
    "x-match": "headers",
    **dict.fromkeys(("x-message-ttl", "x-max-length", "x-max-length-bytes"), "limits"),
    **dict.fromkeys(("x-overflow", "x-max-priority"), "limits"),
    "x-dead-letter-routing-key": "retries",
    **dict.fromkeys(("x-single-active-consumer", "x-priority"), "consumers"),
    "x-delivery-limit": "quorum",
}
_THEME_OF_FIELD = {
    **dict.fromkeys(("auto_delete", "exclusive", "if_unused"), "lifetimes"),
    **dict.fromkeys(("internal", "mandatory"), "exchanges"),
    **dict.fromkeys(("multiple", "requeue", "no_ack", "prefetch_count"), "consumers"),
}

# Each has the theme in which to look for it.
PLANTED = {
    "a # that is not last matches one word": ("topics", _binding_keys("#.", "*.")),
    "empty words are dropped": ("topics", _binding_keys("..", ".")),
    "bindings between exchanges lead nowhere": ("exchanges", _astray),
    "the timestamp is lost": ("consumers", _without("properties", "timestamp")),
    **{
        f"{each} is ignored": (theme, _without("arguments", each))
        for each, theme in _THEME_OF_ARGUMENT.items()
    },
    **{f"{each} is ignored": (theme, _without(each)) for each, theme in _THEME_OF_FIELD.items()},
}
