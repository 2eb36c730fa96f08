"""One step of a sequence, and the names that sequences use."""

# Channels 1 and 2 belong to one connection, and channel 3 to another.
CONNECTION_OF = {1: 0, 2: 0, 3: 1}
QUEUES = [f"diff.q{each}" for each in range(4)]
EXCHANGES = [f"diff.x{each}" for each in range(4)]
SERVER_NAMED = "diff.named"  # Stands for the name that each broker chose last.
DIRECT_REPLY = "amq.rabbitmq.reply-to"
REPLY_ADDRESS = f"{DIRECT_REPLY}.*"  # Stands for the last one that a message came with.
BRIEF_MS = 5  # A queue with this TTL is at rest only once it is empty.
LONG_MS = 3_600_000

SETTLEMENTS = "basic.ack", "basic.nack", "basic.reject"


class Operation:
    """A method on a channel, with pika's names for its fields. Beside those:

    - `basic.publish` has `body` and `properties`.
    - A settlement may have `held` in place of a delivery tag. It counts through the channel's
      unsettled messages, so that it keeps a meaning when a sequence is shrunk.
    - `wait` is no method. It lasts until `queue` has so many `messages`, or with None is gone.
    """

    def __init__(self, channel, name, /, **fields):
        self.channel, self.name, self.fields = channel, name, fields

    def get(self, field, default=None):
        return self.fields.get(field, default)

    def but(self, **fields):
        return Operation(self.channel, self.name, **self.fields | fields)

    def __repr__(self):
        words = [repr(self.channel), repr(self.name)]
        for name, value in self.fields.items():
            is_long = name == "body" and len(value) > 100
            words.append(f"body=bytes({len(value)})" if is_long else f"{name}={value!r}")
        return f"Operation({', '.join(words)})"
