"""What a queue needs from messages' headers: keys, priorities, due times and expiry."""

from msgspec import Struct, field


class DeliveryAttributes(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Each list has one number for each message, or is empty if all would be 0."""

    keys: list[int] = []
    priorities: list[int] = []  # Each priority minus the default priority.
    due_ms: list[int] = []
    expiry_ms: list[int] = []
    # These two are read only for the queues that need them.
    ranks: list[int] = []  # Each priority as AMQP 0-9-1 has it: up to 255, and 0 if there is none.
    framing_bytes: list[int] = []  # The size of each message, less that of its body.

    def cut(self, start: int, end: int) -> "DeliveryAttributes":
        if self is NO_ATTRIBUTES:
            return self
        part = slice(start, end)
        return DeliveryAttributes(
            self.keys[part],
            self.priorities[part],
            self.due_ms[part],
            self.expiry_ms[part],
            self.ranks[part],
            self.framing_bytes[part],
        )


class HeaderFields(Struct, gc=False):
    """The part of a Header that matters here. Decoding it skips the properties."""

    key: str | None = field(default=None, name="k")
    priority: int | None = field(default=None, name="y")
    expires_at_ms: int | None = field(default=None, name="x")
    due_at_ms: int | None = field(default=None, name="d")
    delay_ms: int | None = field(default=None, name="w")
    ttl_ms: int | None = field(default=None, name="l")


class HighPriority(Struct, gc=False):
    """It is decoded apart, because a release that did not know this field let it hold anything."""

    value: int = field(default=0, name="g")


NO_ATTRIBUTES = DeliveryAttributes()
