"""Dry runs of a rule on a sample message, against the site's present rights, queues and rules."""

import base64
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import UNSET, Struct

from meshmq import envelope, topics
from meshmq.envelope import Header, Stamp
from meshmq.errors import InvalidInput, quoted
from meshmq.templates.bodies import unusable
from meshmq.templates.events import Event
from meshmq_mesh.topic_list import TopicList
from meshmq_node.admin.services import request_bodies, rule_secrets
from meshmq_node.admin.services.management import Document
from meshmq_node.cluster import costs
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.rules.plans import Plan
from meshmq_node.statemachine.state import State

if TYPE_CHECKING:
    from meshmq_node.rules.pipeline import Pipeline


class Sample(Struct, frozen=True):
    topic: str | None = None  # None uses the rule's first subscription, as it is written.
    body: Any = UNSET  # Any JSON.
    body_base64: str = ""  # Instead of `body`: the exact bytes that would be published.
    properties: dict[str, str | int | float | bool | None] = {}
    key: str | None = None
    content_type: str | None = None
    record: Any = UNSET  # What a lookup would answer.
    rule: dict[str, Any] | None = None  # Settings to try in place of the saved rule's.
    levels: list[Any] | None = None  # With `rule`: the levels of an unsaved topic template.
    receiver: dict[str, Any] | None = None  # With `rule`: the settings of an unsaved receiver.


def run_sample(gateway: Gateway, state: State, plan: Plan, sample: Sample, user: str) -> Document:
    """Return the outcome, and each step that led to it.

    The steps are shown even if the rule's owner lacks a right, so that they can be corrected first.
    """
    lacking = plan.missing_right(gateway)
    result = _steps(gateway, state, _without_secrets(plan), sample, user, can_run=lacking is None)
    # The author of a template or a receiver needs to see its fault, not the rule's missing right.
    is_of_part = sample.levels is not None or sample.receiver is not None
    if lacking is None or (is_of_part and result["outcome"] == "dead-lettered"):
        return result
    return {"outcome": "not-authorized", "message": lacking, "steps": result["steps"]}


def _steps(
    gateway: Gateway, state: State, plan: Plan, sample: Sample, user: str, *, can_run: bool
) -> Document:
    from meshmq_node.rules import dry_run

    rights = gateway.access.rights(plan.login(gateway))
    queue = state.find_queue(plan.tenant, plan.queue)
    subscriptions = plan.rule.subscriptions or (queue.settings.subscriptions if queue else ())
    wanted = [each for each in subscriptions if each[0] != "!"]
    topic = sample.topic or topics.pattern_of(next(iter(wanted), topics.queue_topic(plan.queue)))
    header = Header(tuple(sample.properties.items()), sample.key, content_type=sample.content_type)
    packed = envelope.pack(
        topics.encode_topic(topic), envelope.encode_header(header), _body(sample)
    )
    event = Event(Stamp("sample", 1, 0, state.now_ms, user, "rule-test"), 0, packed)
    first = {"step": "subscriptions", "topic": topic, "passed": True}
    if sample.topic and not _subscribes(state, plan, topic):
        return {"outcome": "dropped", "steps": [first | {"passed": False}]}
    if not _selects(state, plan, event):
        return {"outcome": "dropped", "steps": [first, {"step": "selector", "passed": False}]}
    # With no topic given, a pattern stands in for one, and proves nothing about rights to topics.
    if can_run and sample.topic and not (plan.rule.queue or rights.may_read(topic)):
        message = f"The rule's owner may not read {quoted(topic)}."
        fate = {"outcome": "dead-lettered", "reason": "not-authorized", "message": message}
        return fate | {"steps": [first]}
    record = None if sample.record is UNSET else msgspec.json.encode(sample.record)
    check = partial(_check_output, gateway, state, plan, event.stamp, record)
    result = dry_run.run(plan, _pipeline(gateway, plan), rights, event, record, check)
    return result | {"steps": [first, *result["steps"]]}


def _check_output(
    gateway: Gateway, state: State, plan: Plan, stamp: Stamp, record: bytes | None, packed: bytes
) -> None:
    """Raises InvalidInput if a republished message would end as a dead letter."""
    from meshmq_node.rules import cycles
    from meshmq_node.rules.pipeline import HOPS_MAX

    route = state.tenants[plan.tenant].route(envelope.topic_of(packed).decode())
    if route.problem is not None:
        raise unusable("bad-topic", route.problem.message)
    if problem := costs.refusal(route, packed):
        raise unusable("too-large", problem.message)
    matching_rules = partial(_matching_rules, gateway, state, plan)
    if (
        names := cycles.find(plan.name, Event(stamp, 0, packed), matching_rules, record)
    ) is not None:
        others = ", ".join(quoted(each) for each in names[1:])
        cause = f"Its output goes round through {others}" if others else "The rule feeds itself"
        raise unusable(
            "hop-limit", f"{cause}, so each event would be republished {HOPS_MAX} times."
        )


def _matching_rules(
    gateway: Gateway, state: State, tried: Plan, event: Event
) -> Iterator[tuple[Plan, "Pipeline"]]:
    """Yield the rules that would get a message, with the tested rule in place of its saved form."""
    tenant, topic = state.tenants[tried.tenant], event.topic()
    queues = {queue.name for queue in tenant.route(topic).queues}
    plans = [tried] if _subscribes(state, tried, topic) else []
    plans += (
        Plan.of(tenant, name)
        for name, rule in tenant.rule_table.rules.items()
        if name != tried.name and rule.enabled and rule.queue_name(name) in queues
    )
    for plan in plans:
        if _selects(state, plan, event):
            try:
                yield plan, _pipeline(gateway, plan)
            # A rule that does not compile cannot run, so it is no part of a cycle.
            except InvalidInput:
                continue


def _subscribes(state: State, plan: Plan, topic: str) -> bool:
    if plan.rule.subscriptions:
        return TopicList(plan.rule.subscriptions).attracts(topic)
    route = state.tenants[plan.tenant].route(topic)
    return any(queue.name == plan.queue for queue in route.queues)


def _selects(state: State, plan: Plan, event: Event) -> bool:
    """A queue's selector does not apply to a message that is sent to the queue by name."""
    queue = state.find_queue(plan.tenant, plan.queue)
    if queue is None or queue.selector is None or event.topic().startswith(topics.QUEUE_PREFIX):
        return True
    return queue.selector.matches(event.stamp, event.offset, event.packed)


def _pipeline(gateway: Gateway, plan: Plan) -> "Pipeline":
    # JMESPath is loaded only by a node that needs it.
    from meshmq_node.rules.pipeline import Pipeline

    return Pipeline(plan, gateway.site_name, gateway.body_bytes_max)


def _without_secrets(plan: Plan) -> Plan:
    """Return the plan with its secrets hidden, so that no step of the dry run can show one."""
    hidden = (
        part and msgspec.convert(rule_secrets.hide(rule_secrets.plain(part)), type(part))
        for part in (plan.rule, plan.template, plan.receiver, plan.source)
    )
    return Plan._make((plan.tenant, plan.name, *hidden))


def _body(sample: Sample) -> bytes:
    if sample.body is not UNSET:
        return msgspec.json.encode(sample.body)
    try:
        return base64.b64decode(sample.body_base64, validate=True)
    except ValueError:
        raise request_bodies.BadSetting(
            "body_base64", "The body_base64 is not base64.", ""
        ) from None
