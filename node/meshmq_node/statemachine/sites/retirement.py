"""A site's retirement: what the site records of it, and how the other sites learn of it.

In its interest, a retiring site replaces its subscriptions with `RETIRING`, so the others store no
more for it. Each then reports what its outboxes still hold for the site. Once nothing waits in
either direction, that item becomes `RETIRED`, and the others stop listing the site. They keep its
streams' numbers, so sending the subscriptions again calls a retirement off at any stage.
"""

from msgspec import Struct

from meshmq.errors import Problem
from meshmq_node.statemachine.commands import Interest
from meshmq_node.statemachine.problems import NOWHERE

# Release 0.1.0 reads either as a pattern of the import list, which with no subscription is idle.
RETIRING: Interest = "", "retiring", ">"
RETIRED: Interest = "", "retired", ">"

NOT_ACCEPTING = Problem(
    "site-retiring",
    f"This site is retiring, and takes no more messages. {NOWHERE}",
    "Publish at another site.",
)


class Retirement(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    version: int  # The first version of this site's interest that announced it.
    started_ms: int
    # What each site's outboxes hold for this one. A site is absent until it has said.
    incoming: dict[str, int] = {}
    is_drained: bool = False  # Nothing waited in either direction, so the others may forget us.

    @property
    def stage(self) -> str:
        return "retired" if self.is_drained else "retiring"

    @property
    def announcement(self) -> Interest:
        return RETIRED if self.is_drained else RETIRING
