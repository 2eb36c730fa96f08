"""The event catalogue: declared events and the topics seen, each with its subscribers."""

import asyncio
import re
import unicodedata
from collections import defaultdict
from collections.abc import AsyncIterator

from msgspec.structs import asdict

from meshmq.topics import SubscriptionTree, pattern_of
from meshmq.units import format_time
from meshmq_mesh.fan_out_set import listeners
from meshmq_mesh.router import Router
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.rules.parts import DeclaredEvent
from meshmq_node.statemachine.rules.rule_table import RuleTable
from meshmq_node.statemachine.tenant import Tenant

_NAMED_MAX = 50  # The most queues, rules or topics that one entry lists.
_WORDS_MAX = 20


async def catalogue(
    management: Management,
    gateway: Gateway,
    router: Router,
    tenant: str,
    search: str,
    limit: int,
    matching: str | None = None,
) -> Document:
    """Return the entries that contain every word of `search`."""
    gateway.publishers.topic_statistics.report_soon()
    await management.catch_up()
    # The first catch-up may have overtaken this node's report of the topics that it has seen.
    await management.catch_up()
    holder, words = management.find_tenant(tenant), _folded(search).split()[:_WORDS_MAX]
    rule_table = holder.rule_table.capture()
    declared = {
        name: part
        for name, part in sorted(rule_table.parts["event"].items())
        if isinstance(part, DeclaredEvent)
    }
    found = {
        name: None
        for name, event in declared.items()
        if _has_all(words, name, event.topic, event.description, *event.terms)
    }
    seen_by_event, topics = defaultdict(list), []
    async for topic, names in _seen_topics(rule_table, declared):
        for name in names:
            seen_by_event[name].append(topic)
        if _has_all(words, topic.decode()) or any(name in found for name in names):
            topics.append((topic, names[:_NAMED_MAX]))
    if matching:
        asked: SubscriptionTree[str] = SubscriptionTree()
        asked.add(pattern_of(matching), matching)
        topics = [each for each in topics if asked.match(each[0].decode())]
    entries: Document = {"events": [], "topics": []}
    for name in list(found)[:limit]:
        event, seen = declared[name], seen_by_event[name]
        # A pattern's subscribers are those of the topics seen, and those that match the pattern
        # itself.
        samples = [pattern_of(event.topic), *(each.decode() for each in seen[:_NAMED_MAX])]
        facts = {"name": name, **asdict(event)}
        entries["events"].append(facts | _use(router, holder, rule_table, seen, samples))
        await asyncio.sleep(0)
    for topic, names in topics[:limit]:
        use = _use(router, holder, rule_table, [topic], [topic.decode()])
        entries["topics"].append({"topic": topic.decode(), "events": names} | use)
        await asyncio.sleep(0)
    entries["parts"] = parts = [
        {"kind": kind, "name": name, "description": part.description}
        for kind, named in rule_table.parts.items()
        for name, part in sorted(named.items())
        if kind != "event" and _has_all(words, name, part.description)
    ]
    is_cut = max(len(found), len(topics), len(parts)) > limit
    return entries | {"parts": parts[:limit], "more": is_cut}


async def _seen_topics(
    rule_table: RuleTable, declared: dict[str, DeclaredEvent]
) -> AsyncIterator[tuple[bytes, list[str]]]:
    """Yield the topics seen, busiest first, each with the declared events that match it."""
    tree: SubscriptionTree[str] = SubscriptionTree()
    for name, event in declared.items():
        tree.add(pattern_of(event.topic), name)
    for topic in sorted(rule_table.seen, key=lambda each: (-rule_table.seen[each][0], each)):
        names = sorted(tree.match(topic.decode()))
        yield topic, names
        if names:
            await asyncio.sleep(0)


def _folded(text: str) -> str:
    """Remove case, accents and punctuation, so that `sales order` finds `SalesOrder`."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return re.sub(r"[\W_]+", " ", re.sub("[\u0300-\u036f]", "", letters))


def _has_all(words: list[str], *texts: str) -> bool:
    text = _folded(" ".join(texts)) if words else ""
    return all(word in text for word in words)


def _use(
    router: Router, tenant: Tenant, rule_table: RuleTable, seen: list[bytes], samples: list[str]
) -> Document:
    wanted = {
        subscriber
        for topic in samples
        for subscriber, (_, against) in tenant.matches(topic).items()
        if not against
    }
    queues = sorted(name for site, name in wanted if not site)
    rules = [QueueKind.RULE.short_name(name) for name in queues if kind_of(name) is QueueKind.RULE]
    other_queues = [name for name in queues if kind_of(name) is not QueueKind.RULE]
    facts = router.link_state, router.policy, tenant.name
    direct = {
        each.subscription
        for topic in samples
        for each in listeners(*facts, topic)
        if not each.barrier
    }
    last_ms = max((rule_table.seen[topic][1] for topic in seen), default=0)
    return {
        "count": sum(rule_table.seen[topic][0] for topic in seen),
        "last_time": format_time(last_ms) if last_ms else None,
        "subscribers": {
            "queues": other_queues[:_NAMED_MAX],
            "rules": rules[:_NAMED_MAX],
            "sites": sorted({site for site, _ in wanted if site}),
            "direct": sorted(direct)[:_NAMED_MAX],
        },
    }
