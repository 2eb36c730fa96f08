"""When to stand for election, and whom to vote for. The engine casts and counts the votes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random
from typing import Final

from meshmq_consensus.engine import Engine
from meshmq_consensus.log import Log
from meshmq_consensus.membership import Membership
from meshmq_consensus.messages import (
    Election,
    Message,
    PreVote,
    PreVoteGranted,
    TimeoutNow,
    Vote,
    VoteRequest,
)

Send = Callable[[str, Message], None]

# A standby that takes over leaps to the next era of terms, which the old voters never reach. It can
# then no longer follow them, however many elections they hold.
_TERMS_PER_ERA: Final = 10**9


def era_of(term: int) -> int:
    return term // _TERMS_PER_ERA


def takeover_term(term: int) -> int:
    """The term in which a standby node that is in this one would take over."""
    return (era_of(term) + 1) * _TERMS_PER_ERA + 1


@dataclass(frozen=True, slots=True)
class Timing:
    """Raft's time-outs, in seconds.

    A killed leader is noticed through its closed connections, long before any of them ends.
    """

    heartbeat: float = 0.1
    leader_silence: float = 1.5  # Followers give a silent leader this long.
    quorum_silence: float = 2.5  # A leader that hears from no majority steps down.
    stagger: float = 0.04  # Spaces out the followers' campaigns, so that votes do not split.
    retry: float = 0.15
    resend: float = 1.0
    transfer_silence: float = 15.0
    listening: float = 0.5  # The most extra time that a node gives its peers after its own stall.

    def discounted(self, heard_at: float, silence: float, stall_s: float, now: float) -> float:
        """Return when a peer counts as last heard, once this node's own stall is allowed for."""
        return max(heard_at, min(heard_at + stall_s, now - silence + self.listening))


class Elections:
    def __init__(
        self, node_id: str, log: Log, engine: Engine, send: Send, timing: Timing, random: Random
    ) -> None:
        self.due_at = -inf
        self._id = node_id
        self._log = log
        self._engine = engine
        self._send = send
        self._timing = timing
        self._random = random
        self._heard_at = -inf
        self._pre_votes: set[str] = set()
        self._pre_vote_term = -1
        self._votes: set[tuple[int, str]] = set()
        self._campaigns = 0  # This and the next field are reset whenever a leader is heard.
        self._has_deferred = False
        self._takeover_term = -1

    @property
    def is_taking_over(self) -> bool:
        return self._takeover_term == self._log.term and self._log.membership.is_standby(self._id)

    @property
    def electorate(self) -> Membership:
        membership = self._log.membership
        return membership.taken_over() if self.is_taking_over else membership

    def take_over(self, now: float) -> None:
        """Stand for election among the standby nodes alone."""
        self._takeover_term = takeover_term(self._log.term)
        self._engine.step_down(self._takeover_term - 1)
        others = [each for each in self._log.membership.standbys if each != self._id]
        self._engine.set_other_voters(others)
        self._campaign(now)

    def leader(self, now: float) -> str | None:
        if self._engine.is_leader or now - self._heard_at < self._timing.leader_silence:
            return self._engine.leader
        return None

    def heard_leader(self, now: float) -> None:
        self._heard_at, self._campaigns, self._pre_vote_term = now, 0, -1
        self._has_deferred = False
        self.due_at = now + self._timing.leader_silence + self._delay()

    def discount_stall(self, stall_s: float, now: float) -> None:
        timing, heard_at = self._timing, self._heard_at
        self._heard_at = timing.discounted(heard_at, timing.leader_silence, stall_s, now)
        if self._heard_at > heard_at:
            self.due_at += self._heard_at - heard_at

    def lost_leader(self, now: float) -> None:
        self._heard_at = -inf
        self.due_at = now + self._delay()

    def _delay(self) -> float:
        rivals = [voter for voter in self._log.membership.electors if voter != self._engine.leader]
        rank = rivals.index(self._id) if self._id in rivals else 0
        return self._timing.stagger * (rank + self._random.uniform(0.1, 0.3))

    def tick(self, now: float) -> None:
        if now < self.due_at:
            return
        self.due_at = now + self._timing.retry * self._random.uniform(1, 2)
        if not self._engine.is_leader and self._may_campaign():
            self._start_pre_vote(now)

    def _may_campaign(self) -> bool:
        """Whether this node is a voter whose log has lost nothing.

        A learner would elect itself, and a damaged node would lead without its lost entries.
        """
        return self._id in self._log.membership.electors and self._log.last >= self._log.floor

    def _start_pre_vote(self, now: float) -> None:
        """Ask for pre-votes, so that a node that was cut off does not unseat a healthy leader."""
        if self._pre_vote_term != self._log.term:
            self._pre_vote_term, self._pre_votes = self._log.term, set()
        for voter in self._log.membership.electors:
            if voter != self._id:
                self._send(voter, PreVote(self._log.term, self._log.last))
        self._count_pre_vote(self._id, now)

    def _count_pre_vote(self, peer: str, now: float) -> None:
        self._pre_votes.add(peer)
        if self._log.membership.would_elect(self._pre_votes):
            self._campaign(now)

    def _campaign(self, now: float) -> None:
        self._pre_vote_term, self._votes = -1, set()
        self._wait_for_votes(now)
        for peer, request in self._engine.campaign():
            self._send(peer, request)

    def _wait_for_votes(self, now: float) -> None:
        # Each failure doubles the wait, so that slow disks or long links still elect somebody.
        self._campaigns = min(self._campaigns + 1, 4)
        self.due_at = now + self._timing.retry * 2**self._campaigns * self._random.uniform(1, 2)

    def receive(self, peer: str, message: Election, now: float) -> None:
        """Handle a message of the present term or, for a pre-vote, of a later one."""
        log = self._log
        match message:
            case PreVote() if self.leader(now) is None and self._is_up_to_date(message.last):
                self._send(peer, PreVoteGranted(message.term))
                self._defer_to_rival(peer, message.last, now)
            case PreVoteGranted() if message.term == self._pre_vote_term == log.term:
                self._count_pre_vote(peer, now)
            case VoteRequest() if self._is_up_to_date(message.last):
                for candidate, vote in self._engine.receive_vote_request(peer, message):
                    self._wait_for_votes(now)
                    self._send(candidate, vote)
            case Vote() if self._record_vote(peer, message):
                for voter in self._votes_to_count(peer):
                    self._engine.receive_vote(voter, message)
            case TimeoutNow() if peer == self._engine.leader and self._may_campaign():
                self._campaign(now)

    def _defer_to_rival(self, peer: str, last: tuple[int, int], now: float) -> None:
        """Put off this node's campaign if the rival has a longer log or comes first in order.

        Followers that are far apart ask at the same time despite the stagger, and would otherwise
        split the vote.
        """
        voters = self._log.membership.electors
        is_first = peer in voters and self._id in voters[voters.index(peer) :]
        # Defer only once, because the rival may be unable to win.
        if (last > self._log.last or is_first) and not self._has_deferred:
            self._has_deferred, self._pre_vote_term = True, -1
            self.due_at = max(self.due_at, now + 3 * self._timing.retry)

    def _is_up_to_date(self, last: tuple[int, int]) -> bool:
        """Whether a candidate's log is as new as ours, counting entries that we lost to damage."""
        return last >= max(self._log.last, self._log.floor)

    def _record_vote(self, peer: str, vote: Vote) -> bool:
        """Return whether a vote is new and from a voter. The engine checks neither."""
        if peer not in self.electorate.electors or (vote.term, peer) in self._votes:
            return False
        self._votes.add((vote.term, peer))
        return True

    def _votes_to_count(self, newest: str) -> list[str]:
        """The engine knows of only one majority, so a swap's votes wait until there are both."""
        if not (electorate := self.electorate).is_swapping:
            return [newest]
        voters = sorted([voter for term, voter in self._votes if term == self._log.term])
        return voters if electorate.would_elect([self._id, *voters]) else []
