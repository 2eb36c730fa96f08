"""A rule's plan: the rule together with the topic template and the receivers that it names."""

from typing import NamedTuple, Self, cast

from meshmq.errors import quoted
from meshmq_node.gateway.gateway import Gateway, Login
from meshmq_node.statemachine.rules.parts import Receiver, Rule, TopicTemplate
from meshmq_node.statemachine.tenant import Tenant

CLIENT_PREFIX = "rule:"


class Plan(NamedTuple):
    tenant: str
    name: str
    rule: Rule
    template: TopicTemplate | None = None
    receiver: Receiver | None = None
    source: Receiver | None = None  # The receiver that the rule's lookups are sent to.

    @classmethod
    def of(cls, tenant: Tenant, name: str) -> Self:
        rule_table = tenant.rule_table
        rule, templates = rule_table.rules[name], rule_table.parts["topic-template"]
        receivers = cast(dict[str, Receiver], rule_table.parts["receiver"])
        return cls(
            tenant.name,
            name,
            rule,
            cast(TopicTemplate | None, templates.get(rule.topic_template or "")),
            receivers.get(rule.receiver or ""),
            receivers.get(rule.lookup.receiver) if rule.lookup else None,
        )

    @property
    def queue(self) -> str:
        return self.rule.queue_name(self.name)

    @property
    def makes_requests(self) -> bool:
        return self.receiver is not None or self.source is not None

    def login(self, gateway: Gateway) -> Login:
        return gateway.access.login_as(
            self.tenant, self.rule.owner or "", CLIENT_PREFIX + self.name
        )

    def missing_right(self, gateway: Gateway) -> str | None:
        """Return why the owner may not run the rule, or None. Its messages wait meanwhile."""
        login = self.login(gateway)
        rights, owner = gateway.access.rights(login), f"Its owner, {quoted(login.user)},"
        if (pause := gateway.access.pause(login)) is not None:
            return pause.message
        if gateway.access.lapse(login) is not None:
            return f"{owner} has been deleted or disabled."
        if self.rule.queue is not None and not rights.may_use(self.queue):
            return f"{owner} may not use queue {quoted(self.queue)}."
        for each in self.rule.subscriptions:
            if not each.startswith("!") and not rights.may_subscribe(each):
                return f"{owner} may not subscribe to {quoted(each)}."
        return None
