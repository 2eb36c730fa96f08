"""Describes every structure that the log or a snapshot may hold, as plain JSON.

At a release, keep its description: python -m tests.support.stored_types > tests/data/format-N.json
"""

import json

import msgspec
from msgspec import NODEFAULT, inspect

from meshmq_node.statemachine.commands import Batch
from meshmq_node.statemachine.snapshot.state_snapshot import StateSnapshot

# Python classes that had another name in the release. No class's name is itself stored.
RENAMED = {
    "BacklogImage": "BacklogSnapshot",
    "Blueprint": "QueueDeclaration",
    "BookImage": "SessionTableSnapshot",
    "BootImage": "BootSnapshot",
    "ChunkImage": "ChunkSnapshot",
    "ConsumerImage": "ConsumerSnapshot",
    "MqttSessionImage": "MqttSessionSnapshot",
    "Note": "ForwardingFlags",
    "NotesImage": "OutboxFlagsSnapshot",
    "Numbering": "ProducerSequence",
    "Once": "IdempotencyKey",
    "QueueImage": "QueueSnapshot",
    "ReplayLogImage": "ReplayLogSnapshot",
    "Rulebook": "RuleTable",
    "SiteImage": "SiteSnapshot",
    "Source": "RuleInput",
    "StagesImage": "StagesSnapshot",
    "StateImage": "StateSnapshot",
    "TenantImage": "TenantSnapshot",
    "Traits": "DeliveryAttributes",
}


def describe():
    """By the name of each structure: how it is laid out, and each field's type and default."""
    found = {}

    def text(shape):
        if isinstance(shape, inspect.Metadata):
            return text(shape.type)
        if isinstance(shape, inspect.StructType):
            if (name := shape.cls.__name__) not in found:
                found[name] = described = {"layout": f"{shape.array_like=} {shape.tag=}"}
                described |= {each.encode_name: field(each) for each in shape.fields}
            return name
        if isinstance(shape, inspect.EnumType):
            return f"one of {[each.value for each in shape.cls]}"
        facts = []
        for name, value in msgspec.structs.asdict(shape).items():
            if isinstance(value, inspect.Type):
                facts.append(text(value))
            elif isinstance(value, tuple) and isinstance(value[0], inspect.Type):
                facts += map(text, value)
            elif value is not None:
                facts.append(f"{name}={value}")
        name = type(shape).__name__.removesuffix("Type")
        return f"{name}[{', '.join(facts)}]" if facts else name

    def field(each):
        default = each.default if each.default_factory is NODEFAULT else each.default_factory()
        return text(each.type) + ("" if default is NODEFAULT else f" = {default!r}")

    for shape in inspect.multi_type_info([Batch, StateSnapshot]):
        text(shape)
    return found


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
