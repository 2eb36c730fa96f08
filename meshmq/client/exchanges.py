"""The handle for an exchange and its bindings: /api/v1, over the client's connection."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from meshmq.client.encoding import as_json, utf8
from meshmq.client.session import Document, GetSession
from meshmq.envelope import PropertyValue
from meshmq.errors import invalid
from meshmq.properties import shown_value


class Exchange:
    """A handle for managing one exchange, which need not exist yet. Get one from `Client.exchange`.

    Each call may raise Refused, or OutcomeUnknown if the connection is lost during a change.
    """

    def __init__(self, get_session: GetSession, name: str) -> None:
        self.name = name
        self._get_session = get_session
        self._quoted = quote(utf8(name, "exchange-name"), safe="")
        if not name:
            message = "The default exchange has no settings and no bindings."
            raise invalid("exchange-name", message, "Publish to `queue_topic(name)` instead.")

    async def create(self, /, **settings: Any) -> Document:
        """Create it, or replace its settings, such as `type="topic"`. Its bindings stay."""
        return await self._call("PUT", "", settings)

    async def update(self, /, **settings: Any) -> Document:
        """Change these settings, keep the others, and return the same document as `describe`."""
        return await self._call("PATCH", "", settings)

    async def describe(self) -> Document:
        """Return its settings, as the management API shows them. Raises NotFound."""
        return await self._call("GET")

    async def delete(self, *, if_unused: bool = False) -> None:
        """Delete it with its bindings or, with `if_unused`, only if none leads from it."""
        await self._call("DELETE", "?if_unused=true" if if_unused else "")

    async def bind(
        self,
        *,
        queue: str | None = None,
        exchange: str | None = None,
        key: str = "",
        arguments: Mapping[str, PropertyValue] | None = None,
    ) -> bool:
        """Add a binding to a `queue`, or to another `exchange`. Returns whether it is new."""
        return await self._change("/bind", arguments, queue=queue, exchange=exchange, key=key)

    async def unbind(
        self,
        *,
        queue: str | None = None,
        exchange: str | None = None,
        key: str = "",
        arguments: Mapping[str, PropertyValue] | None = None,
    ) -> bool:
        """Remove the binding with just this key and these arguments. Returns whether it existed."""
        return await self._change("/unbind", arguments, queue=queue, exchange=exchange, key=key)

    async def bindings(self) -> list[Document]:
        """Describe each binding that leads from it."""
        answer = await self._get_session().manage("GET", f"bindings?source={self._quoted}")
        return list(answer["bindings"])

    async def _change(
        self, path: str, arguments: Mapping[str, PropertyValue] | None, **rest: str | None
    ) -> bool:
        shown = {name: shown_value(value) for name, value in (arguments or {}).items()}
        return bool((await self._call("POST", path, {"arguments": shown, **rest}))["changed"])

    async def _call(self, method: str, path: str = "", body: Document | None = None) -> Document:
        encoded = b"" if body is None else as_json(body, "setting")
        return await self._get_session().manage(method, f"exchanges/{self._quoted}{path}", encoded)
