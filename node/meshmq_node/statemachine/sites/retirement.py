"""A site's retirement: what the site records of it, and how the other sites learn of it.

A retiring site replaces its interest with `RETIRING`, so the others store no more for it. Each then
reports what its outboxes still hold for the site. Once nothing waits in either direction, the
interest becomes `RETIRED`, and the others stop listing the site. They keep its streams' numbers, so
a retirement can be called off at any stage, simply by sending the real interest again.
"""

from msgspec import Struct

from meshmq.errors import Problem
from meshmq_node.statemachine.commands import Interest
from meshmq_node.statemachine.problems import NOWHERE

# A site of version 1 reads either of these as an import list that allows everything.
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
    def interest(self) -> list[Interest]:
        return [RETIRED if self.is_drained else RETIRING]
