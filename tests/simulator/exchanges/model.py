"""A model of one site's tenant, which is given each committed entry and compared after it.

The log settles what clients cannot know: whether a binding came before a message, and whether a
command was too late. So the model is exact, and no binding is ever in doubt. It learns from the
broker only when a message dies, and where it has a choice, and then checks that it had cause.
"""

from collections import Counter

from meshmq.topics import DEAD_MESSAGE_QUEUE
from meshmq.wire import MessageDisposition
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.exchanges import commands as exchanges
from meshmq_node.statemachine.exchanges.dead_letters import PENDING_QUEUE
from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from tests.simulator.events import Violation
from tests.simulator.exchanges.crossing import Crossing, News
from tests.simulator.exchanges.letters import TENANT, Letter
from tests.simulator.exchanges.queues import ModelQueue, Queues, code_of
from tests.simulator.exchanges.routing import Routing, fits, words_of
from tests.support.invariants import members

# A node that has yet to learn of the tenant earns the last of these.
_TOO_LATE = "deadline-passed", "object-replaced", "term-ended", "tenant-not-found"
_REASONS = {"max-redeliveries": "delivery_limit"}


class SiteModel:
    def __init__(self, name, counts):
        self.name = name
        self.routing = Routing()
        self.queues = Queues(self.routing, counts)
        self.crossing = Crossing(name, self.routing)
        self.accepted = {}  # The position of each message that a client published, by name.
        self.pending = {}  # By sequence: a dead letter's position, its copy, and what it becomes.
        self._counts = counts
        self._dead = self.queues.add(ModelQueue(DEAD_MESSAGE_QUEUE))
        self._boots = {}
        self._copies = {}  # By queue and position.
        self._news = News()
        # The rest concerns one entry.
        self._arrivals = {}
        self._kept = Counter()  # What the dead-letter queue is owed, by origin and position.
        self._unwanted = {}  # By position: an import that no queue took.

    def apply(self, index, batch, results, state):
        """`results` is None if the batch has none. `state` is the broker's, after the entry."""
        self.queues.now_ms = state.now_ms
        if any(isinstance(each, commands.BeginGeneration) for each in batch.commands):
            for node in self._boots:
                self.queues.lose(node)
        if results is not None:
            if self._boots.get(batch.node) != batch.boot:
                self._boots[batch.node] = batch.boot
                self.queues.lose(batch.node)
            position = index << ORDINAL_BITS
            for command, result in zip(batch.commands, results, strict=True):
                if code_of(result) not in _TOO_LATE:
                    self._run(batch.node, command, result, position)
                position += len(getattr(command, "envelopes", ()))
        self.queues.end_those_due()
        if (tenant := state.tenants.get(TENANT)) is not None:
            self._compare_definitions(tenant)
            for arrival in self.crossing.follow_exports(state, self._arrivals):
                self._keep(arrival.fallback)
            self._follow_deaths(tenant)
            self._compare_queues(tenant)
            self.crossing.follow_interest(state)
        self._arrivals, self._unwanted = {}, {}

    def _fail(self, text):
        raise Violation(f"{text}, at {self.name}")

    def _run(self, node, command, result, position):
        is_ours = getattr(command, "tenant", TENANT) == TENANT
        match command:
            case commands.NodeLost() if self._boots.get(command.node) == command.boot:
                self.queues.lose(command.node)
            case commands.Import() if is_ours:
                self._import(command, position)
            case commands.Publish(dead_letters=None) if is_ours:
                self._publish(command, result, position)
            case commands.Publish() if is_ours:
                self._republish(command, position)
            case _ if is_ours:
                is_definition = isinstance(command, exchanges.Base)
                code = (
                    self._define(command)
                    if is_definition
                    else self.queues.run(node, command, result)
                )
                if code != code_of(result):
                    self._fail(f"answer: {command} deserved {code}, and got {result}")

    def _define(self, command):
        routing = self.routing
        if isinstance(command, exchanges.PutExchange):
            return routing.put(command.name, command.settings, command.is_declaration)
        if isinstance(command, exchanges.DeleteExchange):
            return routing.delete(command.name, command.if_unused)
        binding = command.binding
        ends = {binding.source, binding.destination if binding.to_exchange else binding.source}
        if ends - routing.exchanges.keys():
            return "exchange-not-found"
        if not binding.to_exchange:
            if (queue := self.queues.by_name.get(binding.destination)) is None:
                return "queue-not-found"
            # As in RabbitMQ, any client may remove a binding that does not exist.
            is_void = isinstance(command, exchanges.RemoveBinding) and (
                repr(binding) not in routing.bindings
            )
            is_client = command.connection is not None
            if is_client and not is_void and queue.is_locked_against(command.connection):
                return "queue-locked"
        (routing.bind if isinstance(command, exchanges.AddBinding) else routing.unbind)(binding)
        return None

    def _queues_for(self, letter):
        by_name = self.queues.by_name
        if not letter.exchange:
            return [by_name[letter.key]] if letter.key in by_name else []
        names = self.routing.queues_for(letter, self._counts)
        if letter.exchange == "amq.topic" and not letter.key.startswith("$"):
            names |= {name for name, queue in by_name.items() if _subscribes(queue, letter)}
        return [by_name[name] for name in sorted(names)]

    def _store(self, letter, queues, position, since_ms):
        for queue in queues:
            self._copies[queue.name, position] = queue.add(letter, since_ms)
        self._counts["copies that exchanges made"] += len(queues)

    def _publish(self, command, result, first):
        if command.refusal is not None:
            return
        outcomes = [each for each in result.outcomes for _ in range(each.count)]
        answered = zip(command.envelopes, outcomes, strict=True)
        for position, (packed, outcome) in enumerate(answered, first):
            letter = Letter.published_as(packed)
            queues, arrival = self._queues_for(letter), self.crossing.arrival(letter)
            causes = self._causes_to_refuse(letter, queues)
            if command.mandatory and not (queues or arrival.wanted_by or outcome.sites):
                causes.add("no-match")
            if code_of(outcome.problem) not in (causes or {None}):
                self._fail(f"answer: {letter} deserved {causes or 'none'}, and got {outcome}")
            if outcome.problem is None:
                if self.accepted.setdefault(letter.name, position) != position:
                    self._fail(f"duplicate: {letter} was stored twice")
                self._arrivals[position] = arrival
                self._store(letter, queues, position, self.queues.now_ms)

    def _causes_to_refuse(self, letter, queues):
        settings = self.routing.exchanges.get(letter.exchange)
        causes = {
            "queue-not-found": not (letter.exchange or queues),
            "exchange-protected": settings is not None and settings.internal,
            "queue-paused": any(each.is_paused for each in queues),
        }
        return {code for code, is_so in causes.items() if is_so}

    def _republish(self, command, first):
        for offset, packed in enumerate(command.envelopes):
            if (found := self.pending.pop(command.dead_letters + offset, None)) is None:
                continue  # A repeat, which must change nothing.
            old_position, copy, letter = found
            origin = (copy.queue.name, old_position) if copy.queue.is_lasting else None
            queues = [
                each for each in self._queues_for(letter) if not letter.would_circle(each.name)
            ]
            arrival = self.crossing.arrival(letter)
            if command.refusal is not None:
                # Only another site can have sent it back to a queue of a name that it died in.
                place, reason = letter.deaths[-1]
                has_circled = reason != "rejected" and copy.letter.would_circle(place)
                if (queues or arrival.wanted_by) and not has_circled:
                    self._fail(f"dead letter: {letter} was not published")
                self._keep(origin)
                continue
            if not letter.is_in(packed):
                self._fail(f"dead letter: {letter} was published as {packed}")
            self._counts[f"dead letters published: {letter.deaths[-1][1]}"] += 1
            with_room = [each for each in queues if not each.is_paused]
            self._arrivals[first + offset] = arrival
            self._store(letter, with_room, first + offset, self.queues.now_ms)
            if with_room != queues:
                self._keep(origin)
            elif not queues:
                arrival.fallback = origin

    def _keep(self, origin):
        if origin is not None:
            self._kept[origin] += 1
            self._counts["dead letters that no exchange could take, and were kept"] += 1

    def _import(self, command, first):
        since_ms = min(command.stamp.time_ms, self.queues.now_ms)
        for offset, arrival in self.crossing.take(command):
            self._counts["messages that crossed sites through an exchange"] += 1
            letter, position = arrival.letter, first + offset
            self._store(letter, queues := self._queues_for(letter), position, since_ms)
            if not queues:
                self._unwanted[position] = letter
                takers = map(repr, arrival.wanted_by.get(self.name, ()))
                if any(each not in self.routing.bindings for each in takers):
                    self._kept["", position] += 1
                    self._counts["messages kept because their binding went meanwhile"] += 1

    def _compare_definitions(self, tenant):
        table = tenant.exchanges.by_name
        found = {name: each.settings for name, each in table.items()}
        if found != self.routing.exchanges:
            self._fail(f"exchanges: there are {found}, and not {self.routing.exchanges}")
        bindings = {repr(binding) for each in table.values() for binding in each.bindings}
        if wrong := bindings ^ self.routing.bindings.keys():
            self._fail(f"bindings: {sorted(wrong)} should or should not be there")
        if wrong := (tenant.queues.keys() - {PENDING_QUEUE}) ^ self.queues.by_name.keys():
            self._fail(f"lifetime: the queues {sorted(wrong)} should or should not be there")

    def _follow_deaths(self, tenant):
        if (pending := tenant.queues.get(PENDING_QUEUE)) is not None:
            for sequence, position in self._news.of(PENDING_QUEUE, pending.backlog):
                copy, reason = self._died(pending.backlog.dead_letter(sequence), position, True)
                letter = copy.letter.after_death(
                    copy.queue.name, reason, *copy.queue.dead_letter_address
                )
                self.pending[sequence] = position, copy, letter
            if wrong := set(members(pending.backlog.held)) ^ self.pending.keys():
                self._fail(f"dead letter: {sorted(wrong)} should or should not be pending")
        backlog = tenant.dead_queue.backlog
        for sequence, position in self._news.of(DEAD_MESSAGE_QUEUE, backlog):
            mark = backlog.dead_letter(sequence)
            is_owed = self._kept.pop((mark.queue, position), 0)
            if not mark.queue and position in self._unwanted:
                letter = self._unwanted.pop(position)
            elif is_owed:
                letter = self._copies[mark.queue, position].letter
            else:
                letter = self._died(mark, position, False)[0].letter
            self._dead.add(letter, self.queues.now_ms)
        if self._kept:
            self._fail(f"loss: the dead-letter queue lacks {list(self._kept)}")

    def _died(self, mark, position, is_for_exchange):
        copy, reason = (
            self._copies.get((mark.queue, position)),
            _REASONS.get(mark.reason, mark.reason),
        )
        if copy is None or copy.has_died:
            self._fail(f"duplicate: {mark} is one too many, for {copy and copy.letter}")
        has_exchange = copy.queue.dead_letter_address is not None
        if has_exchange != is_for_exchange or not copy.has_cause(reason, self.queues.now_ms):
            self._fail(f"dead letter: {copy.letter} left with {mark}, for no cause")
        copy.has_died = True
        return copy, reason

    def _compare_queues(self, tenant):
        for name, queue in self.queues.by_name.items():
            backlog = tenant.queues[name].backlog
            if backlog.end != len(queue.copies):
                self._fail(
                    f"routing: {name} has had {backlog.end} messages, not {len(queue.copies)}"
                )
            held = set(members(backlog.held))
            for copy in (queue.copies[each] for each in sorted(queue.held - held)):
                if not copy.may_leave(self.queues.now_ms):
                    self._fail(f"loss: {copy.letter} has left {name}, for no cause")
            if any(queue.copies[each].has_died for each in held) or held - queue.held:
                self._fail(f"duplicate: {name} holds a message that had left it")
            queue.held = held

    def copy_of(self, queue_name, sequence, packed):
        """A queue's sequences follow the log, so finding the copy shows that it is in its place."""
        for queue in reversed(self.queues.every):
            for copy in queue.copies[sequence : sequence + 1] if queue.name == queue_name else ():
                if copy.letter.is_in(packed):
                    return copy
        return self._fail(f"invention: {queue_name} delivered {packed} as number {sequence}")

    def finish(self):
        for queue in self.queues.every:
            for copy in queue.copies:
                if MessageDisposition.ACK in copy.verdicts and not copy.is_delivered:
                    self._fail(f"loss: {copy.letter} was acknowledged unseen in {queue.name}")


def _subscribes(queue, letter):
    patterns = (each.replace(">", "*/#").split("/") for each in queue.subscriptions)
    return any(fits(each, words_of(letter.key)) for each in patterns)
