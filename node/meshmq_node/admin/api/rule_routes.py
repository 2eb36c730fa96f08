"""The part of /api/v1 that is about rules, their parts, and the catalogue."""

from meshmq import topics
from meshmq_mesh.router import Router
from meshmq_node.admin.api import rule_schemas, schemas
from meshmq_node.admin.api.calls import Call, Route
from meshmq_node.admin.api.parameters import (
    DISCARD_LIMIT,
    LIMIT,
    LIMIT_DEFAULT,
    PAGING,
    Parameter,
    page_of,
)
from meshmq_node.admin.services import request_bodies, rule_checks
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.rule_catalogue import catalogue
from meshmq_node.admin.services.rule_drafts import draft_plan
from meshmq_node.admin.services.rule_dry_runs import Sample, run_sample
from meshmq_node.admin.services.rules import RuleManagement
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.rules.plans import Plan
from meshmq_node.statemachine.rules.parts import SHAPES, Kind

_SEARCH = Parameter("search", "Words, each of which an entry must hold.")
_MATCHING = Parameter("matching", "Of the topics, only those that this subscription matches.")


def routes(management: Management, gateway: Gateway, router: Router) -> list[Route]:
    rules = RuleManagement(management, gateway)

    async def search(call: Call) -> Document:
        limit = LIMIT.number(call.query) or LIMIT_DEFAULT
        words = _SEARCH.text(call.query) or ""
        if matching := _MATCHING.text(call.query):
            topics.check_subscription(matching)
        return await catalogue(management, gateway, router, call.tenant, words, limit, matching)

    async def test(call: Call) -> Document:
        rule_checks.check_name("rule", name := call.names[0])
        sample = request_bodies.parse(call.body, Sample)
        await management.catch_up()
        if sample.rule is not None:
            drafts = sample.rule, sample.levels, sample.receiver
            plan = draft_plan(gateway, rules, call.login, name, *drafts)
        else:
            rules.find(call.tenant, "rule", name)
            plan = Plan.of(management.find_tenant(call.tenant), name)
        return run_sample(gateway, management.status.state, plan, sample, call.login.user)

    return [
        *(route for kind in SHAPES for route in _part_routes(rules, kind)),
        Route(
            "POST",
            "rules/*/test",
            test,
            "Show what a rule makes of a sample",
            Sample,
            returns=rule_schemas.DryRunResult,
        ),
        Route(
            "GET",
            "catalogue",
            search,
            "Search the events",
            parameters=(_SEARCH, _MATCHING, LIMIT),
            returns=rule_schemas.Catalogue,
        ),
    ]


def _part_routes(rules: RuleManagement, kind: Kind) -> list[Route]:
    async def every(call: Call) -> Document:
        return await rules.parts(call.tenant, kind, page_of(call.query))

    async def one(call: Call) -> Document:
        return await rules.part(call.tenant, kind, call.names[0])

    async def put(call: Call) -> Document:
        settings, is_whole = request_bodies.load(call.body), call.method == "PUT"
        return await rules.put(call.login, kind, call.names[0], settings, replace=is_whole)

    async def delete(call: Call) -> Document:
        return await rules.delete(call.tenant, kind, call.names[0])

    noun, path = "declared event" if kind == "event" else kind.replace("-", " "), f"{kind}s/*"
    settings, part = schemas.untagged(SHAPES[kind]), rule_schemas.PARTS[kind]
    lossy = (DISCARD_LIMIT,) if kind == "rule" else ()
    page = schemas.listing(f"{kind.replace('-', '_')}s", part)
    return [
        Route(
            "GET",
            f"{kind}s",
            every,
            f"List the {noun}s",
            parameters=PAGING,
            returns=page,
        ),
        Route("GET", path, one, f"Show a {noun}", returns=part),
        Route("PUT", path, put, f"Make or replace a {noun}", settings, returns=part),
        Route("PATCH", path, put, f"Change some settings of a {noun}", settings, returns=part),
        Route("DELETE", path, delete, f"Delete a {noun}", None, lossy, rule_schemas.Deleted),
    ]
