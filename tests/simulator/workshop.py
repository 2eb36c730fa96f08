"""Queues with every setting, their clients and an operator, at one site of a simulated mesh."""

from collections import defaultdict

from meshmq import envelope, wire
from meshmq.envelope import Header
from meshmq.topics import ENDPOINT_PREFIX, TEMPORARY_PREFIX
from meshmq.wire import Verdict
from node.broker import commands
from node.broker.replay import ReplayPlan
from node.broker.settings import QueueChanges, ReplayLogSettings
from node.scanning import browsing
from tests.simulator.checks import body_of, name_in
from tests.simulator.clients import Client, Outcome, Publisher
from tests.simulator.events import Violation

TENANT = "default"
JOB, VALUE = "work/job", "work/value"
ENDPOINT, TEMPORARY = ENDPOINT_PREFIX + "red", TEMPORARY_PREFIX + "mine"
RED, NOT_RED = "colour = 'red'", "colour <> 'red'"

QUEUES = {
    "failed": QueueChanges(),
    "jobs": QueueChanges(
        "non-exclusive",
        (JOB,),
        order_by_key=True,
        max_redeliveries=1,
        redelivery_delay_ms=30,
        ack_timeout_ms=500,
        dead_letter_queue="failed",
    ),
    "latest": QueueChanges(subscriptions=(VALUE,), last_value="per-key"),
    "lossy": QueueChanges(subscriptions=(VALUE,), max_messages=3, overflow="drop-oldest"),
    "colours": QueueChanges("non-exclusive", (VALUE,)),
    "history": QueueChanges(subscriptions=(VALUE,), max_messages=60, overflow="refuse"),
    ENDPOINT: QueueChanges(subscriptions=(VALUE,), selector=RED),
}


class Workshop:
    def __init__(self, world, site):
        self.site = site
        self.headers = {}  # By the message's name, as are the rest.
        self.fates = {}
        self.verdicts = defaultdict(lambda: defaultdict(set))  # By queue first.
        self.reasons = defaultdict(set)
        self.overtaken = set()  # Jobs whose successor came while they were unsettled.
        self.history = {}  # The name at each sequence.
        self._world = world
        self._events = world.events
        self._random = world.events.random
        self._is_closing = False

    def definitions(self):
        log = ReplayLogSettings(max_age_ms=3_600_000, subscriptions=(VALUE,))
        queues = [commands.PutQueue(TENANT, name, each, True) for name, each in QUEUES.items()]
        return [commands.PutReplayLog(TENANT, log), *queues]

    def open(self):
        """Returns the publisher, which may be at another site, and then the other clients."""
        world, site = self._world, self.site
        wanted = [(name, "") for name in (*QUEUES, "jobs", TEMPORARY) if name != "colours"]
        wanted += ("colours", RED), ("colours", NOT_RED)
        self._workers = [Worker(world, site, self, *each) for each in wanted]
        self._events.after(0.3, self._operate)
        return [Source(world, world.sites[0], self), *self._workers]

    def answered(self, name, fate, detail):
        if fate == "refused" and detail not in ("queue-full", "disk-full", "not-sent"):
            raise Violation(f"{name} was refused with {detail}")
        self.fates[name] = fate

    def delivered(self, worker, frame, offset, now_ms):
        name, queue = name_in(frame.envelopes[offset]), worker.queue
        header = self.headers[name]
        is_red = dict(header.properties).get("colour") == "red"
        if (selector := RED if queue == ENDPOINT else worker.selector) and is_red != (
            selector == RED
        ):
            raise Violation(f"selector: {queue} gave {name} to {selector}")
        if queue == "jobs":
            self._check_job(name, header, frame, now_ms)
        elif queue == "history" and self.history.setdefault(frame.sequence + offset, name) != name:
            raise Violation(f"agreement: history has two messages at {frame.sequence + offset}")
        elif queue == "failed":
            if frame.dead_letter is None or frame.dead_letter.queue != "jobs":
                raise Violation(f"dead letter: {name} came with {frame.dead_letter}")
            self.reasons[name].add(frame.dead_letter.reason)
        return name

    def _check_job(self, name, header, frame, now_ms):
        # An import's delay counts from the earlier of two sites' times, so both must be right.
        origin, site = self._world.sites[0], self.site
        is_astray = site.wrong_clock is not None and not site.outvotes_a_wrong_clock
        is_timely = site is origin or not (origin.wrong_clock or is_astray)
        if is_timely and header.delay_ms and now_ms < frame.stamp.time_ms + header.delay_ms:
            raise Violation(f"time: {name} was delivered before it was due")
        if frame.failures > QUEUES["jobs"].max_redeliveries:
            raise Violation(f"redelivery: {name} came after {frame.failures} failures")
        for other, before in self.headers.items() if not header.delay_ms else ():
            is_ahead = other < name and before.key == header.key and not before.delay_ms
            if is_ahead and not self.verdicts["jobs"][other] & {Verdict.ACK, Verdict.REJECT}:
                self.overtaken.add(other)

    def _submit(self, command):
        if hosts := [each for each in self.site.hosts if each.is_up]:
            host = self._random.choice(hosts)
            host.feed(host.core.batcher.submit, command)

    def _operate(self):
        if self._is_closing:
            return
        random = self._random
        self._events.after(random.uniform(0.1, 0.8), self._operate)
        choices = {
            commands.StartReplay: 3,
            commands.CancelReplay: 1,
            commands.PutQueue: 3,
            commands.Purge: 1,
            commands.Move: 4,
        }
        match random.choices(list(choices), list(choices.values()))[0]:
            case commands.StartReplay:
                self._submit(commands.StartReplay(TENANT, "history", ReplayPlan()))
            case commands.CancelReplay:
                self._submit(commands.CancelReplay(TENANT, "history"))
            case commands.PutQueue:
                self._pause(random.random() < 0.6)
            case commands.Purge:
                self._submit(commands.Purge(TENANT, "lossy"))
            case commands.Move if (host := random.choice(self.site.hosts)).is_up:
                host.now(host.life, host.feed, self._send_back, host.core)

    def _pause(self, is_paused):
        for name in ("latest", "lossy", "failed"):
            self._submit(
                commands.PutQueue(TENANT, name, QueueChanges(delivery_paused=is_paused), False)
            )

    def _send_back(self, core):
        def found(result):
            for origin, messages in getattr(result, "by_origin", {}).items():
                for start, end, _ in messages:
                    self._note_dead(core, failed.backlog, start, end)
                core.batcher.submit(
                    commands.Move(TENANT, "failed", failed.id, origin, False, messages)
                )

        if failed := core.state.find_queue(TENANT, "failed"):
            job = browsing.dead_letters(core.bodies, failed.backlog, 0, failed.backlog.end, bool)
            core.jobs.start(job, found)

    def _note_dead(self, core, backlog, start, end):
        for sequence in (each for each in range(start, end) if each in backlog.held):
            _, (packed,) = core.bodies.run_at(backlog.positions(sequence, sequence + 1), 0, None)
            self.reasons[name_in(packed)].add(backlog.dead_letter(sequence).reason)

    def until_drained(self):
        """Stop the operator, resume every queue, and let the temporary one end."""
        self._is_closing = True
        if (leader := self.site.leader) is None:
            return "the workshop's site has no leader"
        for worker in self._workers:
            worker.is_careful = True
        queues = leader.core.state.tenants[TENANT].queues
        if any(each.settings.delivery_paused for each in queues.values()):
            self._pause(False)
            return "a queue is paused"
        if TEMPORARY in queues:
            next(each for each in self._workers if each.queue == TEMPORARY).retire()
            return "the temporary queue has not ended"
        return "a replay is under way" if queues["history"].is_replaying else None

    def finish(self):
        queues = self.site.leader.core.state.tenants[TENANT].queues
        accepted = [name for name, fate in self.fates.items() if fate == "accepted"]
        values = [name for name in accepted if self.headers[name].properties]
        self._check_jobs([name for name in accepted if name not in values])
        red = [name for name in values if dict(self.headers[name].properties)["colour"] == "red"]
        # A message whose outcome is unknown may have become a key's last value.
        sent = [
            name
            for name, fate in self.fates.items()
            if fate != "refused" and self.headers[name].properties
        ]
        last = {self.headers[name].key: name for name in sorted(sent)}.values()
        for queue, names in {
            "colours": values,
            ENDPOINT: red,
            "latest": set(last) & set(values),
        }.items():
            if lost := [name for name in names if Verdict.ACK not in self.verdicts[queue][name]]:
                raise Violation(f"loss: {queue} never gave out {lost}")
        counters = queues["lossy"].counters
        missing = [name for name in values if Verdict.ACK not in self.verdicts["lossy"][name]]
        if len(missing) > counters.dropped + counters.removed:
            raise Violation(f"loss: lossy lost {len(missing)}, and counts {counters}")
        self._check_history(queues["history"].replay, values)
        for queue in queues.values():
            for what in (
                "timed_out",
                "expired",
                "dropped",
                "superseded",
                "dead_lettered",
                "removed",
            ):
                self._events.counts[f"messages {what.replace('_', ' ')}"] += getattr(
                    queue.counters, what
                )
        self._submit(commands.PutReplayLog(TENANT, None))

    def _check_jobs(self, accepted):
        for name in accepted:
            verdicts, reasons = self.verdicts["jobs"][name], self.reasons[name]
            if Verdict.ACK not in verdicts and not self.verdicts["failed"][name]:
                raise Violation(f"loss: {name} was neither acknowledged nor dead-lettered")
            if name in self.overtaken and not reasons:
                raise Violation(f"order: the next message with the key of {name} overtook it")
            is_early = "expired" in reasons and not self.headers[name].ttl_ms
            if is_early or ("rejected" in reasons and Verdict.REJECT not in verdicts):
                raise Violation(f"dead letter: {name} was given the reasons {reasons}")

    def _check_history(self, replay, accepted):
        self._events.counts[f"last replays {replay.state if replay else 'never begun'}"] += 1
        has_aged = self.site.wrong_clock is not None and not self.site.outvotes_a_wrong_clock
        if has_aged or (replay is not None and replay.state == "failed"):
            return  # A lone node whose clock leaps a day ahead rightly trims its log by age.
        start = replay.start if replay else 0
        names = [name for sequence, name in sorted(self.history.items()) if sequence >= start]
        if names != sorted(set(names)) or not set(accepted) <= set(names):
            raise Violation(f"replay: history had a gap or a repeat: {names}")


class Source(Publisher):
    def __init__(self, world, site, workshop):
        super().__init__(world, site, "source", 30)
        self._checks = workshop

    def burst(self):
        random = self._random
        for _ in range(random.randint(2, 9)):
            name, key = (self.name, next(self._numbers)), random.choice("abcd")
            if (topic := random.choice([JOB, VALUE])) == VALUE:
                header = Header((("colour", random.choice(["red", "blue"])),), key)
            else:
                delay_ms, ttl_ms = (random.choice([None] * 5 + [each]) for each in (300, 20))
                header = Header(
                    key=key, priority=random.choice([None, 0, 9]), delay_ms=delay_ms, ttl_ms=ttl_ms
                )
            self._checks.headers[name] = header
            packed = envelope.pack(topic.encode(), envelope.encode_header(header), body_of(name, 9))
            self.producer.add(packed, (True, False), Outcome(self._checks, name), self._events.now)
        self._send()


class Worker(Client):
    def __init__(self, world, site, workshop, queue, selector):
        super().__init__(world, site, f"{queue} {selector}")
        self.queue = queue
        self.selector = selector
        self.is_careful = False
        self._workshop = workshop
        self._is_retired = False

    def retire(self):
        """It never comes back, so its queue must end by the grace period."""
        if not self._is_retired:
            self._is_retired = True
            self.leave()

    def welcomed(self):
        create = wire.Blueprint((VALUE,), 400) if self.queue == TEMPORARY else None
        if not (create and (self._is_retired or self.is_careful)):
            credit = self._random.choice([2, 50])
            self.socket.send(wire.Consume(1, self.queue, credit, self.selector, create=create))

    def left(self):
        pass

    def receive(self, frame):
        if isinstance(frame, wire.Deliver):
            core = self.socket.host.core
            now_ms = (
                core.state.now_ms if core and self.socket.life == self.socket.host.life else 2**62
            )
            for offset in range(len(frame.envelopes)):
                name = self._workshop.delivered(self, frame, offset, now_ms)
                is_late = (
                    self.queue == "jobs" and not self.is_careful and self._random.random() < 0.02
                )
                self._events.after(
                    0.7 if is_late else 0.01, self._settle, self.socket, frame, offset, name
                )
        elif isinstance(frame, wire.Done) and frame.problem is not None:
            if self.queue != TEMPORARY:
                raise Violation(f"{self.name} was turned away: {frame.problem}")
            self._events.counts[f"temporary queues lost: {frame.problem.code}"] += 1
            self.leave()

    def _settle(self, socket, frame, offset, name):
        if socket is self.socket:
            verdict, at = Verdict.ACK, frame.sequence + offset
            if self.queue == "jobs" and not self.is_careful:
                (verdict,) = self._random.choices(list(Verdict), [70, 20, 5, 5])
            self._workshop.verdicts[self.queue][name].add(verdict)
            socket.send(wire.Settle(0, 1, frame.epoch, verdict, [(at, at + 1)]))
