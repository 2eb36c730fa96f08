"""This node's queue consumers, and the sending of the messages that are checked out to them.

The state machine decides which consumer gets each message, and reports that as a `CheckedOut`
effect. This module reads those messages from the log and passes them to the consumer's protocol.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from meshmq.errors import Problem, stale_epoch
from meshmq.wire import MessageDisposition
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.log_view import ObservedLog
from meshmq_node.cluster.message_reader import WORK_PER_STEP, MessageReader
from meshmq_node.delivery.binding import Binding, Finished
from meshmq_node.delivery.examiner import Examiner
from meshmq_node.delivery.getters import Getters
from meshmq_node.delivery.link_credit import LinkCredits
from meshmq_node.delivery.reading import read_next
from meshmq_node.statemachine import problems
from meshmq_node.statemachine.apply import late_commands
from meshmq_node.statemachine.apply.consumer_commands import STALE
from meshmq_node.statemachine.commands import Bind, Settle, Unbind
from meshmq_node.statemachine.declared.commands import Cancel, SetCredit
from meshmq_node.statemachine.effects import (
    Activated,
    CheckedOut,
    ConsumerEffect,
    Result,
    Unexamined,
    Withdrawn,
)
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.queues.ranges import NO_END, Range, Ranges
from meshmq_node.statemachine.sites.remote_queues import IS_REMOTE
from meshmq_node.statemachine.state import State

# Acknowledgements may be delayed only while their queue holds at most half of this.
_DELAYED_ACK_BYTES_MAX = 2**16
_CONSUMER_WORK = 10_000  # Charged once in a step for each consumer that is sent anything.


class Consumers:
    def __init__(
        self,
        batcher: Batcher,
        reader: MessageReader,
        state: Callable[[], State],
        propagate: Callable[[Callable[[], None]], None],
    ) -> None:
        """`propagate` calls back once the site's other nodes have applied what this one has."""
        self.bindings: dict[int, Binding] = {}
        self.is_stopping = False
        self.bind_remote: Callable[[Binding], None] = lambda _: None  # A higher layer sets this.
        self.examiner = Examiner(batcher, reader, state)
        self.link_credits: LinkCredits[Binding] = LinkCredits(batcher, self.examiner.unexamined_end)
        self.getters = Getters(batcher, lambda each: self.bindings.get(each.number) is each)
        self._batcher = batcher
        self._reader = reader
        self._state = state
        self._propagate = propagate
        self._numbers = count(1)
        self._deferred: dict[Binding, None] = {}  # Bindings that wait for the node to catch up.
        self._backed_up: dict[Binding, None] = {}  # Bindings that have unsent messages.

    def bind(self, binding: Binding) -> None:
        number = binding.number = next(self._numbers)
        self.bindings[number] = binding
        if binding.is_getter:  # The site learns of it with each Get.
            binding.is_started = True
            return
        self.link_credits.restart(binding)
        view, sent_at = self._batcher.view, self._batcher.view.clock.now
        log_at_request = binding.log_at_request = binding.log_at_request or ObservedLog(view)
        kind = kind_of(binding.queue)
        is_temporary, is_endpoint = kind is QueueKind.TEMPORARY, kind is QueueKind.TOPIC_ENDPOINT
        # A replay may empty the queue, and an endpoint's declaration replaces its subscription.
        is_change = binding.replay or (binding.create and is_endpoint)
        if (is_temporary or is_change) and not view.has_caught_up:
            # The node knows neither the site's version nor its time yet.
            self._deferred[binding] = None
            return

        def start() -> None:
            if self.bindings.get(number) is binding and not binding.is_started:
                binding.is_started = True
                binding.sink.started()
                early, binding.early_effects = binding.early_effects, []
                for effect in early:
                    self.perform(effect)

        def bound(result: Result) -> None:
            if self.bindings.get(number) is not binding:
                return
            log_at_request.answered(sent_at)
            if not isinstance(result, Problem):
                subscribes = binding.create is not None and binding.create.subscriptions
                if binding.create is not None and is_endpoint:
                    binding.selector = ""  # The selector has become the endpoint's own setting.
                binding.create = binding.replay = None
                self._propagate(start) if subscribes else start()
            elif result == IS_REMOTE:
                self._forget(binding)
                self.bind_remote(binding)
            elif result.code != "outcome-unknown":
                # After an unknown outcome, every consumer binds again anyway.
                self._forget(binding)
                if not binding.is_started and _may_bind_again(
                    result, binding.queue, log_at_request
                ):
                    binding.claim = None
                    self.bind(binding)
                else:
                    binding.sink.ended(result)

        facts = binding.tenant, binding.queue, binding.credit, binding.client_id, binding.selector
        command = Bind(number, *facts, binding.owner, binding.create, binding.replay)
        command.ticket, command.is_metered = binding.ticket, binding.link_credit is not None
        command.site, command.is_screened = binding.site, binding.screen is not None
        command.is_sole, command.priority = binding.is_sole, binding.priority
        if is_temporary and self._state().version > 1:
            command.claim = binding.claim = binding.claim or log_at_request.claim(number)
        # A consumer that came and went late would take an auto-delete queue with it.
        queue = None if binding.is_started else self._state().find_queue(*facts[:2])
        is_guarded = is_change or (queue is not None and queue.settings.auto_delete)
        guard = log_at_request.guard(binding.audit) if is_guarded else None
        self._batcher.submit(command, bound, source=binding.source, guard=guard)

    def unbind(
        self,
        binding: Binding,
        done: Finished | None = None,
        *,
        seen: list[Range] | None = None,
        is_final: bool = False,
        is_interrupted: bool = False,
        has_let_go: bool = False,
    ) -> None:
        """End a consumer. The ranges in `seen` count as failed attempts: by default, all unsettled.

        `is_interrupted` means that the node ends it, through no fault of its client or its
        messages. `has_let_go` means that a client at another site knows that it is not active.
        """
        failed = binding.take_unsettled([] if self.is_stopping else seen)
        command = Unbind(binding.number, binding.epoch, failed, is_final, has_let_go=has_let_go)
        command.is_interrupted = (is_interrupted or self.is_stopping) and self._state().version > 1
        self._forget(binding)
        finish = done or (lambda problem: None)
        self._batcher.submit(
            command, lambda result: finish(_problem(result)), source=binding.source
        )

    def cancel(self, binding: Binding, done: Finished) -> None:
        """Send a consumer nothing more. `done` is called once its unsent messages are back."""

        def cancelled(_: Result) -> None:
            # Only now does this node know of all that the consumer was handed.
            unsent = [
                (each.sequence, each.sequence + len(each.positions)) for each in binding.unsent
            ]
            if not unsent:
                done(None)
                return
            unsent[0] = unsent[0][0] + binding.offset, unsent[0][1]
            self._withdraw(binding, Withdrawn(binding.number, 0, NO_END))
            command = Cancel(binding.number, binding.epoch, unsent)
            self._batcher.submit(command, lambda _: done(None), source=binding.source)

        self._batcher.submit(Cancel(binding.number), cancelled, source=binding.source)

    def set_credit(self, binding: Binding) -> None:
        self._batcher.submit(SetCredit(binding.number, binding.credit), source=binding.source)

    def settle(
        self,
        binding: Binding,
        epoch: int,
        disposition: MessageDisposition,
        ranges: list[Range],
        done: Finished | None,
        *,
        keeps_order: bool = False,
    ) -> None:
        # Only messages that were sent can be settled. Otherwise a body could be deleted from the
        # disk while it still waits to be read.
        ranges = binding.take_unsettled(ranges if epoch == binding.epoch else [])

        def settled(result: Result) -> None:
            if done is not None:
                done(stale_epoch(binding.queue, epoch) if result == STALE else _problem(result))

        lingers = (
            done is None and disposition is MessageDisposition.ACK and self._may_delay_acks(binding)
        )
        command = Settle(binding.number, epoch, disposition, ranges, keeps_order)
        self._batcher.submit(command, settled, source=binding.source, lingers=lingers)

    def rewind(self, binding: Binding, epoch: int, kept: list[Range]) -> bool:
        """Release all that a consumer has been handed but `kept`, if its queue has one order.

        Returns whether it did. The messages are then handed out again, oldest first.
        """
        queue = self._state().find_queue(binding.tenant, binding.queue)
        if queue is None or not queue.has_total_order or not 0 < epoch == binding.epoch:
            return False

        def released(_: Result) -> None:
            binding.rewinds -= 1
            if binding.epoch == epoch:
                self._withdraw(binding, Withdrawn(binding.number, 0, NO_END))

        binding.unsettled = Ranges(binding.take_unsettled(kept))
        binding.rewinds += 1
        others = list(binding.unsettled.outside(0, NO_END))
        command = Settle(binding.number, epoch, MessageDisposition.RELEASE, others)
        command.keeps_order = self._state().version > 1
        self._batcher.submit(command, released, source=binding.source)
        return True

    def _may_delay_acks(self, binding: Binding) -> bool:
        """Whether this consumer's acknowledgements can be delayed without holding anything up."""
        if (queue := self._state().find_queue(binding.tenant, binding.queue)) is None:
            return False
        backlog, settings = queue.backlog, queue.settings
        return (
            2 * backlog.count <= min(binding.credit, settings.max_messages or binding.credit)
            and 2 * backlog.bytes
            <= min(_DELAYED_ACK_BYTES_MAX, settings.max_bytes or _DELAYED_ACK_BYTES_MAX)
            and not (settings.is_keyed or settings.ack_timeout_ms)
        )

    def perform(self, effect: ConsumerEffect) -> None:
        binding = self.bindings.get(effect.consumer)
        if binding is None:
            return  # The consumer has left, and its Unbind is in flight.
        if not binding.is_started:
            binding.early_effects.append(effect)
        elif isinstance(effect, CheckedOut):
            if not (binding.unsent and binding.unsent[-1].absorb(effect)):
                binding.unsent.append(effect)
            if binding.link_credit is not None:
                binding.link_credit.received += len(effect.positions)
            self._backed_up[binding] = None
        elif isinstance(effect, Activated):
            self._end_epoch(binding)
            binding.epoch = effect.epoch
            binding.sink.epoch_changed(effect.epoch)
        elif isinstance(effect, Unexamined):
            self.examiner.add(binding)
        elif isinstance(effect, Withdrawn):
            self._withdraw(binding, effect)
        elif effect.problem is None or binding.is_getter:
            self._bind_again(binding)
        else:
            self._forget(binding)
            binding.sink.ended(effect.problem)

    def rebind(self, *, everyone: bool) -> None:
        """Bind the active consumers, or all, again, because the site may have replaced them."""
        for binding in list(self.bindings.values()):
            if (everyone or binding.epoch) and not binding.is_closed:
                self._bind_again(binding)

    def pump(self) -> bool:
        """Send what there is room for. Returns whether more could be sent at once."""
        while self._deferred and self._batcher.has_caught_up:
            self._forget(deferred := next(iter(self._deferred)))
            self.bind(deferred)
        work_max = self._reader.work + WORK_PER_STEP
        ready, served = deque(self._backed_up), set()
        while ready and self._reader.work < work_max:
            # Send to each consumer in turn. That is fair, and consumers whose messages are
            # in the same entry share one read of it.
            if not (binding := ready.popleft()).may_be_sent:
                continue
            if binding not in served:
                served.add(binding)
                self._reader.work += _CONSUMER_WORK
            self._send_some(binding)
            self._backed_up.pop(binding, None)
            if binding.unsent:
                self._backed_up[binding] = None
                ready.append(binding)
        has_more = (
            self.examiner.step() | self.link_credits.step(self.bindings) | self.getters.step()
        )
        return has_more or bool(ready)

    def _withdraw(self, binding: Binding, gone: Withdrawn) -> None:
        unsent, sent, binding.unsent, binding.offset = binding.unsent, binding.offset, deque(), 0
        for each in unsent:
            left = Ranges([(each.sequence + sent, each.sequence + len(each.positions))])
            left.remove(gone.start, gone.end)
            for start, end in left:
                positions = each.positions[start - each.sequence : end - each.sequence]
                binding.unsent.append(replace(each, sequence=start, positions=positions))
            sent = 0
        self.link_credits.recount(binding)
        if not binding.unsent:
            self._backed_up.pop(binding, None)

    def _send_some(self, binding: Binding) -> None:
        checked_out, link_credit = binding.unsent[0], binding.link_credit
        sequence = checked_out.sequence + binding.offset
        runs, count, is_readable = read_next(self._reader, binding, checked_out)
        if is_readable and link_credit is not None:
            link_credit.allowance -= count
            link_credit.spent += count
        binding.offset += count
        if binding.offset == len(checked_out.positions):
            binding.unsent.popleft()
            binding.offset = 0
        binding.unsettled.add(sequence, sequence + count)
        if is_readable:
            epoch = binding.epoch
            if binding.is_getter:
                self.getters.announce(binding)
            binding.sink.deliver(runs, epoch, sequence, checked_out.history)
            if binding.is_auto_ack:
                sent = [(sequence, sequence + count)]
                self.settle(binding, epoch, MessageDisposition.ACK, sent, None)
            return
        # A shared queue's message may be meant for another user, so one that this user may not read
        # becomes a dead letter instead of being dropped.
        is_shared = kind_of(binding.queue).is_shared_by_users
        disposition = MessageDisposition.REJECT if is_shared else MessageDisposition.ACK
        self.settle(binding, binding.epoch, disposition, [(sequence, sequence + count)], None)
        self.link_credits.recount(binding)

    def end_unauthorised(self) -> None:
        """End the consumers that have lost their right to their queues."""
        for binding in list(self.bindings.values()):
            if not binding.is_closed and binding.refusal and (problem := binding.refusal()):
                self.unbind(binding, seen=[], is_interrupted=True)
                binding.sink.ended(problem)

    def _bind_again(self, binding: Binding) -> None:
        if binding.epoch:
            binding.sink.epoch_changed(0)
        if not binding.is_closed:  # The sink may have closed the binding in `epoch_changed`.
            self.unbind(binding, seen=[], is_interrupted=True)
            if not binding.is_cancelled:
                self.bind(binding)

    def _forget(self, binding: Binding) -> None:
        self.bindings.pop(binding.number, None)
        self._deferred.pop(binding, None)
        self.examiner.forget(binding)
        binding.early_effects = []
        self._end_epoch(binding)

    def _end_epoch(self, binding: Binding) -> None:
        self._backed_up.pop(binding, None)
        binding.unsent.clear()
        binding.epoch, binding.offset, binding.unsettled = 0, 0, Ranges()
        self.link_credits.recount(binding)


def _may_bind_again(problem: Problem, queue: str, log_at_request: ObservedLog) -> bool:
    """Whether a first Bind was refused as late only because this node lagged slightly."""
    refusals = (
        late_commands.DEADLINE_PASSED,
        late_commands.OBJECT_REPLACED,
        problems.taken_over(queue),
    )
    return problem in refusals and log_at_request.may_repeat()


def _problem(result: Result) -> Problem | None:
    return result if isinstance(result, Problem) else None
