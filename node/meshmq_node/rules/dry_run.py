"""Shows what each of a rule's steps makes of a sample. It sends and fetches nothing."""

from collections.abc import Callable, Iterator
from typing import Any

from meshmq import envelope
from meshmq.errors import InvalidInput
from meshmq.templates.bodies import read_json
from meshmq.templates.events import Event
from meshmq_node.rules import odata_pages
from meshmq_node.rules.bundles import request_for
from meshmq_node.rules.pipeline import Pipeline
from meshmq_node.rules.plans import Plan
from meshmq_node.statemachine.access.rights import Rights, may_not_publish

Step = dict[str, Any]


def run(
    plan: Plan,
    pipeline: Pipeline,
    rights: Rights,
    event: Event,
    record: bytes | None,
    check_output: Callable[[bytes], None] = lambda packed: None,
) -> dict[str, Any]:
    """Return the outcome for `event`, and the result of each step.

    `record` stands in for the answer to a lookup. `check_output` may raise InvalidInput.
    """
    steps: list[Step] = []
    try:
        for step in _steps(plan, pipeline, rights, event, record, check_output):
            steps.append(step)
    except InvalidInput as error:
        reason = error.code.removeprefix("invalid-")
        return {"outcome": "dead-lettered", "reason": reason, "message": str(error), "steps": steps}
    last = steps[-1]
    outcomes = {"publish": "published", "post": "posted", "lookup": "needs-record"}
    return {"outcome": outcomes.get(last["step"], "dropped"), "steps": steps}


def _steps(
    plan: Plan,
    pipeline: Pipeline,
    rights: Rights,
    event: Event,
    record: bytes | None,
    check_output: Callable[[bytes], None],
) -> Iterator[Step]:
    rule = plan.rule
    if rule.event_filter:
        yield {"step": "event_filter", "passed": (passed := pipeline.admits(event))}
        if not passed:
            return
    if rule.lookup:
        yield {"step": "lookup", "url": pipeline.lookup(event).url}
        if record is None:
            return
        pipeline.take_record(event, odata_pages.read(record, None))
        yield {"step": "record", "record": event.record}
    if rule.payload_filter:
        yield {"step": "payload_filter", "passed": (passed := pipeline.passes(event))}
        if not passed:
            return
    steps_left = pipeline.effort.left
    body = pipeline.posted_body(event) if plan.receiver else pipeline.body(event)
    yield {"step": "output", "output": rule.output, "body": _shown(body)}
    if plan.template:
        yield {"step": "topic", "topic": pipeline.topic(event).decode()}
    # The last step computes the body and the topic again. A worker computes them only once, so the
    # effort of the first time is refunded.
    pipeline.effort.left = steps_left
    if plan.receiver:
        request = request_for(plan.receiver.method, [pipeline.render(event)], event.stamp.time_ms)
        headers = dict(request.headers)
        yield {"step": "post", "method": request.method, "url": request.url, "headers": headers}
        return
    topic = envelope.topic_of(packed := pipeline.republished(event)).decode()
    if not rights.may_publish(topic):
        raise InvalidInput(may_not_publish(topic))
    check_output(packed)
    yield {"step": "publish", "topic": topic}


def _shown(body: bytes) -> object:
    try:
        return read_json(body)
    except InvalidInput:
        return body.decode(errors="replace")
