"""Conditional requests: turns If-Match and If-None-Match into a precondition on a change.

The state machine checks the precondition in the step that makes the change, as it does a limit on
discarded messages. To give an object an ETag, add its path to `_SUBJECTS`, and call
`State.record_changed` where its settings are stored.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

from meshmq.errors import invalid
from meshmq_node.statemachine.apply.preconditions import ANY
from meshmq_node.statemachine.commands import Precondition
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.rules.parts import SHAPES
from meshmq_node.statemachine.state import ObjectName


def _in_tenant(kind: str, tenant: str, name: str) -> ObjectName:
    return tenant, kind, name


_NAMED_KINDS = "queue", "exchange", "user", "profile", *SHAPES
# Each route's path maps to a function that names its object, from the request's tenant and name.
_SUBJECTS: dict[str, Callable[[str, str], ObjectName]] = {
    **{f"{kind}s/*": partial(_in_tenant, kind) for kind in _NAMED_KINDS},
    "topic-endpoints/*": lambda tenant, name: (
        tenant,
        "queue",
        QueueKind.TOPIC_ENDPOINT.queue_name(name),
    ),
    "replay-log": partial(_in_tenant, "replay-log"),
    "tenants/*": lambda _, name: (name, "tenant", ""),
    "links/*": lambda _, name: ("", "link", name),
    "mesh/policy": lambda *_: ("", "policy", ""),
}
_TAG = re.compile(r'(W/)?"([!#-~]*)"')
_TAGS_MAX = 20


def is_tagged(path: str) -> bool:
    return path in _SUBJECTS


def subject_of(path: str, tenant: str, names: list[str]) -> ObjectName | None:
    return _SUBJECTS[path](tenant, "".join(names)) if is_tagged(path) else None


def precondition(subject: ObjectName | None, headers: Mapping[str, str]) -> Precondition | None:
    """Return the precondition in the headers of a request for a change. Raises InvalidInput."""
    # As RFC 9110 says, a weak tag never satisfies If-Match, and always counts for If-None-Match.
    wanted = _tags(headers, "If-Match", takes_weak=False)
    unwanted = _tags(headers, "If-None-Match", takes_weak=True)
    if wanted is None and unwanted is None:
        return None
    if subject is None:  # Ignoring the header would make a conditional change unconditional.
        message = "This route has no ETag to make a change depend on. Nothing was changed."
        raise invalid("header", message, "Leave out If-Match and If-None-Match.")
    return Precondition(subject, wanted, unwanted)


def _tags(headers: Mapping[str, str], name: str, *, takes_weak: bool) -> tuple[str, ...] | None:
    if (text := headers.get(name)) is None:
        return None
    if text.strip() == ANY:
        return (ANY,)
    found = _TAG.findall(text)
    if not 0 < len(found) <= _TAGS_MAX or _TAG.sub("", text).strip(", \t"):
        message = f"{name} must be *, or up to {_TAGS_MAX} entity tags. Nothing was changed."
        raise invalid("header", message, "Send the ETag as it came, with its double quotes.")
    return tuple(tag for weak, tag in found if (takes_weak or not weak) and tag != ANY)
