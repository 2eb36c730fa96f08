"""Sends management commands through any node, and puts back what they have deleted."""

from itertools import count

from meshmq.errors import Problem
from meshmq_node.statemachine.access.users import AuditEntry
from meshmq_node.statemachine.commands import CancelReplay, Resume, SetRetiring, StartReplay
from tests.simulator.coverage import is_refusal
from tests.simulator.host import EPOCH_MS
from tests.simulator.operations import random_commands
from tests.simulator.operations.random_commands import TENANTS
from tests.simulator.operations.requests import PROMPT_MS, STARTING_MS, TIME_OUT_MS, Request

_RETIRED_MS = 2500  # A retirement is called off after this long.


class Operator:
    def __init__(self, world):
        self.is_sending_commands = False
        self._world = world
        self._events = world.events
        self._random = world.events.random
        self._numbers = count(1)
        self._retiring_since_ms = {}  # By site and the retirement's start in the log's time.

    def start(self):
        self._recreate_periodically()
        self._send_random_command()

    def ask(self, host, command, then=lambda: None):
        """`then` is called if the change is answered as made."""
        if host is not None:
            host.now(host.life, host.feed, self._arrive, host, command, then)

    def ask_anything(self, host, tenant):
        if not host.is_up:
            return
        command = random_commands.any_command(self._random, host.site, host.core.state, tenant)
        self.ask(host, command)
        if isinstance(command, StartReplay) and self._random.random() < 0.4:
            self.ask(host, CancelReplay(tenant, command.queue))  # Later, it would have finished.

    def recreate_missing(self, site, tenant):
        if (leader := site.leader) is None:
            return
        if changes := random_commands.missing_definitions(site, leader.core.state, tenant):
            self.ask(leader, random_commands.bundle(changes))

    def until_tenants_complete(self):
        for site in self._world.sites:
            if site.leader is not None and site.leader.core.status.is_isolated:
                return f"{site.name} has not been resumed"
            if site.leader is not None and site.leader.core.state.retirement is not None:
                return f"{site.name} is still retiring"
            for tenant in TENANTS:
                if site.leader is None or random_commands.missing_definitions(
                    site, site.leader.core.state, tenant
                ):
                    return f"{site.name} lacks a part of {tenant}"
        return None

    def _arrive(self, host, command, then):
        core, checks, name = host.core, self._world.checks, f"request{next(self._numbers)}"
        audit = AuditEntry(core.clock.wall_ms, host.name, "change", "", "admin", "", name, "ok")
        change = host.gateway.change_request(audit)
        now, reads_first = self._events.now, self._random.random() < 0.2
        leeway_ms = PROMPT_MS * (1 + reads_first) + STARTING_MS * (not core.batcher.has_caught_up)
        request = Request(name, command, now, change, seen_by=now + leeway_ms / 1000)
        checks.requests[name] = request

        def commit(result=None):
            is_awaited = self._events.now < request.asked_at + TIME_OUT_MS / 1000
            if is_awaited and not isinstance(result, Problem):
                request.sent_ms, request.sent_at = checks.log_ms(host.site), self._events.now
                change.commit(command, done)

        def done(result):
            if isinstance(result, Problem):
                self._events.counts[f"requests answered {result.code}"] += 1
            elif not is_refusal(command, result):
                checks.request_succeeded(request, core)
                self._events.after(0, then)

        self._events.note("requests", name, "at", host, command)
        if reads_first:  # Some of the API's routes read before they write.
            change.catch_up(commit)
        else:
            commit()

    def _send_random_command(self):
        self._events.after(self._random.uniform(0.05, 0.7), self._send_random_command)
        if self.is_sending_commands and (
            hosts := [host for host in self._world.hosts if host.is_up]
        ):
            self.ask_anything(self._random.choice(hosts), self._random.choice(TENANTS))

    def _recreate_periodically(self):
        self._events.after(self._random.uniform(0.3, 1.2), self._recreate_periodically)
        for site in self._world.sites:
            if site.leader is not None and site.leader.core.status.is_isolated:
                self.ask(site.leader, Resume())
            retirement = site.leader and site.leader.core.state.retirement
            if retirement and self._age_ms(site, retirement) > _RETIRED_MS:
                self.ask(site.leader, SetRetiring(False))
            for tenant in TENANTS:
                self.recreate_missing(site, tenant)

    def _age_ms(self, site, retirement):
        """Go by the true time, since an idle log that a wrong clock has put ahead stands still."""
        now_ms, started_ms = EPOCH_MS + int(self._events.now * 1000), retirement.started_ms
        since_ms = self._retiring_since_ms.setdefault((site, started_ms), min(started_ms, now_ms))
        return now_ms - since_ms
