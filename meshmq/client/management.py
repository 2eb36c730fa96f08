"""Handles for queues, topic endpoints and the replay log: /api/v1, over the client's connection."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Literal
from urllib.parse import quote, urlencode

from meshmq import topics, units
from meshmq.client.encoding import Time, as_json, check_id, check_selector, time_ms, utf8
from meshmq.client.session import Document, GetSession
from meshmq.client.stored_message import StoredMessage
from meshmq.envelope import BODY_BYTES_CEILING
from meshmq.errors import Problem, error_for, invalid

End = Literal["delivery", "publishing"]
State = Literal["ready", "in-flight", "scheduled", "retrying", "blocked"]


class Handle:
    """A reference to something that need not exist yet.

    Each call may raise Refused, or OutcomeUnknown if the connection is lost during a change.
    """

    def __init__(self, get_session: GetSession, path: str) -> None:
        self._get_session = get_session
        self._path = path

    async def create(self, /, **settings: Any) -> Document:
        """Create it, or replace its settings: those left out return to their defaults.

        The settings are the fields of the management API, such as `max_bytes="400MB"`. Returns the
        same document as `describe`.
        """
        return await self._call("PUT", "", settings)

    async def describe(self) -> Document:
        """Return its settings and its state, as the management API shows them. Raises NotFound."""
        return await self._call("GET")

    async def delete(self) -> int:
        """Delete it, and return how many messages went with it."""
        return int((await self._call("DELETE"))["deleted_messages"])

    async def _call(self, method: str, path: str = "", body: Document | None = None) -> Document:
        encoded = b"" if body is None else as_json(body, "setting")
        return await self._get_session().manage(method, self._path + path, encoded)

    async def _browse(
        self, selector: str | None, body_bytes: int | None, state: str | None = None
    ) -> AsyncIterator[StoredMessage]:
        query: Document = {"body_bytes": BODY_BYTES_CEILING if body_bytes is None else body_bytes}
        if selector is not None:
            check_selector(selector)
            query["selector"] = selector
        if state is not None:
            query["state"] = utf8(state, "setting")
        while True:
            page = await self._call("GET", f"/messages?{urlencode(query, quote_via=quote)}")
            for document in page["messages"]:
                yield StoredMessage._from(document)
            if page["next_cursor"] is None:
                return
            query["cursor"] = page["next_cursor"]


class Consumable(Handle):
    """What queues and topic endpoints have in common."""

    def __init__(self, get_session: GetSession, collection: str, name: str) -> None:
        super().__init__(get_session, f"{collection}/{quote(name, safe='')}")
        self.name = name

    async def update(self, /, **settings: Any) -> Document:
        """Change these settings, keep the others, and return the same document as `describe`."""
        return await self._call("PATCH", "", settings)

    async def pause(self, end: End = "delivery") -> None:
        """Hold messages back from consumers or, with "publishing", refuse publishers."""
        await self.update(**{_pause_setting(end): True})

    async def resume(self, end: End = "delivery") -> None:
        """Undo `pause` for "delivery" or for "publishing"."""
        await self.update(**{_pause_setting(end): False})

    async def purge(self) -> int:
        """Delete all its messages, and return how many there were."""
        return int((await self._call("DELETE", "/messages"))["deleted_messages"])

    async def replay(
        self,
        *,
        from_time: Time | None = None,
        after_id: str | None = None,
        until_time: Time | None = None,
        keep_existing: bool = False,
        dry_run: bool = False,
    ) -> Document:
        """Empty the queue, unless `keep_existing`, and start to fill it from the replay log.

        The replay starts at `from_time`, after the message `after_id`, or by default at the oldest
        logged message. `until_time` sets its end. `describe` shows its progress.

        Messages in the queue that the log will not bring back are dead-lettered, and counted as
        `dead_lettered_messages`. A dry run changes nothing, and also counts the `messages` that it
        would replay.
        """
        body = {
            "from_time": _time(from_time, "from_time"),
            "after_id": after_id,
            "until_time": _time(until_time, "until_time"),
            "keep_existing": keep_existing,
            "dry_run": dry_run,
        }
        given = {name: value for name, value in body.items() if value is not None}
        return await self._call("POST", "/replay", given)

    async def cancel_replay(self) -> None:
        """Stop the replay, and remove the replayed messages that were not yet delivered.

        Those that the queue held before the replay are dead-lettered.
        """
        await self._call("DELETE", "/replay")


class TopicEndpoint(Consumable):
    """A queue with one `subscription`, which its consumer may choose."""

    def __init__(self, get_session: GetSession, name: str) -> None:
        topics.check_queue_name(name)
        super().__init__(get_session, "topic-endpoints", name)


class Queue(Consumable):
    """A handle for managing one queue. Get one from `Client.queue`."""

    def __init__(self, get_session: GetSession, name: str) -> None:
        topics.check_queue_name(name)
        super().__init__(get_session, "queues", name)

    def browse(
        self,
        *,
        selector: str | None = None,
        state: State | None = None,
        body_bytes: int | None = None,
    ) -> AsyncIterator[StoredMessage]:
        """Iterate over the queue's messages without consuming them.

        `selector` and `state` filter the messages. `body_bytes` cuts their bodies short.
        """
        return self._browse(selector, body_bytes, state)

    async def bindings(self) -> list[Document]:
        """Describe each binding that leads to it from an exchange."""
        target = f"bindings?queue={quote(self.name, safe='')}"
        return list((await self._get_session().manage("GET", target))["bindings"])

    async def get_message(self, message_id: str) -> StoredMessage:
        """Return one message without consuming it. Raises NotFound.

        Here and in the other calls on one message, `message_id` may also be a browsed message's
        `ref`.
        """
        path = f"{_message(message_id)}?body_bytes={BODY_BYTES_CEILING}"
        return StoredMessage._from(await self._call("GET", path))

    async def delete_message(self, message_id: str) -> None:
        """Delete one message, or cancel a scheduled one. Raises NotFound."""
        await self._call("DELETE", _message(message_id))

    async def copy_message(self, message_id: str, to: str) -> None:
        """Put a copy of one message in the queue named `to`. Raises NotFound."""
        await self._call("POST", f"{_message(message_id)}/copy", {"to": to})

    async def move_message(self, message_id: str, to: str) -> None:
        """Move one message to the queue named `to`. Raises NotFound."""
        await self._call("POST", f"{_message(message_id)}/move", {"to": to})

    async def move_all(
        self, to: str, *, on_progress: Callable[[int, int], object] | None = None
    ) -> int:
        """Move what the queue or outbox holds now to the end of the queue `to`, in order.

        Returns how many moved. Messages that consumers hold stay with them. `on_progress` gets the
        numbers moved and left, about once a second. Raises Refused if `to` fills. After any error,
        each message is in one queue or the other, and another call moves the rest.
        """
        moved: int = 0
        body = {"to": to}
        while True:
            answer = await self._call("POST", "/move", body)
            moved, body["cursor"] = moved + int(answer["moved"]), answer["cursor"]
            if on_progress is not None:
                on_progress(moved, answer["left"])
            if answer["problem"] is not None:
                raise error_for(Problem(**answer["problem"]))
            if not answer["more"]:
                return moved

    async def send_back(self, message_id: str) -> str:
        """Move a dead letter to the queue that it came from, and return that queue's name."""
        return str((await self._call("POST", f"{_message(message_id)}/send-back", {}))["to"])

    async def send_back_all(self, *, origin: str | None = None, dry_run: bool = False) -> Document:
        """Move every dead letter, or those from the queue `origin`, back to where it came from.

        Returns a dict with the numbers `sent_back` and `left`, and any `problem` that kept some
        from going. A dry run changes nothing.
        """
        body = {"origin": origin, "dry_run": dry_run}
        answer = await self._call("POST", "/send-back", body)
        sent_back, at_first = answer["sent_back"], answer["sent_back"] + answer["left"]
        # Without the bound, a consumer that rejects them all again would keep this going.
        while answer["more"] and sent_back < at_first:
            answer = await self._call("POST", "/send-back", body)
            sent_back += answer["sent_back"]
        return {"sent_back": sent_back, "left": answer["left"], "problem": answer["problem"]}


class ReplayLog(Handle):
    """The tenant's log of past messages."""

    def __init__(self, get_session: GetSession) -> None:
        super().__init__(get_session, "replay-log")

    def browse(
        self, *, selector: str | None = None, body_bytes: int | None = None
    ) -> AsyncIterator[StoredMessage]:
        """Go through the logged messages, oldest first. `body_bytes` cuts their bodies short."""
        return self._browse(selector, body_bytes)

    async def trim(self, before_time: Time | None, *, dry_run: bool = False) -> int:
        """Delete the messages from before a time or, with None, all, and return how many.

        A dry run only counts them.
        """
        body = {"before_time": _time(before_time, "before_time"), "dry_run": dry_run}
        return int((await self._call("POST", "/trim", body))["deleted_messages"])


def _message(message_id: str) -> str:
    check_id(message_id)  # An empty id would make the path name all of the messages.
    return f"/messages/{quote(message_id, safe='')}"


def _pause_setting(end: End) -> str:
    if end not in ("delivery", "publishing"):
        raise invalid("setting", 'The end that pauses must be "delivery" or "publishing".')
    return f"{end}_paused"


def _time(time: Time | None, name: str) -> str | None:
    found = time_ms(time, name)
    return None if found is None else units.format_time(found)
