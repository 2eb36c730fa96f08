"""Derives the sequence of faults from a seed. No I/O."""

import random
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple


class Action(StrEnum):
    KILL = "kill"
    STOP = "stop"
    FREEZE = "freeze"
    CUT = "cut"
    WIPE = "wipe"


class Target(StrEnum):
    """The role that a fault hits. Which node has the role depends on timing, not on the seed."""

    LEADER = "the leader"
    FOLLOWER = "a follower"
    CONSUMER = "the active consumer's node"
    MAJORITY = "the leader and a follower"
    SITE = "the whole site"
    FAR_SITE = "the far site"
    LINK = "the link"


class Fault(NamedTuple):
    action: Action
    target: Target
    hold_s: float  # How long the fault lasts before the drill undoes it.
    # Whether to cut the link first, so that the outbox holds messages at the fault.
    link_is_cut: bool
    choice: int  # Which of the two followers to use.


class Kill(NamedTuple):
    """The transaction drill's fault for one stretch of its messages."""

    hits_worker: bool
    target: Target | None
    number: int  # The kill is timed from the start of the commit that has this message.
    delay_s: float
    hold_s: float
    choice: int
    stretch_end: int

    @property
    def victims(self) -> str:
        nodes = [self.target.value] if self.target else []
        return " and ".join(["the worker", *nodes] if self.hits_worker else nodes)


_ONE_NODE = Target.LEADER, Target.FOLLOWER, Target.CONSUMER
# The far site has one node, so wiping it would destroy the only copy of its messages.
_FAULT_KINDS = [
    *((Action.KILL, target) for target in Target if target is not Target.LINK),
    *((action, target) for action in (Action.STOP, Action.FREEZE) for target in _ONE_NODE),
    *((Action.WIPE, target) for target in _ONE_NODE),
    (Action.FREEZE, Target.FAR_SITE),
    (Action.CUT, Target.LINK),
]
_OPENING = [
    (Action.KILL, Target.LEADER),
    (Action.FREEZE, Target.CONSUMER),
    (Action.CUT, Target.LINK),
    (Action.WIPE, Target.LEADER),
]
OPENING_FAULTS = len(_OPENING)  # Every drill runs these, however short it is asked to be.

# Most freezes outlast the time that a site waits for a silent node, and a few end just before it.
_FREEZE_S = 1.0, 6.0
_OPENING_FREEZE_S = 4.0, 5.0
_OUTAGE_S = 0.2, 2.0
_LINK_CUT_SHARE = 0.25

STRETCH = 2000  # The transaction drill has a kill for this many messages.
_KILL_KINDS: list[tuple[bool, Target | None]] = [
    *[(True, None)] * 3,
    *((True, target) for target in (Target.LEADER, Target.CONSUMER)),
    *((False, target) for target in (*_ONE_NODE, Target.MAJORITY, Target.SITE)),
]
_KILL_DELAY_S_MAX = 0.01  # This is a few commits, so a kill may fall at any point of one.


def faults(seed: int) -> Iterator[Fault]:
    """Yield faults without end.

    Each round shuffles the list of all kinds of fault, so that a long drill leaves none out.
    """
    generator = random.Random(seed)
    for action, target in generator.sample(_OPENING, len(_OPENING)):
        hold_s = generator.uniform(*(_OPENING_FREEZE_S if action is Action.FREEZE else _OUTAGE_S))
        yield Fault(action, target, hold_s, False, generator.randrange(2))
    while True:
        for action, target in generator.sample(_FAULT_KINDS, len(_FAULT_KINDS)):
            hold_s = generator.uniform(*(_FREEZE_S if action is Action.FREEZE else _OUTAGE_S))
            link_is_cut = generator.random() < _LINK_CUT_SHARE and action is not Action.CUT
            yield Fault(action, target, hold_s, link_is_cut, generator.randrange(2))


def kills(seed: int, messages: int) -> Iterator[Kill]:
    """Yield a kill for each stretch. It falls in the first half, so that work is left after it."""
    generator = random.Random(seed)
    kinds: list[tuple[bool, Target | None]] = []
    for start in range(0, messages, STRETCH):
        kinds = kinds or generator.sample(_KILL_KINDS, len(_KILL_KINDS))
        end = min(start + STRETCH, messages)
        yield Kill(
            *kinds.pop(),
            number=generator.randint(start, (start + end - 1) // 2),
            delay_s=generator.uniform(0, _KILL_DELAY_S_MAX),
            hold_s=generator.uniform(*_OUTAGE_S),
            choice=generator.randrange(2),
            stretch_end=end,
        )
