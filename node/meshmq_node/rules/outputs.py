"""Builds the output that a rule sends in place of an event's body."""

import contextlib
from collections.abc import Callable
from typing import Any

from meshmq.errors import InvalidInput
from meshmq.templates.events import Event
from meshmq.templates.levels import Context
from meshmq.units import format_time
from meshmq_node.base import mapping
from meshmq_node.statemachine.rules.parts import Rule

Shape = Callable[[Event], object]

_MISSING = object()
_DATA = "data", "data_base64"


def compile_output(rule: Rule, context: Context) -> Shape | None:
    """Return the function that builds the rule's output, or None if the payload passes unchanged.

    Raises InvalidInput.
    """
    from meshmq.templates.expressions import path_of  # Only a node with rules loads JMESPath.

    if rule.output == "payload":
        if isinstance(rule.fields, dict):
            named = {name: context.compile(text) for name, text in rule.fields.items()}
            return lambda event: {name: find(event.payload()) for name, find in named.items()}
        paths = [path_of(text) for text in rule.fields or ()]
        return (lambda event: _pick(event.payload(), paths)) if paths else None
    is_metadata = rule.output == "metadata"
    texts = {"keys": rule.keys} | (
        {"before": rule.before, "after": rule.after} if is_metadata else {}
    )
    searches = {name: context.compile(text) for name, text in texts.items() if text}

    def shape(event: Event) -> object:
        attributes = _cloud_attributes(event)
        shaped = {"id": attributes.get("id", event.id())} | dict.fromkeys(texts)
        shaped |= {name: search(event.document()) for name, search in searches.items()}
        if is_metadata:
            shaped["attributes"] = _own_attributes(event) | attributes
        return shaped

    return shape


def _pick(document: Any, paths: list[list[str]]) -> dict[str, Any]:
    """Copy the fields at `paths`, keeping their nesting. A missing field is left out."""
    picked: dict[str, Any] = {}
    for path in paths:
        value = document
        for name in path:
            value = value.get(name, _MISSING) if type(value) is dict else _MISSING
        if value is not _MISSING:
            place = picked
            for name in path[:-1]:
                place = place.setdefault(name, {})
            place[path[-1]] = value
    return picked


def _cloud_attributes(event: Event) -> dict[str, Any]:
    """Return a CloudEvent's attributes, from the message's properties or else from its body."""
    found = {
        attribute: value
        for name, value in event.header().properties
        if (attribute := mapping.attribute_of(name))
    }
    if not found:
        with contextlib.suppress(InvalidInput):
            if type(document := event.document()) is dict and "specversion" in document:
                return {name: document[name] for name in document if name not in _DATA}
    return found


def _own_attributes(event: Event) -> dict[str, Any]:
    header = event.header()
    return {
        "topic": event.topic(),
        "time": format_time(event.stamp.time_ms),
        "user": event.stamp.user or None,
        "key": header.key,
        "properties": {
            name: value for name, value in header.properties if not mapping.attribute_of(name)
        },
    }
