"""The state machine's queues and replays, against a simple model of them."""

from math import inf
from unittest.mock import Mock

import msgspec
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from meshmq import envelope
from meshmq.envelope import Header
from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import MessageDisposition
from meshmq_mesh.versions import NEWEST
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.delivery.scanning.replays import ReplayFeeder
from meshmq_node.statemachine import commands, effects
from meshmq_node.statemachine.entries import make_entry
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, Backlog
from meshmq_node.statemachine.queues.replay import ReplayPlan
from meshmq_node.statemachine.settings import QueueChanges, ReplayLogSettings
from tests.support.invariants import members, unaccounted
from tests.support.queue_model import Consumer, Message, Model
from tests.support.state_machine import TENANT, Site, put, snapshot_of


def maybe(*values):
    return st.sampled_from([None, None, *values])


kinds = st.sampled_from(
    [
        {},
        {"order_by_key": True},
        {"order_by_key": True},
        {"last_value": "one"},
        {"last_value": "per-key"},
    ]
)
options = st.fixed_dictionaries(
    {
        "access": st.sampled_from(["exclusive", "non-exclusive"]),
        "max_messages": maybe(3, 8),
        "overflow": st.sampled_from(["refuse", "drop-oldest"]),
        "ttl_ms": maybe(900),
        "max_redeliveries": maybe(0, 1, 2),
        "redelivery_delay_ms": maybe(40, 100),
        "redelivery_delay_max_ms": st.just(150),
        "ack_timeout_ms": maybe(200),
        "dead_letter_queue": st.sampled_from([DEAD_MESSAGE_QUEUE] * 3 + [None]),
    }
)
headers = st.builds(
    Header,
    key=maybe("a", "a", "b", "c"),
    priority=maybe(None, 0, 9),
    delay_ms=maybe(None, None, 50, 300),
    ttl_ms=maybe(None, None, 120),
)
topics = st.sampled_from(["t"] * 6 + ["unlogged", "other"])
picks = st.integers(0, 100)


class Queues(RuleBasedStateMachine):
    """A second machine takes the same entries, and is restored from its snapshot after each."""

    @initialize(kind=kinds, chosen=options)
    def start(self, kind, chosen):
        self.site, self.twin, self.entries = Site(), Site(), {}
        self.bodies = MessageReader(self.entries.get, lambda index: "life")
        self._apply(commands.RaiseVersion(NEWEST))
        self._apply(put("q", ("t", "unlogged"), **kind, **chosen))
        self._apply(commands.PutReplayLog(TENANT, ReplayLogSettings(subscriptions=("!unlogged",))))
        self.model = Model(self.queue.settings, self.site.now_ms)

    @property
    def queue(self):
        return self.site.state.find_queue(TENANT, "q")

    def _apply(self, command):
        self.twin.now_ms = self.site.now_ms
        result = self.site.run(command)
        batch = msgspec.msgpack.encode(commands.Batch("node", 1, 0, [command]))
        self.entries[self.site.index] = make_entry(self.site.now_ms, batch)
        assert (self.twin.run(command), self.twin.effects) == (result, self.site.effects)
        assert snapshot_of(self.twin.state) == snapshot_of(self.site.state)
        self.twin.restore()
        assert self.twin.state.timers.next_ms == self.site.state.timers.next_ms
        return result

    def _run(self, command, before_ms=None):
        """Call once the model has done its part."""
        result, model = self._apply(command), self.model
        model.pass_time(before_ms or model.now_ms)
        handed = [(run, at) for run in self.site.made(effects.CheckedOut) for at in run.positions]
        for _ in range(2):  # What is dropped may have held others up.
            while handed and any(map(model.next_for, model.consumers)):
                run, position = handed.pop(0)
                message = model.next_for(run.consumer)
                assert message is not None and message.position == position
                history = message.was_delivered, message.failures, None, message.interruptions
                assert run.history == history
                model.hand(message, run.consumer)
            model.start_timers()
            model.drop_overflow()
        assert not handed and not any(map(model.next_for, model.consumers))
        self._compare()
        return result

    def _compare(self):
        queue, model, tenant = self.queue, self.model, self.site.state.tenants[TENANT]
        assert _positions(queue.backlog) == [each.position for each in model.messages]
        dead = tenant.dead_queue.backlog
        reasons = [dead.dead_letter(each).reason for each in members(dead.held)]
        assert sorted(zip(_positions(dead), reasons, strict=True)) == sorted(model.dead)
        assert not unaccounted(queue)
        assert queue.is_replaying == (model.to_replay is not None)
        assert not queue.replay or queue.replay.held == sum(
            each.is_replayed for each in model.messages
        )
        displaced = queue.displaced.backlog if queue.displaced else Backlog()
        assert _positions(displaced) == [each.position for each in model.displaced]
        assert tenant.queued_bytes == queue.backlog.bytes + dead.bytes + displaced.bytes
        assert queue.failing.count == sum(each.failures >= 5 for each in model.messages)
        counts = queue.counters
        gone = counts.acknowledged + counts.dropped + counts.superseded + counts.removed
        gone += displaced.count
        assert (
            counts.received == len(model.messages) + gone + counts.dead_lettered + counts.discarded
        )
        times = [each.due_ms for each in model.messages] + [each.rest_ms for each in model.messages]
        times += [each.expiry_ms for each in model.messages]
        assert self.site.state.timers.next_ms <= min(
            [2**63, *(t for t in times if t > model.now_ms)]
        )

    def _sequence(self, message):
        return members(self.queue.backlog.held)[self.model.messages.index(message)]

    def _consumer(self, number):
        return self.site.state.boots["node"].consumers[number]

    def _prepare(self, sent):
        """Return the model's messages, and the command that publishes them."""
        now_ms, messages = self.model.now_ms, []
        for ordinal, (topic, header) in enumerate(sent):
            due_ms = now_ms + (header.delay_ms or 0)
            position = self.site.index + 1 << ORDINAL_BITS | ordinal
            priority = 4 if header.priority is None else header.priority
            expiry_ms = due_ms + (header.ttl_ms or inf)
            messages.append(Message(position, topic, header.key, priority, due_ms, expiry_ms))
        packed = [
            envelope.pack(topic.encode(), envelope.encode_header(each), b"") for topic, each in sent
        ]
        return messages, commands.Publish(TENANT, "", "", packed)

    def _accepted(self, command):
        outcomes = self._run(command).outcomes
        return [each.problem is None for each in outcomes for _ in range(each.count)]

    @rule(sent=st.lists(st.tuples(topics, headers), min_size=1, max_size=5))
    def publish(self, sent):
        messages, command = self._prepare(sent)
        accepted = list(map(self.model.publish, messages))
        assert self._accepted(command) == accepted

    @rule(sent=st.lists(st.tuples(topics, headers), max_size=4), held_count=st.integers(0, 3))
    def commit(self, sent, held_count):
        held = [each for each in self.model.messages if each.holder][:held_count]
        messages, command = self._prepare(sent)
        command.transaction = commands.Transaction(list(map(self._acknowledgement, held)), [])
        is_accepted = self.model.commit(held, messages)
        assert self._accepted(command) == [is_accepted] * command.sequence_count

    def _acknowledgement(self, message):
        at, epoch = self._sequence(message), self._consumer(message.holder).epoch
        settle = commands.Settle(message.holder, epoch, MessageDisposition.ACK, [(at, at + 1)])
        return commands.Settlement("q", settle)

    @precondition(lambda self: len(self.model.consumers) < 3)
    @rule(credit=st.sampled_from([1, 2, 10]), is_selective=st.sampled_from([False, False, True]))
    def bind(self, credit, is_selective):
        number = self.site.index
        self.model.consumers[number] = Consumer(credit, set() if is_selective else None)
        self._run(commands.Bind(number, TENANT, "q", credit, "", "TRUE" * is_selective))

    @precondition(
        lambda self: any(each.known is not None for each in self.model.consumers.values())
    )
    @rule(parity=st.integers(0, 1))
    def find_matches(self, parity):
        for number, consumer in list(self.model.consumers.items()):
            if consumer.known is not None:
                matches = self.model.messages[parity::2]
                consumer.known.update(matches)
                self._run(
                    commands.Matched(number, [(at, at + 1) for at in map(self._sequence, matches)])
                )

    @precondition(lambda self: self.model.consumers)
    @rule(pick=picks, seen_count=st.integers(0, 2))
    def unbind(self, pick, seen_count):
        number = _one_of(self.model.consumers, pick)
        held = self.model.held_by(number)
        seen = [(at, at + 1) for at in map(self._sequence, held[:seen_count])]
        self.model.hand_over(number)
        for at, message in enumerate(held):
            self.model.requeue(message, is_failure=at < seen_count, how="left")
        del self.model.consumers[number]
        self._run(commands.Unbind(number, self._consumer(number).epoch, seen))

    @precondition(lambda self: any(each.holder for each in self.model.messages))
    @rule(
        pick=picks,
        length=st.integers(1, 3),
        disposition=st.sampled_from([*MessageDisposition, MessageDisposition.NACK]),
    )
    def settle(self, pick, length, disposition):
        model = self.model
        first = _one_of([each for each in model.messages if each.holder], pick)
        number, start = first.holder, self._sequence(first)
        for message in [
            each for each in model.held_by(number) if 0 <= self._sequence(each) - start < length
        ]:
            if disposition is MessageDisposition.ACK:
                model.acknowledge(message)
            elif disposition is MessageDisposition.REJECT:
                model.remove(message, "rejected")
            else:
                model.requeue(
                    message, is_failure=disposition is MessageDisposition.NACK, how="nack"
                )
        command = commands.Settle(
            number, self._consumer(number).epoch, disposition, [(start, start + length)]
        )
        assert self._run(command) is None

    @rule(pause_ms=st.sampled_from([10, 40, 50, 110, 400]))
    def wait(self, pause_ms):
        before_ms = self.model.now_ms
        self.site.now_ms = self.model.now_ms = before_ms + pause_ms
        self._run(commands.Barrier(), before_ms)

    @rule(paused=st.sampled_from([(False, False)] * 4 + [(True, False), (False, True)]))
    def pause(self, paused):
        changes = QueueChanges(publishing_paused=paused[0], delivery_paused=paused[1])
        self.model.settings = changes.applied_to(self.model.settings)
        self._run(commands.PutQueue(TENANT, "q", changes, False))

    @precondition(lambda self: len(self.model.messages) > 2)
    @rule(pick=picks)
    def delete_or_purge(self, pick):
        if pick % 8 == 7:
            count = len(self.model.messages)
            self.model.end_replay()
            self.model.purge()
            assert self._run(commands.Purge(TENANT, "q")) == count
            return
        message = _one_of(self.model.messages, pick)
        command = commands.Remove(TENANT, "q", self.queue.id, self._sequence(message))
        self.model.delete(message)
        assert self._run(command) == 1

    @precondition(lambda self: self.model.log and self.model.to_replay is None)
    @rule(pick=picks, keep_existing=st.booleans())
    def start_replay(self, pick, keep_existing):
        first = pick % len(self.model.log)
        keep_existing &= self.model.settings.last_value == "none"
        self.model.start_replay(first, keep_existing)
        plan = ReplayPlan(after=first - 1 if first else None, keep_existing=keep_existing)
        assert isinstance(self._run(commands.StartReplay(TENANT, "q", plan)), int)

    @precondition(lambda self: self.model.to_replay is not None)
    @rule(cancels=st.sampled_from([False] * 5 + [True]))
    def go_on_replaying(self, cancels):
        if cancels:
            self.model.cancel_replay()
            assert self._run(commands.CancelReplay(TENANT, "q")) is None
            return
        batcher = Mock()
        ReplayFeeder(batcher, self.bodies).step(self.site.state)
        if not batcher.submit_as_leader.called:
            assert self.queue.replay.held >= self.queue.settings.max_messages // 2
            return
        command = batcher.submit_as_leader.call_args.args[0]
        assert isinstance(command, commands.Replayed) == self.model.is_scanned
        if not self.model.is_scanned:
            self.model.record_scan()
        else:
            for _ in range(sum(end - start for start, end, _ in command.matches)):
                self.model.replay_next()
            if command.end == self.queue.replay.log_end:
                assert self.model.to_replay == []
                self.model.end_replay()
        self._run(command)
        self._run(command)  # As from a leader that was deposed.


def _positions(backlog):
    return [position for span in backlog.held for position in backlog.positions(*span)]


def _one_of(items, pick):
    return list(items)[pick % len(items)]


TestQueues = Queues.TestCase
# Shrinking takes minutes, and a run is short enough to read as it is.
TestQueues.settings = settings(max_examples=120, stateful_step_count=50, phases=[Phase.generate])
