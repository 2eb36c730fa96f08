"""Asks every site what became of a message, and answers when another site asks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from consensus.disk import Worker
from mesh.frames import Letter, Subject
from mesh.router import Router
from meshmq import wire
from node.broker.backlog import ORDINAL_BITS
from node.broker.history_page import Page
from node.broker.state import State
from node.tracing import search
from node.tracing.search import Fate, MessageId

_SEARCHES_MAX = 32


class Findings(Struct):
    fates: list[Fate]
    since_ms: int | None  # How far back the site's history goes.


class Question(Struct, array_like=True, tag=1):
    token: tuple[int, int]
    node: str
    tenant: str
    incarnation: str
    position: Annotated[int, Meta(ge=0)]


class Answer(Struct, array_like=True, tag=2):
    token: tuple[int, int]
    findings: Findings


_decoder: msgspec.msgpack.Decoder[Question | Answer] = msgspec.msgpack.Decoder(Question | Answer)


@dataclass(slots=True)
class Inquiry:
    question: Question
    findings: dict[str, Findings] = field(default_factory=dict)  # By site, as they answer.


class Tracer:
    def __init__(self, state: Callable[[], State], router: Router, worker: Worker) -> None:
        self._state = state
        self._router = router
        self._worker = worker
        self._numbers = count(1)
        self._inquiries: dict[tuple[int, int], Inquiry] = {}
        self._searches: set[tuple[str, tuple[int, int]]] = set()

    def open(self, tenant: str, wanted: MessageId) -> Inquiry:
        """Call `ask` until enough have answered, and then `close`."""
        own = self._router.atlas.own
        token = own.version[0], next(self._numbers)  # With the boot, as an answer may come late.
        self._inquiries[token] = Inquiry(Question(token, own.node, tenant, *wanted))
        return self._inquiries[token]

    def ask(self, inquiry: Inquiry) -> None:
        """Put the question to the sites that have not answered. Letters may be lost."""
        atlas, payload = self._router.atlas, msgspec.msgpack.encode(inquiry.question)
        if (site := atlas.own.site) not in inquiry.findings:
            self._search(inquiry.question, lambda found: inquiry.findings.update({site: found}))
        for other in atlas.routes.sites:
            if other not in inquiry.findings:
                self._router.post(other, Subject.TRACING, payload, urgent=True)

    def close(self, inquiry: Inquiry) -> None:
        del self._inquiries[inquiry.question.token]

    def receive(self, letter: Letter) -> None:
        """Raises InvalidInput."""
        site, content = letter.origin.site, wire.decode(_decoder, letter.payload)
        if isinstance(content, Answer):
            if (inquiry := self._inquiries.get(content.token)) is not None:
                inquiry.findings[site] = content.findings
            return

        def answer(findings: Findings) -> None:
            payload = msgspec.msgpack.encode(Answer(content.token, findings))
            self._router.post(site, Subject.TRACING, payload, urgent=True, node=content.node)

        self._search(content, answer)

    def _search(self, question: Question, done: Callable[[Findings], None]) -> None:
        key, state = (question.node, question.token), self._state()
        if key in self._searches or len(self._searches) >= _SEARCHES_MAX:
            return
        self._searches.add(key)
        wanted = MessageId(question.incarnation, question.position)
        is_native = state.gave_id(wanted.incarnation, wanted.position >> ORDINAL_BITS)
        pages, open_page = state.history.capture()
        tenant = state.tenants.get(question.tenant)
        first_index = tenant.first_index if tenant else 0

        def find() -> Findings:
            pages.append(Page.pack(*open_page))
            fates = search.fates(
                pages, question.tenant, wanted, is_native=is_native, first_index=first_index
            )
            return Findings(fates, pages[0].summary.since_ms or None)

        def found(findings: Findings) -> None:
            self._searches.remove(key)
            done(findings)

        self._worker.submit(find, found)
