"""SEMP's replay log, of which a VPN has at most one, and its topic filter."""

from collections.abc import Collection
from types import MappingProxyType

from msgspec.structs import asdict, replace

from meshmq import topics
from meshmq.envelope import TIME_MS_MAX
from meshmq_node.admin.semp import errors
from meshmq_node.admin.semp.attributes import (
    MEGABYTE,
    MEGABYTES_MAX,
    Attribute,
    Translation,
    Values,
    check_label,
    megabytes,
    text,
)
from meshmq_node.admin.semp.kinds import DEFAULT, Action, Change, Kind, Nested, ObjectRef
from meshmq_node.admin.semp.monitoring import LoggedMessages
from meshmq_node.admin.services import checks
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.settings import ReplayLogSettings
from meshmq_node.statemachine.tenant import Tenant

_FILTER = "_topicFilterSubscriptions"
_NAME = "_name"
_ATTRIBUTES = {
    "ingressEnabled": Attribute(False),
    "egressEnabled": Attribute(False),
    "topicFilterEnabled": Attribute(False),
    "maxSpoolUsage": Attribute(0, maximum=MEGABYTES_MAX),
}


def _to_settings(values: Values) -> Values:
    is_filtered, size = values["topicFilterEnabled"], values["maxSpoolUsage"] * MEGABYTE
    subscriptions = tuple(values[_FILTER]) if is_filtered else ()
    takes_nothing = not size or (is_filtered and not subscriptions)
    return {
        "paused": not values["ingressEnabled"] or takes_nothing,
        "max_bytes": size or ReplayLogSettings().max_bytes,
        "subscriptions": subscriptions,
    }


def _from_settings(settings: Values) -> Values:
    return {
        "ingressEnabled": not settings["paused"],
        "topicFilterEnabled": bool(settings["subscriptions"]),
        "maxSpoolUsage": megabytes(settings["max_bytes"]),
        _FILTER: {each: {} for each in settings["subscriptions"]},
    }


# A log that was made outside SEMP allows replays, so `egressEnabled` reads as true without a note.
_TRANSLATION = Translation(
    _ATTRIBUTES | {"egressEnabled": Attribute(True), _NAME: text(DEFAULT)},
    _to_settings,
    _from_settings,
)


def _values(tenant: Tenant) -> Values:
    """Return the attributes of the tenant's replay log, or {} if it has none."""
    if (log := tenant.replay_log) is None:
        return {}
    return _TRANSLATION.read(asdict(log.settings), tenant.semp_notes.of("replay-log").get(""))


async def _trim(ref: ObjectRef, values: Values) -> None:
    if "olderThanTime" not in values:  # A forgotten body must not empty the log.
        raise errors.missing("olderThanTime")
    await ref.services.replays.trim(ref.tenant.name, values["olderThanTime"] * 1000, False)


class _Filter(Nested):
    collection = "topicFilterSubscriptions"
    keys = ("topicFilterSubscription",)
    methods = "GET", "POST", "DELETE"
    maximum = ReplayLogSettings.SUBSCRIPTIONS_MAX

    def members(self, parent: ObjectRef) -> dict[str, Values]:
        return dict(_values(parent.tenant).get(_FILTER, {}))

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        topics.check_subscription(ref.name, on_queue=True)
        # Checked here, because a disabled filter is stored only in a note, where nothing checks it.
        topics.check_new_patterns([ref.name])
        return await super().write(ref, old, new)


class ReplayLogs(Kind):
    collection = "replayLogs"
    keys = ("replayLogName",)
    attributes = _ATTRIBUTES
    monitor_attributes = ("msgSpoolUsage",)
    children = _Filter(), LoggedMessages()
    actions = MappingProxyType(
        {
            "trimLoggedMsgs": Action(
                _trim, {"olderThanTime": Attribute(None, maximum=TIME_MS_MAX // 1000)}
            )
        }
    )

    def names(self, parent: ObjectRef) -> Collection[str]:
        return [values[_NAME]] if (values := _values(parent.tenant)) else []

    async def read(self, ref: ObjectRef) -> Values | None:
        values = _values(ref.tenant)
        return values if values.get(_NAME) == ref.name else None

    def monitor_values(self, ref: ObjectRef) -> Values:
        return {"msgSpoolUsage": LoggedMessages().backlog(ref).bytes}

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        check_label(self.keys[0], ref.name)
        log = ref.tenant.replay_log
        if old is None and log is not None:
            raise errors.not_allowed(
                "A VPN can have only one replay log.", "Change the one it has."
            )
        new = {_FILTER: {}} | new | {_NAME: ref.name}
        present = log.settings if log else ReplayLogSettings()
        checks.replay_log(settings := replace(present, **_TRANSLATION.changes(old, new)))
        note = "replay-log", "", _TRANSLATION.note(new)
        return Change([commands.PutReplayLog(ref.tenant.name, settings)], [note])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        return Change([commands.PutReplayLog(ref.tenant.name, None)])
