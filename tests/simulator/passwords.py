"""A user's password keeps being changed with an overlap, through nodes that may be out of date.

Stage 0 has password 0, stage 1 has passwords 1 and 0, stage 2 has password 1 alone, and so on.
"""

from functools import cache

import argon2

from meshmq import wire
from meshmq_node.statemachine.access.users import User
from meshmq_node.statemachine.commands import PutUser
from tests.simulator.clients import Socket
from tests.simulator.events import Violation

_USER = "bo"
_FIELDS = "password_hash", "old_password_hash", "description"


class PasswordChanges:
    def __init__(self, world):
        self._world, self._events = world, world.events
        self._hosts = world.sites[0].hosts
        self._learnt = dict.fromkeys(self._hosts, 0)  # The latest stage that each host has applied.
        self._change()
        self._attempt_logins()

    def _change(self):
        if not self._world.publishers[0].is_publishing:
            return
        self._events.after(0.4, self._change)
        host = self._events.random.choice(self._hosts)
        if host.is_up and host.core.state.version >= 2:
            # The change may reach the log only after another node's later ones.
            command = _next_change(_user_at(host))
            host.later(self._events.random.choice([0, 0, 1.5]), _submit, host, command)

    def _attempt_logins(self):
        if not self._world.publishers[0].is_publishing:
            return
        self._events.after(0.25, self._attempt_logins)
        for host in self._hosts:
            if host.is_up and _user_at(host):
                learnt = self._learnt[host] = max(self._learnt[host], _stage_at(host))
                number = max(0, (learnt + 1) // 2 - self._events.random.randrange(2))
                _LoginAttempt(self._events, host, learnt, number)


class _LoginAttempt:
    """Logs in with the newest password or the one before it, and stays for a while."""

    def __init__(self, events, host, learnt, number):
        self._events, self._host, self._learnt, self._number = events, host, learnt, number
        self._first_stage = _stage_at(host)
        self.socket = Socket(self, host)
        self.socket.send(wire.Hello(_USER, events.random.randbytes(16), "", _USER, str(number)))
        events.after(1, self.leave, self.socket)

    def welcomed(self):
        if self._learnt > 2 * self._number + 1:
            raise Violation(f"passwords: {self._host} took retired password {self._number}")
        is_old = self._learnt == 2 * self._number + 1
        self._events.counts[f"logins by password: {'old' if is_old else 'new'}"] += 1

    def receive(self, frame):
        if not (isinstance(frame, wire.Goodbye) and frame.problem.code == "login-failed"):
            return
        self._events.counts["logins by password: retired"] += 1
        if self._host.is_up and self._host.life == self.socket.life:
            stages = self._first_stage, _stage_at(self._host)
            if all(abs(stage - 2 * self._number) <= 1 for stage in stages):
                raise Violation(f"passwords: {self._host} refused valid password {self._number}")

    def leave(self, socket):
        if self.socket is not None:
            self.socket = None
            socket.hang_up()


def _submit(host, command):
    host.feed(host.core.batcher.submit, command)


def _next_change(user):
    stage = int(user.description) + 1 if user else 0
    number = (stage + 1) // 2
    old = _hash(number - 1) if stage % 2 else None
    new = User(_hash(number), old_password_hash=old, description=str(stage))
    only, expected = (list(_FIELDS), user.password_hashes) if user else (None, ())
    return PutUser("default", _USER, new, only, expected_password_hashes=expected)


def _user_at(host):
    return host.core.state.tenants["default"].users.get(_USER)


def _stage_at(host):
    return int(_user_at(host).description)


@cache
def _hash(number):
    return argon2.PasswordHasher(1, 8, 1).hash(str(number), salt=b"no random")
