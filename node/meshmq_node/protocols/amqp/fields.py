"""The base class of AMQP's composite types, and the annotations that their fields may have."""

from typing import Annotated, Any

from msgspec import Struct

from meshmq_node.protocols.amqp import composites
from meshmq_node.protocols.amqp.value_types import Map


class Composite(Struct):
    pass


Boolean = Annotated[bool, composites.ExactForm("boolean", bool)]
UByte = Annotated[int, composites.UnsignedForm("ubyte", 0x50, 8)]
UShort = Annotated[int, composites.UnsignedForm("ushort", 0x60, 16)]
UInt = Annotated[int, composites.UnsignedForm("uint", 0x70, 32)]
Size = Annotated[int, composites.UnsignedForm("ulong", 0x80, 64)]
Time = Annotated[int, composites.TimeForm("timestamp")]
Text = Annotated[str, composites.TextForm("string")]
Binary = Annotated[bytes, composites.ExactForm("binary", bytes)]
SymbolText = Annotated[str, composites.SymbolForm("symbol")]
SymbolList = Annotated[tuple[str, ...], composites.SymbolListForm("array of symbols")]
Fields = Annotated[Map, composites.ExactForm("map", Map)]
Anything = Annotated[Any, composites.Form("value")]
Nested = Annotated[Any, composites.NestedForm("described value")]
