"""Checks what each log entry changed against what callers had asked for, and when.

The checks read the state, but never use the broker's own code to decide whether a command was late
or a loss was allowed.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.entries import open_entry
from tests.simulator.checks import Checks
from tests.simulator.events import Violation
from tests.simulator.host import EPOCH_MS
from tests.simulator.operations import requests, view
from tests.simulator.operations.site_history import SiteHistory

WORK_QUEUES = "a", "b"  # Each subscribes to data/ and its name.
_LOSSLESS = {*WORK_QUEUES, DEAD_MESSAGE_QUEUE}
_MOVES = commands.Move, commands.MoveBacklog
_VALUE_LATE_MS = 3000


@dataclass(frozen=True, slots=True)
class Login:
    site: object
    life: tuple  # The tenant's identity, as the client's node knew it.
    at: float
    log_ms: int


@dataclass(slots=True)
class _Step:
    """One entry, or all that a restore or a recovery did."""

    history: SiteHistory
    index: int
    before: view.View
    after: view.View
    allowed: list  # The step's requests that could rightly take effect.
    objections: list  # Why the others could not.
    imports: list  # (tenant, message)
    publishes: list
    is_sweep: bool = False  # The step withholds messages, or reclaims them from a forgotten site.

    def __str__(self):
        return f"{self.history.site.name} at index {self.index}"

    def permit(self, may, *thing):
        """Return the step's allowed requests that have a change for which `may` is true."""
        return [each for each in self.allowed if any(may(c, *thing) for c in each.changes)]

    def may_have_emptied(self, tenant):
        """Whether a queue may have been emptied, so that a message came and went in this step."""
        queues = [key[2] for key in self.before.objects if key[:2] == ("queue", tenant)]
        is_rule_gone = self.permit(requests.may_redefine, ("rule", tenant, "post"))
        return is_rule_gone or any(self.permit(requests.may_destroy, tenant, q, -1) for q in queues)

    def violation(self, text):
        return Violation(f"{text}, in {self}")

    def unexplained(self, text):
        """Return a violation that also names the late requests, which are its likely cause."""
        return self.violation("; ".join([*self.objections, text]))


class OperationChecks(Checks):
    def __init__(self, events):
        super().__init__(events)
        self.requests = {}  # By name.
        self.logins = {}  # By client.
        self.data = set()  # The messages that only a consumer or an operator may remove.
        self.wills = set()  # The wills in `data`, which a restored site may publish a second time.
        self.acknowledged = set()  # (site, tenant, queue, sequence, message)
        self.histories = {}  # By incarnation.
        self.present = {}  # The history of each site's present incarnation.
        self._arrived = set()  # (site, tenant, message), in any incarnation.
        self._exported_at = {}
        self._left_outbox = defaultdict(set)  # By the site that the messages were for.
        self._uncommitted = set()  # Exports that only a survivor's log had, and no node applied.
        self._discarded = set()  # The messages that an operator discarded from an outbox.
        self._reclaimed = {}  # By message: the history of the incarnation that had refused it.
        self._retired = set()  # Each finished retirement: the site, and when it began.
        self._highest_epochs = defaultdict(int)

    def log_ms(self, site):
        """The log's time, which never runs back if a lone node's clock has put it ahead."""
        return max(EPOCH_MS + int(self._events.now * 1000), self.present[site].view.now_ms)

    def log_in(self, client, host, tenant):
        life = view.life_of(host.core.state, tenant)
        self.logins[client] = Login(host.site, life, self._events.now, self.log_ms(host.site))

    def login_arrived(self, client, host, tenant):
        """A busy node reads a login late, and may by then know a later tenant of that name."""
        if (life := view.life_of(host.core.state, tenant)) is not None:
            self.logins[client] = replace(self.logins[client], life=life)

    def _agree(self, table, host, index, digest, what):
        """Incarnations of a site use the same indexes for different entries."""
        super()._agree(table, host, (host.core.state.incarnation, index), digest, what)

    def watch(self, host):
        super().watch(host)
        core, compare = host.core, host.core.on_applied

        def on_applied(index, entry):
            compare(index, entry)
            if (history := self.histories.get(core.state.incarnation)) is None:
                history = self._begin(core.state.incarnation, SiteHistory(host.site, 0))
            if index > history.last_index:
                history.entries[index] = entry
                step = self._check_step(history, index, [(index, entry)], core.state)
                self._note_deletions(step)
                self._check_values(step)
                self._check_epochs(step)
                self._check_retirement(step, core.state)
                if step.imports and core.state.is_isolated:
                    raise step.violation("isolation: a restored site took another's messages")

        core.on_applied = on_applied

    def begin_incarnation(self, host, parent, index, tail):
        """Note a restore or recovery, from `index` of an earlier incarnation plus `tail`.

        Later entries are lost, as documented. The site must have everything else.
        """
        history = parent.fork(index, self.present[host.site].rank + 1)
        self._begin(host.core.state.incarnation, history)
        self._check_step(history, tail[-1][0] if tail else index, tail, host.core.state)
        self._uncommitted |= history.exported
        history.exported.clear()  # The lost incarnation numbered the exports in the tail.

    def _begin(self, incarnation, history):
        self.histories[incarnation] = self.present[history.site] = history
        return history

    def _check_step(self, history, index, entries, state):
        before = history.view
        step = _Step(history, index, before, before, [], [], [], [])
        for each in entries:
            self._read(step, *each)
        step.after = view.take(state, history.names, before, self._events.now)
        history.add(index, step.after)
        self._check_definitions(step, state)
        self._check_arrivals(step)
        self._check_departures(step, state)
        self._check_outboxes(step, state)
        self._check_interest(step)
        return step

    def _read(self, step, index, entry):
        time_ms, batch = open_entry(entry)
        for position, name, command in view.messages_in(index, batch):
            step.history.names[position] = name
            listed = step.imports if isinstance(command, commands.Import) else step.publishes
            listed.append((command.tenant, name))
        for command in batch.commands:
            step.is_sweep |= isinstance(command, commands.Withhold) or (
                isinstance(command, commands.Reclaim) and command.is_forgotten
            )
            audit = command.audit if isinstance(command, commands.Guard) else None
            if request := audit and self.requests.get(audit.action):  # Else a client sent it.
                applied_ms = max(time_ms, step.before.now_ms)
                if objection := request.objection(step.before, applied_ms, self._events.now):
                    step.objections.append(objection)
                else:
                    step.allowed.append(request)

    def request_succeeded(self, request, core):
        """Call as the request is answered. This covers changes that leave the view as it was."""
        state = core.state
        before = self.histories[state.incarnation].view_at(state.history.index - 1)
        if objection := request.objection(before, state.now_ms, self._events.now):
            raise Violation(objection)
        _check_audited([request], state)

    def message_accepted(self, name, tenant, queue, outcome):
        """Call once the message's entry has been checked."""
        if name in self._uncommitted:
            raise Violation(f"loss: {name} was accepted, though its export is in doubt")
        history = self.histories[outcome.incarnation]
        before, after = history.view_at(outcome.index - 1), history.view_at(outcome.index)
        key = "queue", tenant, queue
        batch = open_entry(history.entries[outcome.index])[1]
        is_alone = not any(getattr(each, "audit", None) for each in batch.commands)
        is_kept = any(each[1] == queue and each[3] == name for each in after.queued)
        # With a request in the same entry, the queue may have gone or been emptied at once.
        if key in before.objects and is_alone and not is_kept:
            raise Violation(f"loss: {name} was accepted, and never reached {tenant}/{queue}")
        self.answered(name, "accepted", outcome.index)

    def _note_deletions(self, step):
        """Note when tenants are deleted and recreated: earlier exports are not for the new one.

        Only a deletion that the site knows of separates a tenant from a later one of the same name.
        If a restore lost the tenant, whoever creates it again is rebuilding it, and expects its
        backlog.
        """
        history = step.history
        for kind, name in (key for key in step.before.born | step.after.born if len(key) == 2):
            old, new = step.before.life(name), step.after.life(name)
            if kind == "tenant" and old != new and (old or name in history.deleted_tenants):
                history.deleted_tenants.add(name)
                history.tenant_deletions.append((step.index, name, self._events.now))

    def _check_definitions(self, step, state):
        before, after = step.before.objects, step.after.objects
        if before == after or not before:
            return
        for key in sorted(before.keys() | after.keys()):
            if before.get(key) != after.get(key):
                if not (causes := step.permit(requests.may_redefine, key)):
                    raise step.unexplained(f"{key} changed with no request that may change it")
                _check_audited(causes, state)

    def _check_arrivals(self, step):
        site, before, after = step.history.site, step.before, step.after
        messages = {(each[0], each[3]) for each in after.queued - before.queued}
        messages.update((each[0], each[3]) for each in after.outgoing - before.outgoing)
        messages.update(
            (key[0], name) for key, name in after.values.items() - before.values.items()
        )
        clients = {(tenant, name[0]) for tenant, name in messages} | (after.traces - before.traces)
        for tenant, client in sorted(clients):
            login = self.logins.get(client)  # A rule's worker has none.
            if login and login.site is site and login.life != after.life(tenant):
                raise step.violation(f"namesake: {client} of an earlier {tenant} reached this one")
        for tenant, name in sorted(messages):
            if name in self.data and self.logins[name[0]].site is not site:
                self._import(step, tenant, name)
                if self._exported_at[name] < step.history.last_deletion_at(tenant):
                    raise step.violation(f"namesake: {name} was exported for an earlier {tenant}")
        for tenant, name in step.imports:
            if (tenant, name) not in messages and step.may_have_emptied(tenant):
                self._arrived.add((site, tenant, name))

    def _import(self, step, tenant, name):
        self._arrived.add((step.history.site, tenant, name))
        step.history.imported.setdefault(name, (step.index, step.after.life(tenant)))

    def _check_departures(self, step, state):
        site, came = step.history.site, step.after.queued - step.before.queued
        for place in sorted(step.before.queued - step.after.queued):
            tenant, queue, sequence, name = place
            if queue not in _LOSSLESS or (site, *place) in self.acknowledged:
                continue
            if any(each[3] == name and each[1] in _LOSSLESS for each in came):
                self._events.counts["messages dead-lettered or moved"] += 1
                continue
            causes = step.permit(requests.may_destroy, tenant, queue, sequence)
            if not (causes := causes or _destroyed_on_arrival(step, tenant, queue)):
                raise step.unexplained(f"loss: {name} left {tenant}/{queue} unconsumed")
            _check_audited(causes, state)
            self._events.counts["messages destroyed by an operator"] += 1

    def _check_outboxes(self, step, state):
        history, before, after = step.history, step.before, step.after
        far = next((site for site in self.present if site is not history.site), None)
        for *_, name in after.outgoing - before.outgoing:
            self._exported_at[name] = self._events.now
            history.exported.add(name)
        for tenant, name in step.publishes if far else ():
            if step.permit(requests.may_discard, tenant):  # The message may have come and gone.
                self._left_outbox[far].add((history, tenant, None, name))
        dead = {each[3] for each in after.queued - before.queued if each[1] == DEAD_MESSAGE_QUEUE}
        kept = {each[3] for each in after.queued - before.queued if each[1] in WORK_QUEUES}
        for tenant, _, number, name in sorted(before.outgoing - after.outgoing):
            self._left_outbox[far].add((history, tenant, number, name))
            if name not in self.data:
                continue
            if causes := step.permit(requests.may_discard, tenant):
                _check_audited(causes, state)
                self._discarded.add(name)
            elif (causes := step.permit(requests.may_move_out, tenant, far.name)) and (
                name in kept or _destroyed_on_arrival(step, tenant, f"#OUTBOX/{far.name}")
            ):
                _check_audited(causes, state)
                self._events.counts["messages moved out of an outbox"] += 1
                self._discarded.add(name)
            elif name in dead or step.permit(requests.may_destroy, tenant, DEAD_MESSAGE_QUEUE, -1):
                self._events.counts["messages reclaimed from an outbox"] += name in dead
                self._reclaimed[name] = self.present[far]
                if step.is_sweep:
                    self._events.counts["messages swept from an outbox"] += name in dead
                    self._discarded.add(name)
            elif (far, tenant, name) in self._arrived:
                history.released.add((tenant, name))
            elif not self._was_given_up(name, far):
                raise step.unexplained(f"loss: {name} left an outbox, and never reached {far.name}")

    def _was_given_up(self, name, far):
        """A restore brings back what a lost incarnation had discarded or reclaimed.

        The other site may have been told that the message was gone. That site has then counted it
        as missed and will not take it. The message can be reclaimed again only if the other site
        refused it and still knows so. A recovery keeps entries that were never committed, whose
        outbox numbers the lost majority may have used for other messages. No node applied those
        entries, so nobody was told "accepted".

        A recovery keeps entries that were never committed, whose outbox numbers the lost majority
        may have used for other messages. No node applied those, so nobody was told "accepted".
        """
        if name in self._uncommitted:
            return self.fates.get(name, ("unknown",))[0] != "accepted"
        is_forgotten = self._reclaimed.get(name, self.present[far]) is not self.present[far]
        return name in self._discarded or is_forgotten

    def _check_interest(self, step):
        newest = step.history.newest_interest
        for site, incarnation in step.after.interest.items():
            if incarnation in self.histories:
                if (rank := self.histories[incarnation].rank) < newest.get(site, 0):
                    raise step.violation(f"interest: {site}'s went back to an earlier incarnation")
                newest[site] = rank

    def _check_values(self, step):
        for key, name in sorted(step.after.values.items() - step.before.values.items()):
            if key not in step.before.values:
                continue
            new, old = self.logins[name[0]], self.logins[step.before.values[key][0]]
            late_ms = step.after.now_ms - new.log_ms - requests.SLACK_MS
            is_older = old.log_ms - new.log_ms > requests.SLACK_MS
            if new.site is step.history.site and is_older and late_ms > _VALUE_LATE_MS:
                raise step.violation(f"late value: {name} replaced a newer one at {key}")

    def _check_epochs(self, step):
        for tenant, queue, epoch in sorted(step.after.epochs - step.before.epochs):
            key = step.history.site, tenant, queue
            if epoch <= (highest := self._highest_epochs[key]):
                raise step.violation(f"epochs: {tenant}/{queue} gave out {epoch} after {highest}")
            self._highest_epochs[key] = epoch

    def _check_retirement(self, step, state):
        """When a site tells the others to forget it, nothing may wait in either direction."""
        site, retirement = step.history.site, state.retirement
        if not (retirement and retirement.is_drained):
            return
        if (site, retirement.started_ms) in self._retired:
            return
        self._retired.add((site, retirement.started_ms))
        self._events.counts["sites retired"] += 1
        waiting = set(step.after.outgoing)
        for far, history in self.present.items():
            # A forgotten site is not waited for, and a restored one gets old outboxes back.
            is_awaited = far.name in state.sites and state.sites[far.name].is_known
            if far is not site and is_awaited and not history.rank:
                waiting |= history.view.outgoing
        if waiting:
            raise step.violation(f"retirement: {min(waiting)} still waits in an outbox")

    def wrong_missed(self, site, origin):
        """Say how `missed` is wrong, or return None. Call once the outboxes are empty.

        `missed` counts at least the messages that the origin released because a lost incarnation
        had them, while both tenants are still the same. As documented, that is only what the origin
        sent since its own last restore or recovery. `missed` counts at most the messages that left
        the origin's outboxes and are not known to have arrived.
        """
        here, there = self.present[site], self.present[origin]
        had = {
            (name, life)
            for history in self.histories.values()
            for name, (_, life) in history.imported.items()
            if history.site is site
        }
        least = sum(
            name in there.exported
            and name not in here.imported
            and (name, here.view.life(tenant)) in had
            and self.logins[name[0]].life == there.view.life(tenant)
            for tenant, name in there.released
        )
        most = sum(
            name in self.wills or name not in here.imported for *_, name in self._left_outbox[site]
        )
        missed = site.leader.core.state.sites[origin.name].missed
        if least <= missed <= most:
            return None
        return f"missed: {site.name} counts {missed} of {origin.name}'s, for {least} to {most}"


def _check_audited(causes, state):
    actions = {entry.action for entry in state.audit.entries() if entry.kind == "change"}
    if not any(request.name in actions for request in causes):
        raise Violation(f"audit: {causes[0]} took effect, and has no entry")


def _destroyed_on_arrival(step, tenant, queue):
    """A message may be rejected or moved, and then be destroyed there in the same entry."""
    moves = [c for each in step.allowed for c in each.changes if isinstance(c, _MOVES)]
    targets = [move.target for move in moves if (move.tenant, move.queue) == (tenant, queue)]
    return [
        request
        for target in (DEAD_MESSAGE_QUEUE, *targets)
        for request in step.permit(requests.may_destroy, tenant, target, -1)
    ]
