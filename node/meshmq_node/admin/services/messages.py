"""Browsing, deleting, copying and moving a queue's messages. Methods raise MeshMQError."""

import asyncio
from collections import ChainMap
from itertools import islice
from math import inf
from typing import Any

from meshmq import topics
from meshmq.errors import MeshMQError, Problem, quoted
from meshmq.wire import DeadLetter
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.queues import QueueManagement, refuse_read_only
from meshmq_node.delivery.scanning import browsing, message_json
from meshmq_node.delivery.scanning.browsing import Moving, Query
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.access.rights import EVERYTHING
from meshmq_node.statemachine.effects import Moved
from meshmq_node.statemachine.history.search import parse_id
from meshmq_node.statemachine.queues.backlog import Backlog
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.sites.remote_queues import only_at_home

_SENDING_BACK_S_MAX = 5.0
_COPIES_NAMED_MAX = 10
_HELD_BY_REPLAY = Problem(
    "queue-in-use",
    "A replay has set the message aside, and has yet to bring it back. It was not deleted.",
    "Try again when the replay has reached it, or cancel the replay, which dead-letters it.",
)


class MessageManagement:
    def __init__(self, management: Management, queues: QueueManagement, gateway: Gateway) -> None:
        self._management = management
        self._queues = queues
        self._gateway = gateway
        self._status = management.status
        self._reader = management.reader

    async def browse(
        self, tenant: str, name: str, query: Query, body_bytes: int | None
    ) -> Document:
        await self._management.catch_up()
        return await self.page(tenant, *self._readable(tenant, name), query, body_bytes)

    async def page(
        self,
        tenant: str,
        backlog: Backlog,
        queue: Queue | None,
        query: Query,
        body_bytes: int | None,
    ) -> Document:
        page = await self._management.read(self._gateway.queues.page(tenant, backlog, queue, query))
        return {
            "messages": [message_json.message(each, body_bytes) for each in page.messages],
            "next_cursor": None if page.next_cursor is None else str(page.next_cursor),
        }

    async def message(self, tenant: str, name: str, message_id: str) -> Document:
        await self._management.catch_up()
        backlog, queue = self._readable(tenant, name)
        sequence = await self._locate(backlog, name, message_id)
        job = self._gateway.queues.page(tenant, backlog, queue, Query(sequence, 1))
        for seen in (await self._management.read(job)).messages:
            if seen.sequence == sequence:
                return message_json.message(seen, None)
        raise MeshMQError(problems.message_not_found(name, message_id))

    async def delete(self, tenant: str, name: str, message_id: str) -> Document:
        queue = await self._changeable(tenant, name)
        try:
            sequence = await self._locate_one(queue.backlog, name, message_id)
        except MeshMQError as error:
            if error.code != "message-not-found" or queue.displaced is None:
                raise
            await self._locate(queue.displaced.backlog, name, message_id)
            raise MeshMQError(_HELD_BY_REPLAY) from None
        if not await self._management.commit(commands.Remove(tenant, name, queue.id, sequence)):
            raise MeshMQError(problems.message_not_found(name, message_id))
        return {"id": message_json.split_ref(message_id)[0], "deleted_messages": 1}

    async def move(
        self, tenant: str, name: str, message_id: str, target: str | None, *, is_copy: bool = False
    ) -> Document:
        """Move or copy a message. With no target, a dead letter goes back to its original queue."""
        if target is not None:
            topics.check_queue_name(target)
            refuse_read_only(target)
            if kind_of(target) is QueueKind.TOPIC_ENDPOINT:
                raise MeshMQError(problems.not_for_endpoints("published to by name"))
        queue = await self._changeable(tenant, name)
        if is_copy and (node := self._status.full_disk) is not None:
            raise MeshMQError(problems.left_in_place(problems.disk_full(node)))
        locate = self._locate if is_copy else self._locate_one
        sequence = await locate(queue.backlog, name, message_id)
        job = browsing.to_move(self._reader, queue.backlog, sequence)
        if (found := await self._management.read(job)) is None:
            raise MeshMQError(problems.message_not_found(name, message_id))
        moving, origin = found
        if not (target := target or origin):
            message = f"Message {quoted(message_id)} did not come from a queue of this site."
            raise MeshMQError(Problem("invalid-send-back", message, "Move it to a queue by name."))
        moved = await self._move(queue, target, [moving], is_copy)
        if not moved.count:
            problem = moved.problem or problems.message_not_found(name, message_id)
            raise MeshMQError(self._gateway.publishers.explain(problem, tenant, EVERYTHING))
        return {"id": message_json.split_ref(message_id)[0], "to": target}

    async def send_back(
        self, tenant: str, name: str, origin: str | None, dry_run: bool
    ) -> Document:
        """Send dead letters back to their original queues.

        Messages that become dead letters again during the request stay. Once a queue refuses a
        message, its remaining dead letters stay too.
        """
        queue, reader = await self._changeable(tenant, name), self._reader
        sites = (each.name for each in self._status.state.sites.values() if each.is_known)
        outboxes = dict.fromkeys(QueueKind.OUTBOX.queue_name(each) for each in sites)
        queues = ChainMap[str, Any](self._management.find_tenant(tenant).queues, outboxes)
        refusals: dict[str, Problem] = {}

        def wants(source: str) -> bool:
            return origin in (None, source) and source in queues and source not in refusals

        async def count() -> dict[str, int]:
            return await self._management.read(browsing.count_origins(reader, queue.backlog))

        if origin is not None and origin not in queues and origin not in await count():
            raise MeshMQError(problems.queue_not_found(origin))
        sent, cursor, end = 0, None if dry_run else 0, queue.backlog.end
        now, deadline = asyncio.get_running_loop().time, inf
        started_at = now()
        while cursor is not None and now() < deadline:
            job = browsing.dead_letters(reader, queue.backlog, cursor, end, wants)
            by_origin, cursor = await self._management.read(job)
            for source, messages in by_origin.items():
                moved = await self._move(queue, source, messages, is_copy=False)
                sent += moved.count
                if moved.problem is not None:
                    refusals[source] = moved.problem
            # Every request first scans past the dead letters that stay. It then works for at least
            # as long as that scan took, so that scanning does not outweigh progress.
            if sent and deadline == inf:
                deadline = now() + max(_SENDING_BACK_S_MAX, now() - started_at)
        # Counting reads the whole queue, so only the last request of a series does it.
        counts = await count() if cursor is None else {}
        if dry_run:
            sent = sum(number for source, number in counts.items() if wants(source))
        gone = [each for each in counts if each and each not in queues and origin in (None, each)]
        problem = next(iter([*refusals.values(), *map(problems.origin_gone, gone)]), None)
        return {
            "sent_back": sent,
            "left": queue.backlog.count - (sent if dry_run else 0),
            "problem": problem and str(problem),
            "more": cursor is not None,
            "dry_run": dry_run,
        }

    async def _move(
        self, queue: Queue, target: str, messages: list[Moving], is_copy: bool
    ) -> Moved:
        command = commands.Move(queue.tenant, queue.name, queue.id, target, is_copy, messages)
        result = await self._management.commit(command)
        return result if isinstance(result, Moved) else Moved(0, None)

    async def _locate(self, backlog: Backlog, name: str, id_or_ref: str) -> int:
        message_id, named = message_json.split_ref(id_or_ref)
        reader, wanted = self._reader, parse_id(message_id)
        if named is None:
            job = browsing.find(reader, self._status.state, backlog, wanted)
        else:
            job = browsing.find_at(reader, backlog, wanted, named)
        if (sequence := await self._management.read(job)) < 0:
            raise MeshMQError(problems.message_not_found(name, id_or_ref))
        return sequence

    async def _locate_one(self, backlog: Backlog, name: str, id_or_ref: str) -> int:
        """Like `_locate`, but refuse an id that several different dead letters share.

        A deletion or a move must not guess which one is meant.
        """
        sequence = await self._locate(backlog, name, id_or_ref)
        if message_json.split_ref(id_or_ref)[1] is not None:
            return sequence
        job = browsing.dead_copies(self._reader, backlog, sequence)
        if len(copies := await self._management.read(job)) > 1:
            listed = [
                f"{message_json.ref(id_or_ref, at)} ({_history_of(letter)})"
                for letter, at in islice(copies.items(), _COPIES_NAMED_MAX)
            ]
            raise MeshMQError(problems.ambiguous_message(name, id_or_ref, listed))
        return sequence

    def _readable(self, tenant: str, name: str) -> tuple[Backlog, Queue | None]:
        if outbox := self._queues.find_outbox(tenant, name):
            return outbox.backlog, None
        queue = self._queues.find(tenant, name)
        if not queue.kind.is_browsable:
            raise MeshMQError(problems.not_for_endpoints("browsed"))
        if problem := only_at_home(queue, "browsed"):
            raise MeshMQError(problem)
        return queue.backlog, queue

    async def _changeable(self, tenant: str, name: str) -> Queue:
        refuse_read_only(name)
        await self._management.catch_up()
        self._readable(tenant, name)
        return self._queues.find(tenant, name)


def _history_of(letter: DeadLetter | None) -> str:
    if letter is None:
        return "no dead letter"
    return f"{letter.reason} in {quoted(letter.queue)}" if letter.queue else letter.reason
