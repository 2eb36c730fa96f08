"""The queue workload: queues with every setting, their clients and an operator, at one site."""

from collections import defaultdict
from math import inf

from meshmq import envelope, wire
from meshmq.envelope import Header
from meshmq.topics import DEAD_MESSAGE_QUEUE, ENDPOINT_PREFIX, SESSION_PREFIX, TEMPORARY_PREFIX
from meshmq.wire import MessageDisposition
from meshmq_node.delivery.scanning import browsing
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import replay_commands
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import QueueChanges, ReplayLogSettings
from tests.simulator.checks import body_of, check_refusal, name_in
from tests.simulator.clients import Client, Publisher
from tests.simulator.dead_letters import UNREPLAYED, DeadLetters
from tests.simulator.events import Violation
from tests.simulator.queue_workload_log import QueueWorkloadLog

TENANT = "default"
JOB, VALUE = "work/job", "work/value"
ENDPOINT, TEMPORARY = ENDPOINT_PREFIX + "red", TEMPORARY_PREFIX + "mine"
RED, NOT_RED = "colour = 'red'", "colour <> 'red'"
COLOURED = "colour IS NOT NULL"
GRACES_MS = [400, 3000]
TTLS_MS = [None] * 5 + [20]
DISPOSITION_WEIGHTS = [70, 20, 5, 5]
_LOG_AGE_MS = 3_600_000

QUEUES = {
    "failed": QueueChanges(),
    UNREPLAYED: QueueChanges(),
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
    "history": QueueChanges(subscriptions=(VALUE,), max_messages=60, dead_letter_queue=UNREPLAYED),
    # Jobs are not logged, so no replay brings them back.
    "mixed": QueueChanges(subscriptions=(JOB, VALUE), dead_letter_queue=UNREPLAYED),
    ENDPOINT: QueueChanges(subscriptions=(VALUE,), selector=RED),
}


class QueueWorkload:
    def __init__(self, world, site):
        self.site = site
        self.headers = {}  # This and the next tables are keyed by the message's name.
        self.fates = {}
        self.dispositions = defaultdict(lambda: defaultdict(set))  # By queue first.
        self.reasons = defaultdict(set)
        self.overtaken = set()  # Jobs whose successor came while they were unsettled.
        self.connections = {}
        self.history = {}  # The name at each sequence.
        self.grace_ms = world.events.random.choice(GRACES_MS)
        self.log = QueueWorkloadLog(self.headers, TEMPORARY, self.grace_ms, _LOG_AGE_MS)
        self.dead_letters = DeadLetters(self, TENANT, world.events)
        self.temporary_consumer = None
        world.checks.on_new_entry.append(self._applied)
        self._world = world
        self._events = world.events
        self._random = world.events.random
        self._is_closing = False

    def definitions(self):
        log = ReplayLogSettings(max_age_ms=_LOG_AGE_MS, subscriptions=(VALUE,))
        queues = [commands.PutQueue(TENANT, name, each, True) for name, each in QUEUES.items()]
        # The MQTT workload's sessions must survive every fault, so they cannot have a small quota.
        quota = [] if self._world.has_mqtt_workload else [self.dead_letters.quota()]
        return [commands.PutReplayLog(TENANT, log), *queues, *quota]

    def open(self):
        """Returns the publisher, which may be at another site, and then the other clients."""
        world, site = self._world, self.site
        wanted = [(name, "") for name in (*QUEUES, "jobs", TEMPORARY) if name != "colours"]
        wanted += ("colours", RED), ("colours", NOT_RED), (DEAD_MESSAGE_QUEUE, COLOURED)
        self._consumers = [WorkloadConsumer(world, site, self, *each) for each in wanted]
        self.temporary_consumer = next(each for each in self._consumers if each.queue == TEMPORARY)
        self._events.after(0.3, self._operate)
        return [WorkloadPublisher(world, world.sites[0], self), *self._consumers]

    def _applied(self, host, index, entry, batch):
        if host.site is self.site:
            state = host.core.state
            self.log.applied(state.tenants[TENANT], index, state.now_ms, batch)
            self.dead_letters.applied(state.tenants[TENANT])

    def answered(self, name, fate, detail):
        if fate == "refused":
            # Of the queues that refuse, only `history` has a limit, and it takes no jobs.
            origin = self._world.sites[0]
            may_be_full = origin is self.site and bool(self.headers[name].properties)
            check_refusal(name, detail, origin, may_be_full=may_be_full)
        self.fates[name] = fate

    def delivered(self, consumer, frame, offset):
        name, queue = name_in(frame.envelopes[offset]), consumer.queue
        header = self.headers[name]
        is_red = dict(header.properties).get("colour") == "red"
        selector = RED if queue == ENDPOINT else consumer.selector
        if selector in (RED, NOT_RED) and is_red != (selector == RED):
            raise Violation(f"selector: {queue} gave {name} to {selector}")
        self.dead_letters.delivered(queue, name, frame.sequence + offset, frame.dead_letter)
        if queue == "jobs":
            self._check_job(name, header, frame, self.log.jobs[frame.sequence + offset])
        elif queue == "history" and self.history.setdefault(frame.sequence + offset, name) != name:
            raise Violation(f"agreement: history has two messages at {frame.sequence + offset}")
        elif queue == "failed":
            if frame.dead_letter is None or frame.dead_letter.queue != "jobs":
                raise Violation(f"dead letter: {name} came with {frame.dead_letter}")
            self.reasons[name].add(frame.dead_letter.reason)
        return name

    def _check_job(self, name, header, frame, job):
        # A delay counts from the origin's stamp, unless this site's time is still short of that.
        due_ms = min(frame.stamp.time_ms, job.arrived_ms) + (header.delay_ms or 0)
        if job.handed_ms < due_ms:
            raise Violation(f"time: {name} was delivered before it was due")
        if frame.failures > QUEUES["jobs"].max_redeliveries:
            raise Violation(f"redelivery: {name} came after {frame.failures} failures")
        # A delayed job joins its key's order when it is due, which only the log can tell.
        for other, before in self.headers.items() if not header.delay_ms else ():
            is_ahead = other < name and before.key == header.key and not before.delay_ms
            if is_ahead and not self.dispositions["jobs"][other] & {
                MessageDisposition.ACK,
                MessageDisposition.REJECT,
            }:
                self.overtaken.add(other)

    def _submit(self, *listed):
        if hosts := [each for each in self.site.hosts if each.is_up]:
            host = self._random.choice(hosts)
            for command in listed:
                host.feed(host.core.batcher.submit, command)

    def _replay_or_leave_sessions(self):
        """Replay into a queue that holds messages, or leave MQTT sessions behind."""
        random, host = self._random, self._random.choice(self.site.hosts)
        if random.random() < 0.6:
            start = commands.StartReplay(TENANT, "mixed", ReplayPlan())
            cancel = commands.CancelReplay(TENANT, "mixed")
            self._submit(*random.choice([[start], [start], [cancel], [start, cancel]]))
        elif host.is_up and not self._world.has_mqtt_workload:
            host.feed(self.dead_letters.leave_sessions, host.core, VALUE)

    def _operate(self):
        if self._is_closing:
            return
        random = self._random
        self._events.after(random.uniform(0.1, 0.8), self._operate)
        self._replay_or_leave_sessions()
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
        for name in ("latest", "lossy", "failed", "mixed"):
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
            job = browsing.dead_letters(core.reader, failed.backlog, 0, failed.backlog.end, bool)
            core.jobs.start(job, found)

    def _note_dead(self, core, backlog, start, end):
        for sequence in (each for each in range(start, end) if each in backlog.held):
            _, (packed,) = core.reader.run_at(backlog.positions(sequence, sequence + 1), 0, None)
            self.reasons[name_in(packed)].add(backlog.dead_letter(sequence).reason)

    def until_drained(self):
        """Stop the operator, resume every queue, and let the temporary one end."""
        self._is_closing = True
        if (leader := self.site.leader) is None:
            return "the queue workload's site has no leader"
        for consumer in self._consumers:
            consumer.only_acknowledges = True
        queues = leader.core.state.tenants[TENANT].queues
        if any(each.settings.delivery_paused for each in queues.values()):
            self._pause(False)
            return "a queue is paused"
        if absent_sessions := [
            name for name in queues if name.startswith(f"{SESSION_PREFIX}sleeper")
        ]:
            self._submit(*(commands.DeleteQueue(TENANT, name) for name in absent_sessions))
            return "an absent session has not ended"
        if TEMPORARY in queues:
            if not queues[TEMPORARY].backlog.count:
                self.temporary_consumer.retire()
            return "the temporary queue has not ended"
        is_replaying = any(each.is_replaying for each in queues.values())
        return "a replay is under way" if is_replaying else None

    def finish(self):
        queues = self.site.leader.core.state.tenants[TENANT].queues
        accepted = [name for name, fate in self.fates.items() if fate == "accepted"]
        self._check_jobs([name for name in accepted if not self.headers[name].properties])
        # The values include those that were stored though their outcome is unknown.
        values = [name for name, _, _ in self.log.values]
        if lost := {name for name in accepted if self.headers[name].properties} - set(values):
            raise Violation(f"loss: {sorted(lost)} were accepted, and never logged")
        if values != sorted(set(values)) or "refused" in map(self.fates.get, values):
            raise Violation(f"replay: the log has a repeat, a stray or a refused one: {values}")
        red = [name for name in values if dict(self.headers[name].properties)["colour"] == "red"]
        last = {self.headers[name].key: name for name in values}.values()
        for queue, names in {"colours": values, ENDPOINT: red, "latest": last}.items():
            if lost := self._unacknowledged(queue, names):
                raise Violation(f"loss: {queue} never gave out {lost}")
        counters, missing = queues["lossy"].counters, self._unacknowledged("lossy", values)
        gone = counters.dropped + counters.removed
        # Fewer may be missing than were dropped or removed, since a message may be purged while its
        # acknowledgement is in flight.
        if len(missing) > gone or counters.acknowledged + gone != len(values):
            raise Violation(f"loss: lossy lost {len(missing)}, and counts {counters}")
        self._check_temporary()
        self.dead_letters.finish({"history": values, "mixed": accepted})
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

    def _unacknowledged(self, queue, names):
        return [
            name for name in names if MessageDisposition.ACK not in self.dispositions[queue][name]
        ]

    def _check_temporary(self):
        """The temporary queue may lose only what it held when its grace period ran out."""
        for life in self.log.lives:
            # A message in the entry that created or deleted the queue may have come on either side
            # of that change, so those two entries are left out.
            span = range(life.first_index + 1, life.last_index)
            names = [name for name, index, _ in self.log.values if index in span]
            if len(lost := self._unacknowledged(TEMPORARY, names)) > life.depth:
                raise Violation(
                    f"loss: the temporary queue ended with {life.depth}, and lost {lost}"
                )
            self._events.counts["messages through a temporary queue"] += len(names) - len(lost)

    def _check_jobs(self, accepted):
        for name in accepted:
            dispositions, reasons = self.dispositions["jobs"][name], self.reasons[name]
            if MessageDisposition.ACK not in dispositions and not self.dispositions["failed"][name]:
                raise Violation(f"loss: {name} was neither acknowledged nor dead-lettered")
            # The message after a dead letter is rightly delivered. QueueWorkloadLog has checked
            # that it waited.
            if name in self.overtaken and not reasons:
                raise Violation(f"order: the next message with the key of {name} overtook it")
            is_early = "expired" in reasons and not self.headers[name].ttl_ms
            if is_early or (
                "rejected" in reasons and MessageDisposition.REJECT not in dispositions
            ):
                raise Violation(f"dead letter: {name} was given the reasons {reasons}")

    def _check_history(self, replay, values):
        self._events.counts[f"last replays {replay.state if replay else 'never begun'}"] += 1
        starts = sorted({0, *self.log.replays})
        for start, end in zip(starts, [*starts[1:], inf], strict=True):
            names = [name for at, name in sorted(self.history.items()) if start <= at < end]
            if names != sorted(set(names)):
                raise Violation(f"replay: history had a repeat, or lost its order: {names}")
        # Each replay purges the queue, so only the last can be required to have no gap. That replay
        # need not deliver what had aged out of the log. If it was cancelled, it need deliver only
        # the live messages.
        trimmed, logged = self.log.replays[replay.start] if replay else (0, 0)
        failure = replay and replay.failure
        if failure not in (None, replay_commands.CANCELLED):
            raise Violation(f"replay: it failed: {failure}")
        if gap := set(values[logged if failure else trimmed :]) - set(names):
            raise Violation(f"replay: history had a gap: {sorted(gap)}")


class WorkloadPublisher(Publisher):
    def __init__(self, world, site, workload):
        super().__init__(world, site, "source", 30)
        self._checks = workload

    def burst(self):
        random = self._random
        for _ in range(random.randint(2, 9)):
            name, key = (self.name, next(self._numbers)), random.choice("abcd")
            if (topic := random.choice([JOB, VALUE])) == VALUE:
                header = Header((("colour", random.choice(["red", "blue"])),), key)
            else:
                delay_ms, ttl_ms = random.choice([None] * 5 + [300]), random.choice(TTLS_MS)
                header = Header(
                    key=key, priority=random.choice([None, 0, 9]), delay_ms=delay_ms, ttl_ms=ttl_ms
                )
            self._checks.headers[name] = header
            packed = envelope.pack(topic.encode(), envelope.encode_header(header), body_of(name, 9))
            self._add(name, packed)
        self._send()


class WorkloadConsumer(Client):
    def __init__(self, world, site, workload, queue, selector):
        super().__init__(world, site, f"{queue} {selector}")
        self.queue = queue
        self.selector = selector
        self.only_acknowledges = False
        self._workload = workload
        self._is_retired = False
        self._lapses = 0  # How often the temporary queue had ended when it last asked for it.

    def retire(self):
        """Leave for good, so that the temporary queue must end after its grace period."""
        if not self._is_retired:
            self._is_retired = True
            self.leave()

    def welcomed(self):
        workload = self._workload
        create = (
            wire.QueueDeclaration((VALUE,), workload.grace_ms) if self.queue == TEMPORARY else None
        )
        self._lapses = workload.log.lapses
        if not (create and (self._is_retired or self.only_acknowledges)):
            credit = self._random.choice([2, 50])
            self.socket.send(wire.Consume(1, self.queue, credit, self.selector, create=create))

    def left(self):
        pass

    def receive(self, frame):
        if isinstance(frame, wire.Deliver):
            for offset in range(len(frame.envelopes)):
                name = self._workload.delivered(self, frame, offset)
                is_late = (
                    self.queue == "jobs"
                    and not self.only_acknowledges
                    and self._random.random() < 0.02
                )
                self._events.after(
                    0.7 if is_late else 0.01, self._settle, self.socket, frame, offset, name
                )
        elif isinstance(frame, wire.Done) and frame.problem is not None:
            # QueueWorkloadLog has checked that the queue ended only after its grace period.
            has_lapsed = self.queue == TEMPORARY and self._workload.log.lapses > self._lapses
            if not (has_lapsed and frame.problem.code == "queue-not-found"):
                raise Violation(f"{self.name} was turned away: {frame.problem}")
            self._events.counts[f"temporary queues lost: {frame.problem.code}"] += 1
            self.leave()

    def _settle(self, socket, frame, offset, name):
        if socket is self.socket:
            disposition, at = MessageDisposition.ACK, frame.sequence + offset
            if self.queue == "jobs" and not self.only_acknowledges:
                (disposition,) = self._random.choices(list(MessageDisposition), DISPOSITION_WEIGHTS)
            self._workload.dispositions[self.queue][name].add(disposition)
            socket.send(wire.Settle(0, 1, frame.epoch, disposition, [(at, at + 1)]))
