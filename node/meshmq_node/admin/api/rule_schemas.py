"""The types of the responses about rules, for the OpenAPI document."""

from typing import Any, Literal

from msgspec import UnsetType

from meshmq_node.admin.api.schemas import JsonObject, Time, shape
from meshmq_node.statemachine.rules.parts import DeclaredEvent, Kind, Receiver, Rule, TopicTemplate

_NAMED = {"name": str, "tenant": str}
_USE = {
    "topic": str,
    "count": int,
    "last_time": Time | None,
    "subscribers": dict[str, list[str]],
}
_Declared: Any = shape("CataloguedEvent", DeclaredEvent, name=str, **_USE)
_Seen: Any = shape("SeenTopic", events=list[str], **_USE)

PARTS: dict[Kind, Any] = {
    "topic-template": shape("TopicTemplate", TopicTemplate, used_by=list[str], **_NAMED),
    "receiver": shape(
        "Receiver",
        Receiver,
        **_NAMED,
        used_by=list[str],
        state=Literal["ok", "failing", "unused"],
        depth=int,
        problem=dict[str, str] | None,
    ),
    "event": shape("DeclaredEvent", DeclaredEvent, **_NAMED),
    "rule": shape(
        "Rule",
        Rule,
        **_NAMED,
        state=Literal["running", "retrying", "waiting", "disabled", "not-authorized"],
        node=str | None,
        source_queue=str,
        depth=int,
        counters=dict[str, int],
        problem=dict[str, str] | None,
        pending_sites=list[str] | UnsetType,
    ),
}
Deleted = shape("DeletedPart", name=str, deleted_messages=int | UnsetType)
Catalogue = shape(
    "Catalogue", events=list[_Declared], topics=list[_Seen], parts=list[JsonObject], more=bool
)
DryRunResult = shape(
    "Trial",
    outcome=Literal[
        "published", "posted", "dropped", "needs-record", "dead-lettered", "not-authorized"
    ],
    reason=str | UnsetType,
    message=str | UnsetType,
    steps=list[JsonObject],
)
