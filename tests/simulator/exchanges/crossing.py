"""The model of what crosses between sites: what must, what may not, and in which order."""

from collections import defaultdict, deque
from dataclasses import dataclass

from meshmq_node.statemachine.queues.backlog import ORDINAL_BITS
from tests.simulator.events import Violation
from tests.simulator.exchanges.letters import TENANT, Letter
from tests.support.invariants import members


@dataclass
class Arrival:
    """A message that has been published at a site."""

    letter: Letter
    may_leave: bool
    wanted_by: dict  # By site: its bindings that take the message, and that this site knew of.
    fallback: tuple | None = (
        None  # Where a dead letter came from, if only another site can take it.
    )


class News:
    """Reads what backlogs have gained since it last looked."""

    def __init__(self):
        self._ends = {}

    def of(self, name, backlog):
        """Return each new message's sequence and position."""
        start, self._ends[name] = self._ends.get(name, 0), backlog.end
        sequences = members(backlog.held.within(start, backlog.end))
        return [(each, backlog.position(each)) for each in sequences]


class Crossing:
    """One site's end of its links.

    A site may send more than is wanted, since it knows only the patterns of another's bindings.
    """

    def __init__(self, name, routing):
        self.name = name
        self.others = {}  # The other sites' ends, by name.
        self.in_transit = defaultdict(deque)  # By site: positions, each with its arrival.
        self._routing = routing
        self._news = News()
        self._imported = {}  # The next number of each stream.
        self._told = {}  # By binding: the first incarnation and version whose interest had it.
        self._heard = {}  # By site: the incarnation and version of its interest that we have.

    def arrival(self, letter):
        may_leave = self._routing.is_shared(letter.exchange)
        wanted_by = {
            name: takers
            for name, other in self.others.items()
            if may_leave and (takers := other.known_takers(letter, self._heard.get(name, ("", 0))))
        }
        return Arrival(letter, may_leave, wanted_by)

    def known_takers(self, letter, heard):
        """Return the bindings that take a message, of those that this interest has."""
        takers = self._routing.takers(letter.exchange, letter)
        told = ((each, self._told.get(repr(each))) for each in takers)
        return [each for each, first in told if first and first[0] == heard[0] and first <= heard]

    def follow_interest(self, state):
        now, told = (state.incarnation, state.interest_version), self._told
        self._told = {
            text: told[text] if text in told and told[text][0] == now[0] else now
            for text, binding in self._routing.bindings.items()
            if self._routing.is_shared(binding.source)
        }
        self._heard = {name: (x.incarnation, x.interest_version) for name, x in state.sites.items()}

    def follow_exports(self, state, arrivals):
        """Check the outboxes against one entry's arrivals, by position. Returns those that stay."""
        exported = defaultdict(set)
        for name, site in state.sites.items():
            outbox = site.outboxes.get(TENANT)
            for _, position in self._news.of(name, outbox.backlog) if outbox else ():
                self.in_transit[name].append((position, arrivals.get(position)))
                exported[position].add(name)
        if made_up := exported.keys() - arrivals.keys():
            raise Violation(f"invention: {self.name} exports {made_up}, which nobody published")
        for position, arrival in arrivals.items():
            if exported[position] and not arrival.may_leave:
                raise Violation(f"mesh: {arrival.letter} left its site through a local exchange")
            if missed := arrival.wanted_by.keys() - exported[position]:
                raise Violation(f"loss: {arrival.letter} was not sent to {sorted(missed)}")
        return [each for position, each in arrivals.items() if not exported[position]]

    def take(self, command):
        """Yield the offset and the arrival of each message of an Import that is no repeat."""
        line = self.others[command.site].in_transit[self.name]
        stream, count = (command.site, command.stream), len(command.envelopes)
        start = self._imported.get(stream, command.held[0]) - command.number
        first = (command.stamp.index << ORDINAL_BITS) + command.stamp.ordinal
        for offset in range(start, count) if start >= 0 else ():
            position, arrival = line.popleft() if line else (None, None)
            packed = command.envelopes[offset]
            if position != first + offset or not arrival.letter.is_in(packed):
                raise Violation(f"order: {self.name} was sent {packed}, in place of {arrival}")
            self._imported[stream] = command.number + offset + 1
            yield offset, arrival
