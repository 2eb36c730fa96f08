"""Builds an unsaved rule, so that its author can try it on a sample while writing it."""

from typing import Any

from msgspec.structs import replace

from meshmq.errors import MeshMQError
from meshmq_node.admin.services import (
    pattern_checks,
    private_receivers,
    request_bodies,
    rule_checks,
)
from meshmq_node.admin.services.rules import RuleManagement, with_checked_owner
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.rules.plans import Plan
from meshmq_node.statemachine.rules import problems
from meshmq_node.statemachine.rules.parts import Kind, Receiver, Rule, TopicTemplate


def draft_plan(
    gateway: Gateway,
    rules: RuleManagement,
    login: Login,
    name: str,
    settings: dict[str, Any],
    levels: list[Any] | None,
    receiver_settings: dict[str, Any] | None,
) -> Plan:
    """Return the draft's plan, after the same checks as for saving it. Raises MeshMQError."""

    def saved(kind: Kind, wanted: str | None) -> Any:
        return None if wanted is None else rules.find(login.tenant, kind, wanted)

    rule, tenant = request_bodies.convert(settings, Rule), rules.tenant_of(login)
    if levels is None:
        template = saved("topic-template", rule.topic_template)
    else:
        rule_checks.check(
            name, template := request_bodies.convert({"levels": levels}, TopicTemplate)
        )
        rule = replace(rule, topic_template=name)
    if receiver_settings is None:
        receiver = saved("receiver", rule.receiver)
    else:
        rule_checks.check(name, receiver := request_bodies.convert(receiver_settings, Receiver))
        stored = tenant.rule_table.parts["receiver"].get(rule.receiver or name)
        private_receivers.with_allow_private(gateway, login, receiver, stored)
        rule = replace(rule, receiver=name)
    rule_checks.check(name, rule)
    pattern_checks.check(rule, tenant.rule_table.rules.get(name))
    rule = with_checked_owner(rule, tenant, name, login)
    if rule.queue is not None and rule.queue not in tenant.queues:
        raise MeshMQError(problems.missing("queue", rule.queue))
    source = saved("receiver", rule.lookup.receiver if rule.lookup else None)
    return Plan(login.tenant, name, rule, template, receiver, source)
