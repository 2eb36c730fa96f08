"""The part of /api/v1 that is about rules, their parts, and the catalogue."""

import base64
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from mesh.policy import TopicList
from meshmq import envelope, topics
from meshmq.envelope import Header, Stamp
from meshmq.templates.events import Event
from node.admin import documents, paging, rule_checks, rule_secrets, rule_shapes, shapes
from node.admin.calls import Call, Route
from node.admin.parameters import Parameter
from node.admin.rule_catalogue import catalogue
from node.admin.rule_drafts import draft_plan
from node.admin.rules import RuleManagement
from node.admin.service import Document, Management
from node.broker.rules.parts import SHAPES, Kind
from node.gateway import Gateway
from node.rules.plans import Plan

_SEARCH = Parameter("search", "Words, each of which an entry must hold.")
_MATCHING = Parameter("matching", "Of the topics, only those that this subscription matches.")


class Sample(Struct, frozen=True):
    topic: str | None = None  # None: the rule's first subscription, as it is written.
    body: Any = UNSET  # Any JSON.
    body_base64: str = ""  # In place of that, the bytes as they would be published.
    properties: dict[str, str | int | float | bool | None] = {}
    key: str | None = None
    content_type: str | None = None
    record: Any = UNSET  # What a lookup would answer.
    rule: dict[str, Any] | None = None  # Settings to try in place of the saved rule's.
    levels: list[Any] | None = None  # With those, a topic template to try likewise.
    receiver: dict[str, Any] | None = None  # Or a receiver.


def routes(management: Management, gateway: Gateway) -> list[Route]:
    rules = RuleManagement(management, gateway)

    async def search(call: Call) -> Document:
        limit = paging.LIMIT.number(call.query) or paging.LIMIT_DEFAULT
        words = _SEARCH.text(call.query) or ""
        if matching := _MATCHING.text(call.query):
            topics.check_subscription(matching)
        return await catalogue(management, gateway, call.tenant, words, limit, matching)

    async def test(call: Call) -> Document:
        rule_checks.check_name("rule", name := call.names[0])
        sample = documents.parse(call.body, Sample)
        await management.catch_up()
        if sample.rule is not None:
            plan = draft_plan(rules, call.login, name, sample.rule, sample.levels, sample.receiver)
        else:
            rules.find(call.tenant, "rule", name)
            plan = Plan.of(management.find_tenant(call.tenant), name)
        return _try_out(gateway, plan, sample, call.login.user)

    return [
        *(route for kind in SHAPES for route in _part_routes(rules, kind)),
        Route(
            "POST",
            "rules/*/test",
            test,
            "Show what a rule makes of a sample",
            Sample,
            returns=rule_shapes.Trial,
        ),
        Route(
            "GET",
            "catalogue",
            search,
            "Search the events",
            parameters=(_SEARCH, _MATCHING, paging.LIMIT),
            returns=rule_shapes.Catalogue,
        ),
    ]


def _part_routes(rules: RuleManagement, kind: Kind) -> list[Route]:
    async def every(call: Call) -> Document:
        return await rules.parts(call.tenant, kind, paging.Page.of(call.query))

    async def one(call: Call) -> Document:
        return await rules.part(call.tenant, kind, call.names[0])

    async def put(call: Call) -> Document:
        settings, is_whole = documents.load(call.body), call.method == "PUT"
        return await rules.put(call.login, kind, call.names[0], settings, replace=is_whole)

    async def delete(call: Call) -> Document:
        return await rules.delete(call.tenant, kind, call.names[0])

    noun, path = "declared event" if kind == "event" else kind.replace("-", " "), f"{kind}s/*"
    settings, part = shapes.untagged(SHAPES[kind]), rule_shapes.PARTS[kind]
    page = shapes.listing(f"{kind.replace('-', '_')}s", part)
    return [
        Route(
            "GET",
            f"{kind}s",
            every,
            f"List the {noun}s",
            parameters=paging.PARAMETERS,
            returns=page,
        ),
        Route("GET", path, one, f"Show a {noun}", returns=part),
        Route("PUT", path, put, f"Make or replace a {noun}", settings, returns=part),
        Route("PATCH", path, put, f"Change some settings of a {noun}", settings, returns=part),
        Route("DELETE", path, delete, f"Delete a {noun}", returns=rule_shapes.Deleted),
    ]


def _try_out(gateway: Gateway, plan: Plan, sample: Sample, user: str) -> Document:
    from node.rules import trial
    from node.rules.pipeline import Pipeline

    core, rights = gateway.core, gateway.access.rights(plan.login(gateway))
    queue = core.state.find_queue(plan.tenant, plan.queue)
    subscriptions = plan.rule.subscriptions or (queue.settings.subscriptions if queue else ())
    wanted = [each for each in subscriptions if each[0] != "!"]
    topic = sample.topic or topics.pattern_of(next(iter(wanted), topics.queue_topic(plan.queue)))
    header = Header(tuple(sample.properties.items()), sample.key, content_type=sample.content_type)
    packed = envelope.pack(
        topics.encode_topic(topic), envelope.encode_header(header), _body(sample)
    )
    route = core.state.tenants[plan.tenant].routes[topic.encode()]
    first = {"step": "subscriptions", "topic": topic, "passed": queue in route.queues}
    if sample.rule is not None and plan.rule.subscriptions:
        first["passed"] = TopicList(plan.rule.subscriptions).attracts(topic)
    if sample.topic and not first["passed"]:
        return {"outcome": "dropped", "steps": [first]}
    # It runs on the parts as an answer shows them, so that no step can show a secret.
    hidden = (
        part and msgspec.convert(rule_secrets.hide(rule_secrets.plain(part)), type(part))
        for part in (plan.rule, plan.template, plan.receiver, plan.source)
    )
    plan = Plan._make((plan.tenant, plan.name, *hidden))
    event = Event(Stamp("sample", 1, 0, core.state.now_ms, user, "rule-test"), 0, packed)
    record = None if sample.record is UNSET else msgspec.json.encode(sample.record)
    pipeline = Pipeline(plan, core.me.site, gateway.body_bytes_max)
    result = trial.run(plan, pipeline, rights, event, record)
    return result | {"steps": [first | {"passed": True}, *result["steps"]]}


def _body(sample: Sample) -> bytes:
    if sample.body is not UNSET:
        return msgspec.json.encode(sample.body)
    try:
        return base64.b64decode(sample.body_base64, validate=True)
    except ValueError:
        raise documents.BadSetting("body_base64", "The body_base64 is not base64.", "") from None
