"""A run in which a user's one right keeps being replaced by another, whatever else goes wrong."""

from functools import partial

import argon2

from meshmq import envelope, wire
from meshmq.client.producer import Producer
from meshmq_node.statemachine.access.users import User
from meshmq_node.statemachine.commands import PutUser
from tests.simulator.clients import Socket
from tests.simulator.events import Violation
from tests.simulator.passwords import PasswordChanges
from tests.simulator.world import DEADLINE_S, World

_HASH = argon2.PasswordHasher(1, 8, 1).hash("word", salt=b"no random")  # The cheapest hash.


class WorldWithUsers(World):
    def _add_clients(self):
        super()._add_clients()
        self._era = 0
        self._learnt = {}  # By host: the latest era that it has applied, or was down during.
        self._change_right()
        self._attempt_logins()
        PasswordChanges(self)
        self._restart()

    def _restart(self):
        """A node misses some changes, and a client logs in as soon as it restarts."""
        host = self.sites[0].hosts[-1]
        self.events.run_for(0.4)
        host.stop()
        self.events.run_for(1)
        host.start()
        _LoginAttempt(self.events, host, self._learnt[host])
        self.events.run_until(self._until_sound, DEADLINE_S)

    @property
    def _is_over(self):
        return not self.publishers[0].is_publishing

    def _change_right(self):
        if self._is_over:
            return
        self.events.after(0.3, self._change_right)
        leader = self.sites[0].leader
        # Make one change at a time, or a deposed leader's change could overtake a later one.
        if leader is not None and _era_at(leader) == self._era:
            self._era += 1
            user = User(_HASH, publish=(f"era/{self._era}",), description=str(self._era))
            leader.feed(leader.core.batcher.submit, PutUser("default", "ann", user))
            self.events.after(0.25, self._count_on_it, leader, leader.life)

    def _count_on_it(self, leader, life):
        if leader.life != life and (successor := self.sites[0].leader) is not None:
            self._era = _era_at(successor)

    def _attempt_logins(self):
        if self._is_over:
            return
        self.events.after(0.1, self._attempt_logins)
        for host in self.sites[0].hosts:
            if host.core is None:
                self._learnt[host] = max(self._learnt.values(), default=0)
            elif host.is_up:
                learnt = self._learnt[host] = max(self._learnt.get(host, 0), _era_at(host))
                _LoginAttempt(self.events, host, learnt)


def _era_at(host):
    user = host.core.state.tenants["default"].users.get("ann")
    return int(user.description) if user else 0


class _LoginAttempt:
    """Logs in, and publishes on the topics of the node's era and of the last two."""

    def __init__(self, events, host, learnt):
        self._events, self._host, self._learnt = events, host, learnt
        self._producer = Producer(100, 2**20)
        self.socket = Socket(self, host)
        self.socket.send(wire.Hello("ann", events.random.randbytes(16), "", "ann", "word"))
        events.after(3, self.leave, self.socket)

    def welcomed(self):
        if self._host.life != self.socket.life:
            return  # The node has stopped, so nothing more can be sent to it.
        if not self._learnt:
            return  # The site needed no login when this one began, so there was no right to lose.
        for era in (_era_at(self._host), self._learnt - 1, self._learnt):
            packed = envelope.pack(b"era/%d" % era, b"", b"")
            answer = _Answer(partial(self._judge, era))
            self._producer.add(packed, (True, False), answer, self._events.now)
        self.socket.send(*self._producer.take_frames(10_000_000, self._events.now))

    def receive(self, frame):
        if isinstance(frame, wire.Receipts):
            for outcome in frame.outcomes:
                self._producer.answer(outcome, self._events.now)
            if not self._producer:
                self.leave(self.socket)

    def leave(self, socket):
        if self.socket is not None:
            self.socket = None
            socket.hang_up()

    def _judge(self, era, fate):
        self._events.counts[f"a user's messages: {fate}"] += 1
        # A refusal is never wrong, as the right may have moved on while the message travelled.
        if fate == "accepted" and era < self._learnt:
            raise Violation(f"rights: {self._host} went back from era {self._learnt} to {era}")


class _Answer:
    def __init__(self, judge):
        self._judge = judge

    def done(self):
        return False

    def set_result(self, receipt):
        self._judge("accepted")

    def set_exception(self, error):
        self._judge(error.code)
