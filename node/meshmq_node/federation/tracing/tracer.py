"""Asks sites what became of a message, or what their queues select, and answers when they ask."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from meshmq import wire
from meshmq_consensus.disk import BackgroundWorker
from meshmq_mesh.frames import SiteToSite, Subject
from meshmq_mesh.router import Router
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.federation.paths import why_held_up
from meshmq_node.federation.tracing import conditions
from meshmq_node.federation.tracing.conditions import QUEUES_MAX, Condition
from meshmq_node.statemachine.history import search
from meshmq_node.statemachine.history.history_page import Page
from meshmq_node.statemachine.history.search import Exclusion, Fate, MessageId
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.state import State

_SEARCHES_MAX = 32


class SiteTrace(Struct):
    """One site's answer to a question."""

    fates: list[Fate]
    since_ms: int | None  # How far back the site's history goes.
    exclusions: list[Exclusion] = []
    conditions: dict[str, list[Condition]] = {}  # For the queues that were asked about.
    # By outbox name: why an outbox that holds the message cannot send.
    held_up: dict[str, str] = {}


class Question(Struct, array_like=True, tag=1):
    token: tuple[int, int]
    node: str
    tenant: str
    incarnation: str
    position: Annotated[int, Meta(ge=0)]
    # If set, the question is about these queues and not about a message. A question never carries
    # the topic, because an export list may bar that from a site on the way.
    queues: Annotated[list[str], Meta(max_length=QUEUES_MAX)] = []


class Answer(Struct, array_like=True, tag=2):
    token: tuple[int, int]
    findings: SiteTrace


_decoder: msgspec.msgpack.Decoder[Question | Answer] = msgspec.msgpack.Decoder(Question | Answer)


@dataclass(slots=True)
class TraceQuery:
    question: Question
    sites: Collection[str] | None  # The sites to ask, or None for all.
    findings: dict[str, SiteTrace] = field(default_factory=dict)  # By site, as they answer.


class Tracer:
    def __init__(
        self,
        state: Callable[[], State],
        router: Router,
        reader: MessageReader,
        worker: BackgroundWorker,
    ) -> None:
        self._state = state
        self._reader = reader
        self._router = router
        self._worker = worker
        self._numbers = count(1)
        self._queries: dict[tuple[int, int], TraceQuery] = {}
        self._searches: set[tuple[str, tuple[int, int]]] = set()

    def open(self, tenant: str, wanted: MessageId) -> TraceQuery:
        """Start tracing a message. Call `ask` until enough sites have answered, then `close`."""
        return self._open(tenant, wanted, [], None)

    def open_about_queues(self, tenant: str, queues: list[tuple[str, str]]) -> TraceQuery:
        """Like `open`, but asks for the conditions of queues, each given as a site and a name."""
        names = sorted({name for _, name in queues})
        return self._open(tenant, MessageId("", 0), names, {site for site, _ in queues})

    def _open(
        self, tenant: str, wanted: MessageId, queues: list[str], sites: Collection[str] | None
    ) -> TraceQuery:
        own = self._router.link_state.own
        # The token includes the node's start count, because an answer may arrive after a restart.
        token = own.version[0], next(self._numbers)
        self._queries[token] = TraceQuery(Question(token, own.node, tenant, *wanted, queues), sites)
        return self._queries[token]

    def awaited(self, query: TraceQuery) -> list[str]:
        """The sites that can be reached, and have yet to answer."""
        link_state, wanted = self._router.link_state, query.sites
        return [
            site
            for site in (link_state.own.site, *link_state.routes.sites)
            if site not in query.findings and (wanted is None or site in wanted)
        ]

    def ask(self, query: TraceQuery) -> None:
        """Send the question to the sites that have not answered. Repeat it: frames get lost."""
        own, payload = self._router.link_state.own.site, msgspec.msgpack.encode(query.question)
        for site in self.awaited(query):
            if site == own:
                self._search(query.question, lambda found: query.findings.update({own: found}))
            else:
                self._router.send_to_site(site, Subject.TRACING, payload, urgent=True)

    def close(self, query: TraceQuery) -> None:
        del self._queries[query.question.token]

    def receive(self, frame: SiteToSite) -> None:
        """Raises InvalidInput."""
        site, content = frame.origin.site, wire.decode(_decoder, frame.payload)
        if isinstance(content, Answer):
            if (query := self._queries.get(content.token)) is not None:
                query.findings[site] = content.findings
            return

        def answer(findings: SiteTrace) -> None:
            payload = msgspec.msgpack.encode(Answer(content.token, findings))
            self._router.send_to_site(
                site, Subject.TRACING, payload, urgent=True, node=content.node
            )

        if not content.queues:
            self._search(content, answer)
        else:
            tenant = self._state().tenants.get(content.tenant)
            answerable = conditions.for_answer(tenant, content.queues) if tenant else {}
            answer(SiteTrace([], None, conditions=answerable))

    def _search(self, question: Question, done: Callable[[SiteTrace], None]) -> None:
        key, state = (question.node, question.token), self._state()
        if key in self._searches or len(self._searches) >= _SEARCHES_MAX:
            return
        self._searches.add(key)
        wanted = MessageId(question.incarnation, question.position)
        is_native = state.gave_id(wanted.incarnation, wanted.position >> ORDINAL_BITS)
        pages, open_page = state.history.capture()
        tenant = state.tenants.get(question.tenant)
        first_index = tenant.first_index if tenant else 0

        def find() -> SiteTrace:
            pages.append(Page.pack(*open_page))
            fates, exclusions = search.find(
                pages, question.tenant, wanted, is_native=is_native, first_index=first_index
            )
            return SiteTrace(fates, pages[0].summary.since_ms or None, exclusions)

        def found(findings: SiteTrace) -> None:
            self._searches.remove(key)
            findings.held_up = dict(self._held_up(question.tenant, findings.fates))
            done(findings)

        self._worker.submit(find, found)

    def _held_up(self, tenant: str, fates: list[Fate]) -> Iterator[tuple[str, str]]:
        remote_sites, routes = self._state().remote_sites, self._router.link_state.routes
        waiting = {fate.queue for fate in fates if fate.state == "waiting"}
        for name, site in remote_sites.sites.items():
            outbox_name = QueueKind.OUTBOX.queue_name(name)
            if outbox_name in waiting and tenant in site.outboxes:
                why = why_held_up(
                    name, site.outboxes[tenant], remote_sites.policy, routes, self._reader
                )
                yield from [(outbox_name, why)] if why else ()
