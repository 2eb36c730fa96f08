"""The commands of AMQP 0-9-1's queues and consumers. These are stored: see ../commands.py."""

from msgspec import Struct

from meshmq_node.statemachine.queues.declaration import ClientDeclaration
from meshmq_node.statemachine.settings import QueueChanges


class Base(Struct, array_like=True, forbid_unknown_fields=True):
    pass


class OnQueue(Base):
    tenant: str
    queue: str
    connection: bytes


class DeclareQueue(OnQueue, tag=150):
    """Creates a queue, unless it exists as declared."""

    user: str
    declaration: ClientDeclaration
    changes: QueueChanges


class InspectQueue(OnQueue, tag=151):
    """A passive declaration, which counts as a use of the queue."""


class PurgeWaiting(OnQueue, tag=152):
    """Deletes the messages that no consumer holds."""


class DeleteDeclared(OnQueue, tag=153):
    if_unused: bool
    if_empty: bool


class Get(OnQueue, tag=154):
    """Hands one message to a consumer, which is on the queue only while it holds some."""

    consumer: int
    client_id: str


class Cancel(Base, tag=155):
    """The consumer is handed nothing more, but may settle what it holds."""

    consumer: int
    epoch: int = 0
    unsent: list[tuple[int, int]] = []  # These go back as if they had never been handed out.


class SetCredit(Base, tag=156):
    consumer: int
    credit: int


class ReleaseQueues(Base, tag=157):
    """A connection has closed, so the queues that belong to it end."""

    connection: bytes


class KeepQueues(Base, tag=158):
    """A connection is still open, although its node was presumed lost."""

    connection: bytes


DeclaredCommand = (
    DeclareQueue
    | InspectQueue
    | PurgeWaiting
    | DeleteDeclared
    | Get
    | Cancel
    | SetCredit
    | ReleaseQueues
    | KeepQueues
)
