"""Parses MQTT's topic filters, and translates them into native patterns."""

import re
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import quote

from meshmq import topics
from meshmq.errors import InvalidInput, invalid, quoted
from meshmq_node.statemachine.queues.kinds import QueueKind

SHARE_PREFIX = "$share/"
_QUEUE = "$queue/"
QUEUE_PREFIXES = SHARE_PREFIX, _QUEUE  # Such a filter names a group or a queue.
_WITH_TOPICS = "/#"
_ESCAPED = "$escaped/"
_NAME_CHARACTERS_MAX = 150
_MISPLACED_WILDCARD = re.compile(r"[+#](?<=[^/].)|\+[^/]|#.", re.DOTALL)


class Filter(NamedTuple):
    text: str
    levels: tuple[str, ...] = ()
    # Native patterns have no escape. So where a filter has a literal `*`, `>` or `!`, its patterns
    # match more than the filter does, and `matches` must be asked too.
    patterns: tuple[str, ...] = ()
    is_loose: bool = False
    group: str = ""
    queue: str = ""  # The group's queue, or the one that `$queue/` names.

    @property
    def names_queue(self) -> bool:
        return not self.patterns

    @property
    def appends_topic(self) -> bool:
        """Whether it is `$queue/<name>/#`, which delivers on `$queue/<name>/<topic>`."""
        return self.names_queue and self.text.endswith(_WITH_TOPICS)

    @property
    def direct_subscriptions(self) -> list[str]:
        prefix = f"{topics.SHARE_PREFIX}{quote(self.group, safe='')}/" if self.group else ""
        return [prefix + pattern for pattern in self.patterns]

    def matches(self, topic: str) -> bool:
        if topic.startswith(("$", "#P2P")) and self.levels[0] in ("+", "#"):
            return False
        names = topic.split("/")
        for at, level in enumerate(self.levels):
            if level == "#":
                return True
            if at == len(names) or level not in ("+", names[at]):
                return False
        return len(names) == len(self.levels)


def session_queue(client_id: str) -> str:
    return QueueKind.MQTT_SESSION.queue_name(_name_for(client_id))


def _name_for(text: str) -> str:
    """Different texts give different names, each fit for a queue. `quote` leaves no `=`."""
    name = quote(text, safe="+#:")
    if len(name) <= _NAME_CHARACTERS_MAX:
        return name
    return f"{name[:100]}={blake2b(text.encode(), digest_size=16).hexdigest()}"


def parse(text: str) -> Filter:
    """Raises InvalidInput."""
    if len(text) > topics.TOPIC_BYTES_MAX:  # Checked before the cache, which would keep the text.
        raise _invalid(text, f"is longer than {topics.TOPIC_BYTES_MAX} bytes")
    return _parse(text)


@lru_cache(maxsize=4096)
def _parse(text: str) -> Filter:
    if text.startswith(_QUEUE):
        return _parse_queue(text)
    group, plain = "", text
    if text.startswith(SHARE_PREFIX):
        group, _, plain = text.removeprefix(SHARE_PREFIX).partition("/")
        if not group or "+" in group or "#" in group:
            raise _invalid(text, "has a group name that is empty or holds a wildcard")
    if plain.startswith((_QUEUE, SHARE_PREFIX, _ESCAPED)):
        raise _invalid(text, f"cannot have {plain.partition('/')[0]}/ there")
    levels = tuple(plain.split("/"))
    if ("+" in plain or "#" in plain) and _MISPLACED_WILDCARD.search(plain):
        raise _invalid(text, "has a + that is not a whole level, or a # that is not the last")
    queue = QueueKind.MQTT_GROUP.queue_name(_name_for(f"{group}/{plain}")) if group else ""
    is_loose = plain.startswith("!") or "*/" in plain + "/" or ">/" in plain + "/"
    native = _loosened(levels) if is_loose else plain.replace("+", "*")
    parsed = Filter(text, levels, _patterns(native), is_loose, group, queue)
    if not plain:
        raise _invalid(text, "is empty")
    patterns = parsed.direct_subscriptions if group else parsed.patterns
    topics.check_subscription(patterns[-1])  # Any other pattern is a prefix of the last.
    return parsed


def _parse_queue(text: str) -> Filter:
    name = text.removeprefix(_QUEUE).removesuffix(_WITH_TOPICS)
    if "+" in name or "#" in name:
        raise _invalid(text, "names one queue, so its only wildcard can be a final /#")
    try:
        topics.check_queue_name(name)
    except InvalidInput as error:
        raise invalid("subscription", error.problem.message, error.problem.remedy) from None
    return Filter(text, queue=name)


def _loosened(levels: tuple[str, ...]) -> str:
    native = [
        "*" if level == "+" else level + "*" if level.endswith("*") or level == ">" else level
        for level in levels
    ]
    if native[0].startswith("!"):  # On a queue, that would make it an exception.
        native[0] = "*"
    return "/".join(native)


def _patterns(native: str) -> tuple[str, ...]:
    if not native.endswith("#"):
        return (native,)
    parent, below = native[:-2], native[:-1] + ">"
    return (parent, below) if parent else (below,)


def _invalid(text: str, fault: str) -> InvalidInput:
    return invalid("subscription", f"The filter {quoted(text)} {fault}.", "Correct it.")
