"""Detects a cycle of rules, by following a sample's output through the rules that match it."""

from collections.abc import Callable, Iterator

from meshmq.errors import InvalidInput
from meshmq.templates.events import Event
from meshmq_node.rules import odata_pages
from meshmq_node.rules.pipeline import BYTES_PER_STEP, Pipeline
from meshmq_node.rules.plans import Plan

# The search runs on the event loop, so it gives up when it passes either of these limits.
_PASSES_MAX = 64
_STEPS_MAX = 200_000

MatchingRules = Callable[[Event], Iterator[tuple[Plan, Pipeline]]]


def find(
    name: str, output: Event, matching_rules: MatchingRules, record: bytes | None
) -> list[str] | None:
    """Return the rules that `output` would pass through until it hit the hop limit, or None.

    `record` stands in for the answer to a lookup by the rule `name`. The search stops at any other
    rule with a lookup, because that answer is unknown.
    """
    waiting, passes, steps = [(output, [name])], 0, 0
    while waiting:
        event, path = waiting.pop()
        for plan, pipeline in matching_rules(event):
            if (passes := passes + 1) > _PASSES_MAX or steps > _STEPS_MAX:
                return None
            taken = Event(event.stamp, 0, event.packed)
            try:
                packed = _output(plan, pipeline, taken, record if plan.name == name else None)
            except InvalidInput as error:
                if error.code.endswith("hop-limit"):
                    return list(dict.fromkeys([*path, plan.name]))
                packed = None
            steps += pipeline.effort.steps + len(event.packed) // BYTES_PER_STEP
            if packed is not None:
                waiting.append((Event(event.stamp, 0, packed), [*path, plan.name]))
    return None


def _output(plan: Plan, pipeline: Pipeline, event: Event, record: bytes | None) -> bytes | None:
    pipeline.effort.renew()
    if plan.receiver or not pipeline.admits(event):
        return None
    if plan.rule.lookup:
        if record is None:
            return None
        pipeline.take_record(event, odata_pages.read(record, None))
    return pipeline.republished(event) if pipeline.passes(event) else None
