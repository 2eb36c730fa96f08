"""The part of /api/v1 that is about rules, their parts, and the catalogue."""

from meshmq import topics
from node.admin import documents, paging, rule_checks, rule_shapes, shapes
from node.admin.calls import Call, Route
from node.admin.parameters import DISCARD_LIMIT, Parameter
from node.admin.rule_catalogue import catalogue
from node.admin.rule_drafts import draft_plan
from node.admin.rule_trials import Sample, try_out
from node.admin.rules import RuleManagement
from node.admin.service import Document, Management
from node.broker.rules.parts import SHAPES, Kind
from node.gateway import Gateway
from node.rules.plans import Plan

_SEARCH = Parameter("search", "Words, each of which an entry must hold.")
_MATCHING = Parameter("matching", "Of the topics, only those that this subscription matches.")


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
            drafts = sample.rule, sample.levels, sample.receiver
            plan = draft_plan(gateway, rules, call.login, name, *drafts)
        else:
            rules.find(call.tenant, "rule", name)
            plan = Plan.of(management.find_tenant(call.tenant), name)
        return try_out(gateway, plan, sample, call.login.user)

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
    lossy = (DISCARD_LIMIT,) if kind == "rule" else ()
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
        Route("DELETE", path, delete, f"Delete a {noun}", None, lossy, rule_shapes.Deleted),
    ]
