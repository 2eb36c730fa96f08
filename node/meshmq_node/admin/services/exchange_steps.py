"""The way that a message takes through exchanges, as a forecast and a trace show it."""

from collections.abc import Callable

from meshmq.errors import quoted
from meshmq_node.admin.services import bindings
from meshmq_node.admin.services.management import Document
from meshmq_node.base.exchange_topics import TOPIC_EXCHANGE
from meshmq_node.federation.tracing.conditions import QUEUES_MAX
from meshmq_node.statemachine.exchanges.settings import ExchangeBinding
from meshmq_node.statemachine.exchanges.table import Step


def describe(steps: list[Step], may_see: Callable[[str], bool] = lambda _: True) -> list[Document]:
    """List at most QUEUES_MAX exchanges, and as many bindings. `may_see` takes a queue's name."""
    if steps and steps[0].exchange.name == TOPIC_EXCHANGE and not steps[0].bindings:
        return []  # Every plain topic enters it, which is no news to a site that binds nothing.
    rows, room = [], QUEUES_MAX
    for exchange, taken, alternate in steps[:QUEUES_MAX]:
        shown = [each for each in taken if each.to_exchange or may_see(each.destination)][:room]
        room -= len(shown)
        rows.append(
            {
                "name": exchange.name,
                "type": exchange.settings.type,
                "bindings": list(map(bindings.describe, shown)),
                "more_bindings": len(taken) - len(shown),
                "alternate": None if alternate is None else alternate.name,
            }
        )
    return rows


def bound_queues(steps: list[Step]) -> dict[str, tuple[bool, str]]:
    """Return, for each queue that the steps may lead to, whether they surely do, and why.

    The steps are for a topic alone, so bindings that test headers leave it open.
    """
    sure = _sure_exchanges(steps)
    found: dict[str, tuple[bool, str]] = {}
    for step in steps:
        for binding in (each for each in step.bindings if not each.to_exchange):
            is_sure = step.exchange.name in sure and not _tests_headers(step, binding)
            why = f"It is bound to exchange {quoted(binding.source)}"
            why += "." if is_sure else ", and the message's headers decide."
            if is_sure or binding.destination not in found:
                found[binding.destination] = is_sure, why
    return found


def _sure_exchanges(steps: list[Step]) -> set[str]:
    by_name = {step.exchange.name: step for step in steps}
    waiting, sure = steps[:1], {step.exchange.name for step in steps[:1]}
    for step in waiting:
        untested = (each for each in step.bindings if not _tests_headers(step, each))
        onward = [each.destination for each in untested if each.to_exchange]
        if step.alternate is not None and not step.bindings:
            onward.append(step.alternate.name)
        for name in onward:
            if name not in sure and name in by_name:  # The steps end at a limit.
                sure.add(name)
                waiting.append(by_name[name])
    return sure


def _tests_headers(step: Step, binding: ExchangeBinding) -> bool:
    return step.exchange.bindings[binding].headers_test is not None
