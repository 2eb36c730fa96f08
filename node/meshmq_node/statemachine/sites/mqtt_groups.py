"""Chooses the one site at which an MQTT group gets a message, when it has a queue at several.

The choice is made as the log is applied, so all that it rests on is in the log. Each site marks, in
its interest, the groups whose members are all away, and this site's leader commits which sites are
out of reach. A message that has joined an outbox stays there: its site may have stored it already.
"""

from collections.abc import Callable
from enum import IntEnum
from zlib import crc32

from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of

AWAY = "#AWAY"


class Prospect(IntEnum):
    """What a message would meet at a site. The lowest is chosen."""

    MEMBER_HERE = 0
    MEMBER_ELSEWHERE = 1
    WAIT_HERE = 2
    WAIT_ELSEWHERE = 3
    OUT_OF_REACH = 4


def is_group(queue: str) -> bool:
    return kind_of(queue) is QueueKind.MQTT_GROUP


def away_mark(tenant: str, group: str) -> tuple[str, str, str]:
    """Return the item of interest which says that a group has no member connected.

    It has the form of a queue with only an exception, so it draws no message from any version.
    """
    return tenant, AWAY + group, f"!{AWAY}"


def pick_sites(
    topic: str, wanted: list[tuple[str, str]], prospect: Callable[[str, str], Prospect]
) -> dict[str, str]:
    """Return the site of each group among these (site, queue) pairs. This site is named ""."""
    groups: dict[str, dict[Prospect, list[str]]] = {}
    for site, name in wanted:
        if is_group(name):
            groups.setdefault(name, {}).setdefault(prospect(site, name), []).append(site)
    best = {name: sites[min(sites)] for name, sites in groups.items()}
    return {name: sites[crc32(topic.encode()) % len(sites)] for name, sites in best.items()}
