"""The blocking client's transaction."""

import contextlib
from typing import Self, Unpack

from meshmq.client import transaction
from meshmq.client.commit import Receipt
from meshmq.client.encoding import Body, PublishOptions
from meshmq.client.topic_template import TopicTemplate
from meshmq.errors import ClientClosed
from meshmq.sync.runner import Wrapper, blocking
from meshmq.sync.streams import Message


class Transaction(Wrapper[transaction.Transaction]):
    """Messages to publish and to acknowledge, of which all take effect or none does.

    Get one from `Client.transaction`. Leaving its `with` block commits it, and an exception rolls
    it back.
    """

    def __enter__(self) -> Self:
        self._runner.run(self._inner.__aenter__)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self._runner.run(lambda: self._inner.__aexit__(None))
        else:
            with contextlib.suppress(ClientClosed):  # Closing gave the messages back.
                self.rollback()

    @property
    def receipts(self) -> list[Receipt]:
        """Once the transaction is committed, a receipt for each message that it published."""
        return self._inner.receipts

    def publish(
        self,
        topic: str | TopicTemplate,
        body: Body = b"",
        *,
        mandatory: bool = False,
        **options: Unpack[PublishOptions],
    ) -> None:
        """Add a persistent message. The arguments are those of `Client.publish`."""
        self._runner.call(lambda: self._inner.publish(topic, body, mandatory=mandatory, **options))

    def ack(self, message: Message) -> None:
        """Add the acknowledgement of a message that this client received from a queue."""
        inner = message._inner if isinstance(message, Message) else message
        self._runner.call(lambda: self._inner.ack(inner))

    commit = blocking(transaction.Transaction.commit)
    rollback = blocking(transaction.Transaction.rollback)
