"""A state machine whose entries are also written to a folder, so that it can be salvaged."""

import msgspec

from meshmq import envelope
from meshmq_consensus.log import Sizes
from meshmq_consensus.membership import Member, Membership
from meshmq_consensus.recovery import open_store
from meshmq_consensus.segment import COMMAND
from meshmq_node.base.context import InlineWorker
from meshmq_node.cluster import fencing, identity
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.recovery import salvage
from meshmq_node.statemachine import commands, formats
from meshmq_node.statemachine.commands import Batch
from meshmq_node.statemachine.effects import Salvaged
from meshmq_node.statemachine.entries import make_entry
from tests.simulator.disk import SimulatedDisk
from tests.simulator.events import Events
from tests.support.state_machine import TENANT, Site


def quiet(*_):
    pass


class Folder(Site):
    def __init__(self, incarnation="life"):
        super().__init__()
        self.state.incarnations = [(2, incarnation)]
        self.disk, self.term, self.index, self.entries = SimulatedDisk("n", Events(0)), 1, 1, []
        me = identity.start(self.disk, "eu", "eu1", "node")
        me.incarnation = incarnation
        identity.save(self.disk, me)
        self.store, _ = open_store(self.disk, InlineWorker(), InlineWorker(), Sizes())
        self.store.found(Membership((Member("node", "eu1", ""),)))
        self.commits = True  # Whether the node learns that its new entries are committed.

    def start(self):
        self.run(commands.RaiseVersion(2))
        return self

    def apply(self, batch):
        self.now_ms += 1
        self._write(self.term, self.now_ms, batch)

    def _write(self, term, now_ms, batch):
        self.term, self.now_ms, log = term, now_ms, self.store.log
        self.entries.append((term, now_ms, batch))
        log.append((self.index + 1, term, COMMAND + make_entry(now_ms, formats.encode(batch, 2))))
        if self.commits:
            log.commit_hint = log.last_index
        log.sync()
        super().apply(batch)

    def send(self, node, number, *some):
        """Apply another node's batch."""
        self.apply(Batch(node, 1, number, list(some)))

    def twin(self):
        """Return another node's folder, which has the same log so far."""
        other = Folder(self.state.incarnations[0][1])
        for entry in self.entries:
            other._write(*entry)
        other.store.log.commit_hint = self.store.log.commit_hint
        return other

    def promote(self, name="second", heirs=(), *, is_in_doubt=True):
        log = self.store.log
        fork = fencing.fork_of(log, log.commit_hint)
        self.term, self.commits = self.term + 100, True
        later = fencing.generation_of(self.state).successor(
            name, self.now_ms, fork, self.term, heirs
        )
        self.run(commands.BeginGeneration(later, is_in_doubt))
        me = identity.read(self.disk)
        me.incarnation, me.generation = name, later
        identity.save(self.disk, me)
        self.now_ms += 10_000
        return self

    def salvager(self, old, **options):
        described = msgspec.json.encode(salvage.describe(self.state, "eu"))
        live = msgspec.json.decode(described, type=salvage.LiveSite)
        return salvage.Salvager(salvage.examine(old.disk, quiet), live, quiet, **options)

    def salvage(self, old, **options):
        """Apply every command, as a late node might, and return the results."""
        results = [self.run(each) for each in self.salvager(old, **options).commands()]
        self.restore()
        return results

    def salvaged(self, old, **options):
        results = self.salvage(old, **options)
        return sum(each.stored for each in results if isinstance(each, Salvaged))

    def put_out(self, *bodies, topic="t", tenant=TENANT, header=envelope.NO_HEADER, **options):
        return self.run(message(*bodies, topic=topic, tenant=tenant, header=header, **options))

    def held(self, name):
        """Return the stamp and the envelope of each message of a queue, or of a site's outbox."""
        queue = self.state.find_queue(TENANT, name) or self.state.sites[name].outboxes[TENANT]
        reader = MessageReader(lambda at: self.store.read(at)[2][1:], self.state.incarnation_at)
        runs = (
            reader.run_at([queue.backlog.position(at)], 0, None)
            for span in queue.backlog.held
            for at in range(*span)
        )
        return [(stamp, packed) for stamp, (packed,) in runs]

    def bodies(self, name):
        return " ".join(each[envelope.body_start(each) :].decode() for _, each in self.held(name))


def packed(*bodies, topic="t", header=envelope.NO_HEADER):
    head = topic.encode(), envelope.encode_header(header)
    return [envelope.pack(*head, body.encode()) for body in bodies]


def message(*bodies, topic="t", tenant=TENANT, header=envelope.NO_HEADER, **options):
    envelopes = packed(*bodies, topic=topic, header=header)
    return commands.Publish(tenant, "", "client", envelopes, **options)
