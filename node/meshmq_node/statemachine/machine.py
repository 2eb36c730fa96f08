"""Applies the log's entries to the state, each batch once and in its node's order."""

from meshmq.errors import Problem
from meshmq_consensus.records import NewerFormat
from meshmq_mesh.versions import NEWEST
from meshmq_node.statemachine import commands, semp_notes, work
from meshmq_node.statemachine.apply import (
    backlog_moves,
    consumer_commands,
    dead_letter_exchanges,
    dispatch,
    dry_run,
    generation_commands,
    import_commands,
    late_commands,
    lifetimes,
    message_admin,
    outbox_commands,
    publish_commands,
    pull_tickets,
    queue_commands,
    replay_commands,
    retirement_commands,
    site_commands,
    skipped_entries,
    tenant_deletion,
    transaction_commands,
    unbinding,
    user_commands,
)
from meshmq_node.statemachine.commands import Batch, Command
from meshmq_node.statemachine.declared import apply_commands as declared
from meshmq_node.statemachine.declared import commands as declared_commands
from meshmq_node.statemachine.effects import (
    Answered,
    Effect,
    Evicted,
    RefusedChange,
    Result,
    is_change,
)
from meshmq_node.statemachine.exchanges import apply_commands as exchanges
from meshmq_node.statemachine.exchanges import commands as exchange_commands
from meshmq_node.statemachine.mqtt import apply_commands, session_lifecycle
from meshmq_node.statemachine.mqtt import commands as mqtt_commands
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS, Run
from meshmq_node.statemachine.queues.kinds import kind_of
from meshmq_node.statemachine.rules import apply_commands as rules
from meshmq_node.statemachine.rules import commands as rule_commands
from meshmq_node.statemachine.salvage import apply_commands as salvage
from meshmq_node.statemachine.salvage import forks
from meshmq_node.statemachine.salvage.commands import LogSalvaged, OldStreamConfirmed, Salvage
from meshmq_node.statemachine.state import Boot, State


class Machine:
    def __init__(self, state: State, node: str, boot: int) -> None:
        """`node` and `boot` select which effects are made. They never affect the state."""
        self.state = state
        self.node = node
        self.boot = boot
        self.skips: skipped_entries.Skips = {}
        self._slot: int | None = None  # The place in its batch of the command being applied.

    @property
    def _local_node(self) -> str | None:
        """This node's id, or None while the entries being applied belong to its earlier boots."""
        boot = self.state.boots.get(self.node)
        return self.node if boot is not None and boot.number == self.boot else None

    def apply(self, index: int, time_ms: int, batch: Batch, term: int = 0) -> list[Effect]:
        """Apply one entry, and return its effects on this node.

        Raises EntryFailed or NewerFormat, after which the state must not be used.
        """
        try:
            return self._apply(index, time_ms, batch, term)
        except NewerFormat:
            raise
        except Exception as error:
            raise skipped_entries.EntryFailed(index, batch, self._slot, error) from error

    def _apply(self, index: int, time_ms: int, batch: Batch, term: int) -> list[Effect]:
        state = self.state
        state.producers.pass_time(max(time_ms - state.now_ms, 0))
        state.now_ms = max(state.now_ms, time_ms)
        state.history.index, state.history.now_ms = index, state.now_ms
        state.local_node = self._local_node
        if batch.number == commands.UNNUMBERED:
            self._run_all(Boot(0), batch, index, term)
        elif (boot := self._admit(batch)) is not None:
            state.local_node = self._local_node
            results = self._run_all(boot, batch, index, term)
            if batch.node == state.local_node:
                state.effects.append(Answered(results))
        if self.skips and skipped_entries.TIMERS in self.skips.get((index, term), ()):
            skipped_entries.skip_timers(state, index)
        apply_commands.run_timers(state)
        dispatch.run(state)
        effects, state.effects = state.effects, []
        return effects

    def _run_all(self, boot: Boot, batch: Batch, index: int, term: int) -> list[Result]:
        state, position = self.state, index << ORDINAL_BITS
        state.asked = None if batch.asked_ms is None else (batch.node, batch.asked_ms)
        skipped = self.skips.get((index, term)) if self.skips else None
        results: list[Result] = []
        guard: commands.Guard | None = None
        for slot, command in enumerate(batch.commands):
            self._slot = slot
            state.work.add(work.COMMAND_NS)
            run: Run | None = None
            if isinstance(command, commands.WithMessages):
                state.work.add(len(command.envelopes) * work.MESSAGE_NS)
                run = _arrival(boot, command, position)
                position += len(command.envelopes)
            result: Result
            if skipped is not None and slot in skipped:
                result = skipped_entries.skip(state, boot, command, run, index)
            elif (refusal := self._refusal(batch, guard, command, term)) is not None:
                result = refusal
            elif run is not None and isinstance(command, commands.WithMessages):
                result = self._take_messages(boot, command, run)
            else:
                result = self._run(batch.node, boot, command, index)
            if guard is not None and is_change(command, result):
                late_commands.audit(state, guard)
                replay_commands.set_audit_entry(state, command, guard.audit)
            guard = command if isinstance(command, commands.Guard) else None
            results.append(result)
        self._slot = None
        return results

    def _refusal(
        self, batch: Batch, guard: commands.Guard | None, command: Command, term: int
    ) -> Problem | None:
        state, tenant_index = self.state, batch.tenant_index
        if guard is not None and (problem := late_commands.refusal(state, guard, command, term)):
            return problem
        if tenant_index is not None and tenant_index < state.newest_tenant_index:
            return late_commands.tenant_refusal(state, command, tenant_index)
        return None

    def _admit(self, batch: Batch) -> Boot | None:
        """Return the batch's boot if this is the batch that it must send next, or else None.

        Batches are resent across elections, so repeats are normal.
        """
        boot = self.state.boots.get(batch.node)
        if batch.number == 0 and (boot is None or batch.boot > boot.number):
            if boot is not None:
                self._lose(batch.node, boot)
                if forks.is_heir(self.state, batch.node):
                    self.state.salvage.record_boot(batch.node, boot.number, boot.next_batch)
            boot = self.state.boots[batch.node] = Boot(batch.boot)
        if boot is None or (batch.boot, batch.number) != (boot.number, boot.next_batch):
            return None
        boot.next_batch += 1
        return boot

    def _lose(self, node: str, boot: Boot) -> None:
        """End the MQTT connections and consumers of a boot that has ended or is presumed dead."""
        session_lifecycle.lose(self.state, boot)
        lifetimes.lose(self.state, boot)
        for number in sorted(boot.consumers):
            unbinding.unbind(self.state, boot, commands.Unbind(number, is_interrupted=True))
            if node == self._local_node:
                self.state.effects.append(Evicted(number, None))

    def _take_messages(self, boot: Boot, command: commands.WithMessages, run: Run) -> Result:
        if isinstance(command, commands.Import):
            import_commands.import_messages(self.state, command, run)
            return None
        if isinstance(command, Salvage):
            return salvage.salvage(self.state, command, run)
        if command.source is not None:
            return rules.republish(self.state, boot, command, command.source, run)
        if command.dead_letters is not None:
            dead_letter_exchanges.republish(self.state, command, command.dead_letters, run)
            return None
        if command.transaction is not None:
            return transaction_commands.commit(self.state, boot, command, command.transaction, run)
        if command.sender is not None:
            return apply_commands.publish(self.state, boot, command, command.sender, run)
        return publish_commands.publish(self.state, command, run)

    def try_changes(self, changes: list[Command]) -> RefusedChange | list[int]:
        """Do a dry run. Returns the first refusal, or how many messages each change destroys."""

        def run(scratch: State, change: Command) -> Result:
            return Machine(scratch, self.node, self.boot)._run("", Boot(0), change, 0)

        return dry_run.try_changes(self.state, changes, run)

    def _change_all(self, node: str, boot: Boot, command: commands.Apply, index: int) -> Result:
        """Make all of the changes or none. Returns how many messages were destroyed."""
        if isinstance(losses := self.try_changes(command.changes), RefusedChange):
            return losses
        if sum(losses) > command.discard_max:
            return tenant_deletion.would_lose("These changes", sum(losses), command.discard_max)
        for change in command.changes:
            self._run(node, boot, change, index)
        return sum(losses)

    def _change_and_note(
        self, node: str, boot: Boot, command: commands.Noted, index: int
    ) -> Result:
        """Make a SEMP request's changes, and then store the attributes that no setting holds."""
        tenant = self.state.tenants.get(command.tenant)
        if command.revision != (tenant.semp_notes.revision if tenant else 0):
            return semp_notes.OVERTAKEN
        could_stop_midway = self.state.version > 1 and len(command.changes) > 1
        if could_stop_midway and isinstance(
            outcome := self.try_changes(command.changes), RefusedChange
        ):
            return outcome.problem
        for change in command.changes:
            if isinstance(result := self._run(node, boot, change, index), Problem):
                return result
        if (tenant := self.state.tenants.get(command.tenant)) is not None:
            tenant.semp_notes.write(command.notes)
        return None

    def _run(self, node: str, boot: Boot, command: Command, index: int) -> Result:
        state = self.state
        match command:
            case commands.Settle():
                return consumer_commands.settle(state, boot, command)
            case commands.Grant():
                consumer_commands.grant(state, boot, command)
            case commands.Retire():
                return consumer_commands.retire(state, command)
            case commands.LiftFence():
                consumer_commands.lift_fence(state, command)
            case commands.Redeem():
                return pull_tickets.redeem(state, command)
            case mqtt_commands.Base():
                return apply_commands.run(state, node, command)
            case rule_commands.Base():
                return rules.run(state, boot, command)
            case declared_commands.Base():
                return declared.run(state, node, boot, command)
            case exchange_commands.Base():
                return exchanges.run(state, command)
            case LogSalvaged() | OldStreamConfirmed():
                return salvage.record(state, command)
            case commands.Part():
                boot.parts.append(index)
                boot.part_bytes += len(command.data)
            case commands.Bind():
                dispatch.prepare_for_consumer(state, command.tenant, command.queue)
                return consumer_commands.bind(state, node, command)
            case commands.Unbind():
                unbinding.unbind(state, boot, command)
            case commands.NodeLost():
                lost = state.boots.get(command.node)
                if lost is not None and lost.number == command.boot:
                    self._lose(command.node, lost)
            case commands.PutQueue():
                return queue_commands.put_queue(state, command)
            case commands.DeleteQueue() if kind_of(command.name).is_mqtt:
                return session_lifecycle.delete(state, command)
            case commands.DeleteQueue():
                return queue_commands.delete_queue(state, command)
            case commands.PutTenant():
                return queue_commands.put_tenant(state, command)
            case commands.DeleteTenant():
                return tenant_deletion.delete_tenant(state, command)
            case commands.Apply():
                return self._change_all(node, boot, command, index)
            case commands.Noted():
                return self._change_and_note(node, boot, command, index)
            case commands.SiteInterest():
                site_commands.record_interest(state, command, index)
            case commands.InterestHeld():
                site_commands.record_held(state, command)
            case commands.OutOfReach():
                site_commands.record_reach(state, command)
            case commands.PutPolicy():
                return site_commands.put_policy(state, command)
            case commands.Resume():
                return site_commands.resume(state)
            case commands.BeginGeneration():
                # Epochs leap, so every consumer binds again.
                for name, each in state.boots.items():
                    self._lose(name, each)
                generation, is_in_doubt = command.generation, command.is_in_doubt
                generation_commands.begin(state, generation, index + 1, is_in_doubt=is_in_doubt)
            case commands.RememberGeneration():
                generation_commands.remember(state, command)
            case commands.PutLink():
                return site_commands.put_link(state, command)
            case commands.ForgetSite():
                return site_commands.forget_site(state, command, index)
            case commands.Release():
                outbox_commands.release(state, command)
            case commands.Reclaim():
                outbox_commands.reclaim(state, command)
            case commands.Withhold():
                outbox_commands.withhold(state, command)
            case commands.Matched():
                consumer_commands.record_matches(state, boot, command)
            case commands.Purge():
                return message_admin.purge(state, command)
            case commands.Remove():
                return message_admin.remove(state, command)
            case commands.Move():
                return message_admin.move(state, command)
            case commands.MoveBacklog():
                return backlog_moves.move(state, command)
            case commands.SetRetiring():
                return retirement_commands.set_retiring(state, command)
            case commands.RetirementProgress():
                retirement_commands.record_progress(state, command)
            case commands.PutReplayLog():
                return replay_commands.put_log(state, command)
            case commands.TrimReplayLog():
                return replay_commands.trim_log(state, command)
            case commands.StartReplay():
                return replay_commands.start(state, command)
            case commands.Replayed():
                replay_commands.feed(state, command)
            case commands.ReplayScanned():
                replay_commands.record_scan(state, command)
            case commands.CancelReplay():
                return replay_commands.cancel(state, command)
            case commands.PutUser():
                return user_commands.put_user(state, command)
            case commands.PutProfile():
                return user_commands.put_profile(state, command)
            case commands.Audit():
                state.record_audit(command.entries)
            case commands.RaiseVersion():
                if command.version > NEWEST:
                    raise NewerFormat("The site's log", command.version, NEWEST)
                state.raise_version(command.version)
            case commands.Unreadable():
                raise ValueError(command.reason)
        return None


def _arrival(boot: Boot, command: commands.WithMessages, position: int) -> Run:
    """Return where in the log a command's messages are.

    This uses up the parts of a large message or transaction, even if that is then refused.
    """
    sizes = [len(each) for each in command.envelopes]
    transaction = command.transaction if isinstance(command, commands.Publish) else None
    if command.large:
        sizes[0] += boot.part_bytes
    elif transaction is not None and transaction.moved:
        sizes = [kept + moved for kept, moved in zip(sizes, transaction.moved, strict=True)]
    else:
        return Run(position, sizes)
    parts, boot.parts, boot.part_bytes = tuple(boot.parts), [], 0
    return Run(position, sizes, parts)
