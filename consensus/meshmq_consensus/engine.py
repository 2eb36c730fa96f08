"""PySyncObj as a core with no I/O. This is the only module that imports it or knows its insides.

The engine keeps the rules of Raft: terms, granting and counting votes, matching and cutting a
follower's log, and when an entry is committed. It is given no clock, socket or file. Its time-outs
are infinite, so nothing that it does depends on the time, and only the few messages that are built
here ever reach it, so nothing is unpickled.
"""

from collections.abc import Iterable, Mapping
from math import inf
from types import SimpleNamespace
from typing import Any

from pysyncobj import SyncObj, SyncObjConf
from pysyncobj.syncobj import _RAFT_STATE
from pysyncobj.transport import Transport

from meshmq_consensus.log import Log
from meshmq_consensus.messages import Append, Appended, Message, Rejected, Vote, VoteRequest


class _Peer(str):
    """A node's id with the `id` attribute that the engine expects. It hashes as the string does."""

    @property
    def id(self) -> str:
        return str(self)


class _Outbox(Transport):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(None, None, None)
        self.sent: list[tuple[str, dict[str, Any]]] = []

    def send(self, node: _Peer, message: dict[str, Any]) -> bool:
        self.sent.append((str(node), message))
        return True


class _Journal:
    """The engine's view of our log. It never needs an entry's data, only its index and term."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.setCurrentTerm = log.set_term

    def __getitem__(self, position: int) -> tuple[bytes, int, int | None]:
        index = self._log.base_index if position == 0 else self._log.last_index
        return b"", index, self._log.term_at(index)

    def add(self, data: bytes, index: int, term: int) -> None:
        self._log.append((index, term, data))

    def deleteEntriesFrom(self, position: int) -> None:
        self._log.cut_from(self._log.base_index + position)

    def setRaftCommitIndex(self, index: int) -> None:
        self._log.commit_hint = index

    def onOneSecondTimer(self) -> None:
        pass


class _Stripped(SyncObj):  # type: ignore[misc]
    """The stock engine without the parts whose work is unbounded. This package does those jobs."""

    log: Log
    commit_max = 0

    def _nothing(self) -> None:
        pass

    _SyncObj__applyLogEntries = _nothing  # It would apply its whole backlog in one tick.
    _SyncObj__sendAppendEntries = _nothing  # It would send without limit, and pickle.
    _SyncObj__tryLogCompaction = _nothing  # It would keep no tail, and lose the log in a crash.
    _checkCommandsToApply = _nothing  # Proposals are appended by `Engine.append`.

    def _SyncObj__generateRaftTimeout(self) -> float:
        return inf  # An election starts only when `Engine.campaign` says so.

    def _SyncObj__connectedToAnyone(self) -> bool:
        return True

    def _SyncObj__getCurrentLogIndex(self) -> int:
        return self.log.last_index

    def _SyncObj__getEntries(self, index: int, count: int = 2) -> list[tuple[bytes, int, int]]:
        # A leader counts its own copy of any entry that it finds, and knows nothing of a standby.
        # So it finds only entries that it has synced, and that the standby lets it commit.
        log = self.log
        if (index > self.commit_max and self._isLeader()) or (term := log.term_at(index)) is None:
            return []
        # The stock method copies the log's whole tail, only to learn if it has more than one entry.
        if count == 1 or (next_term := log.term_at(index + 1)) is None:
            return [(b"", index, term)]
        return [(b"", index, term), (b"", index + 1, next_term)]


class Engine:
    def __init__(self, node_id: str, log: Log, commit_index: int) -> None:
        # These three are read many times in each step, so they are copied out of the engine.
        self.is_leader = False
        self.leader: str | None = None
        self.commit_index = commit_index
        self._log = log
        self._outbox = _Outbox()
        settings = SyncObjConf(autoTick=False, leaderFallbackTimeout=inf)
        core = self._core = _Stripped(node_id, [], settings, None, _Peer, self._outbox)
        core.log = log
        core._poller = SimpleNamespace(poll=lambda timeout: None)
        core._SyncObj__raftLog = _Journal(log)
        core._SyncObj__raftCurrentTerm = log.term
        core._SyncObj__votedForNodeId = log.vote
        core._SyncObj__raftCommitIndex = commit_index

    def commit_snapshot(self, index: int) -> None:
        self._core._SyncObj__raftCommitIndex = self.commit_index = index

    def set_other_voters(self, voters: Iterable[str]) -> None:
        self._core._SyncObj__otherNodes = {_Peer(voter) for voter in voters}

    def campaign(self) -> list[tuple[str, Message]]:
        self._core._SyncObj__raftElectionDeadline = -inf
        self._tick()
        # The engine iterates over a set, so sort its output to keep runs deterministic.
        return sorted(self._take_sent(), key=lambda sent: sent[0])

    def step_down(self, term: int) -> None:
        if term > self._log.term:
            self._core._SyncObj__setCurrentTerm(term, None)
        self._core._SyncObj__setState(_RAFT_STATE.FOLLOWER)
        self._core._SyncObj__raftLeader = None
        self._copy_state()

    def append(self, data: bytes) -> None:
        self._log.append((self._log.last_index + 1, self._log.term, data))

    def advance_commit(self, matches: Mapping[str, int], commit_max: int) -> None:
        """As leader, commit what most voters hold, up to a limit."""
        self._core._SyncObj__raftMatchIndex = matches
        self._core._SyncObj__lastResponseTime = dict.fromkeys(matches, 0.0)
        self._core.commit_max = commit_max
        self._tick()
        self._core.commit_max = 0

    def follow(self, leader: str, term: int, commit_index: int) -> None:
        """Accept a leader, and its commit index, without touching the log."""
        if leader != self.leader or term != self._log.term or commit_index > self.commit_index:
            self._deliver(leader, type="append_entries", term=term, commit_index=commit_index)

    def receive_append(self, leader: str, append: Append) -> Message:
        term, index = append.previous
        self._deliver(
            leader,
            type="append_entries",
            term=append.term,
            commit_index=append.commit_index,
            prevLogIdx=index,
            prevLogTerm=term,
            entries=[(data, at, entry_term) for at, entry_term, data in append.entries],
        )
        _, reply = self._outbox.sent.pop()
        reached = reply["next_node_idx"] - 1
        if reply["success"]:
            return Appended(append.term, reached)
        return Rejected(append.term, index, reached)

    def receive_vote_request(self, peer: str, request: VoteRequest) -> list[tuple[str, Message]]:
        term, index = request.last
        self._deliver(
            peer, type="request_vote", term=request.term, last_log_term=term, last_log_index=index
        )
        return self._take_sent()

    def receive_vote(self, peer: str, vote: Vote) -> None:
        self._deliver(peer, type="response_vote", term=vote.term)

    def _deliver(self, peer: str, **message: object) -> None:
        self._core._SyncObj__onMessageReceived(_Peer(peer), message)
        self._copy_state()

    def _tick(self) -> None:
        self._core._onTick()
        self._copy_state()

    def _copy_state(self) -> None:
        """Call after anything that may have changed the engine's role, leader or commit index."""
        core = self._core
        leader = core._SyncObj__raftLeader
        self.is_leader = core._SyncObj__raftState == _RAFT_STATE.LEADER
        self.leader = None if leader is None else str(leader)
        self.commit_index = core._SyncObj__raftCommitIndex

    def _take_sent(self) -> list[tuple[str, Message]]:
        sent, self._outbox.sent = self._outbox.sent, []
        return [
            (peer, Vote(fields["term"]))
            if fields["type"] == "response_vote"
            else (peer, VoteRequest(fields["term"], self._log.last))
            for peer, fields in sent
        ]
