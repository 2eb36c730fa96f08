"""The invariants across a forced promotion.

After one in sync mode, all the usual checks hold as though nothing had happened. After one in async
mode the site has two logs, which part at the fork. A message in either of the parts that differ is
"in doubt": each generation may store it once, and it must still reach every one of its queues. The
usual checks hold within each generation, and for all other messages.
"""

import re
from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from meshmq import envelope
from tests.simulator.checks import Checks, Queue, name_in
from tests.simulator.events import Violation

_SALVAGED = b"meshmq_salvaged"  # The property by which users know a salvaged message.
_LABEL = re.compile(rb"(publisher\d) (\d+) \d+ ")  # Each part of a large message has one too.


class StandbyChecks(Checks):
    def __init__(self, events):
        super().__init__(events)
        self.site = None  # The one that has a standby.
        self.generations = []  # Those that promotions began.
        self.follows_names = False  # Only a run that may fork needs to know each entry's messages.
        self.has_begun_salvage = False
        self.has_salvaged_longest_first = False
        self._has_salvaged_blindly = False
        self._first_new_epoch = None
        self._last_applied = {}  # By incarnation: the last index and term that it committed.
        self._entries_with = defaultdict(
            set
        )  # By message: (whether the old one applied it, term, index).
        self._later = {}  # By queue: a second record, of the copies that the fork has made.
        self._salvaged = set()  # (record, message)
        self._salvaged_names = set()

    def allow_fork(self, incarnation):
        self.forked = incarnation

    def salvaging(self, log):
        """A log that was compacted past the fork, in a later term, cannot show that it had it.

        Its outboxes' numbers may then stand for other messages than those that a site confirmed.
        So salvage sends them all again, which repeats some and loses none.
        """
        if (fork := self._fork) is not None and log.base_index > fork.last:
            term = log.term_at(log.base_index)
            self._has_salvaged_blindly |= not fork.includes(term, fork.last)

    def watch(self, host):
        super().watch(host)
        core, compare = host.core, host.core.on_applied

        def on_applied(index, entry):
            self._note_entry(core, index, entry)
            compare(index, entry)

        if host.site is self.site:
            core.on_applied = on_applied

    def _note_entry(self, core, index, entry):
        state, term = core.state, core.replica.log.term_at(index)
        if state.generations and state.generations[-1] not in self.generations:
            self.generations.append(state.generations[-1])
            self._events.note("generations begun", "in async" if self.forked else "in sync")
            if self.forked and self._first_new_epoch is None:
                self._first_new_epoch = state.retired_epoch
        if is_own := state.incarnation == core.me.incarnation:
            last = self._last_applied.get(state.incarnation, (0, 0))
            self._last_applied[state.incarnation] = max(last, (index, term))
        if self.follows_names and self.forked in (None, state.incarnation):
            for publisher, number in set(_LABEL.findall(entry)):
                self._entries_with[publisher.decode(), int(number)].add((is_own, term, index))
        if state.generations or is_own:
            self._check_nothing_is_left_behind()

    def _check_nothing_is_left_behind(self):
        for later in self.generations:
            earlier = next(e for e in later.incarnations[-2::-1] if e in self._last_applied)
            index, term = self._last_applied[earlier]
            if earlier != self.forked and not later.fork.includes(term, index):
                raise Violation(
                    f"loss: in sync, the old region committed entry {index} of term {term}, but "
                    f"the standby took over with {later.fork}"
                )

    @property
    def _fork(self):
        return self.generations[-1].fork if self._first_new_epoch is not None else None

    def _agree(self, table, host, index, digest, what):
        followed = host.core.me.generation
        is_later = followed and self.forked in followed.incarnations[:-1]
        if host.site is self.site and is_later and index > followed.fork.committed:
            index = f"{index} after the fork"
        super()._agree(table, host, index, digest, what)

    def may_not_know(self, site, name, reason):
        """A new generation cannot tell what an old one did with a message past the fork.

        Nor can it promise that a message which it has no room for will not come by salvage. And
        salvage takes a client past the messages that the old log has, but no queue there holds.
        """
        if site is not self.site:
            return False
        if "an earlier generation of the site may hold it" in reason or self.has_begun_salvage:
            return True
        fork, entries = self._fork, self._entries_with.get(name, ())
        return fork is not None and any(index > fork.committed for _, _, index in entries)

    def is_in_doubt(self, name):
        if (fork := self._fork) is None:
            return False
        entries = self._entries_with.get(name, ())
        return self._is_adopted(name) or any(
            is_old and not fork.includes(term, index) for is_old, term, index in entries
        )

    def _is_adopted(self, name):
        """Whether the new generation inherited it in an entry that the old one never committed."""
        fork, entries = self._fork, self._entries_with.get(name, ())
        return fork is not None and any(
            not is_old and index > fork.committed and (True, term, index) not in entries
            for is_old, term, index in entries
        )

    def _is_new(self, queue, epoch):
        return queue.site is self.site and self._fork and epoch >= self._first_new_epoch

    def _later_record(self, queue):
        if queue not in self._later:
            self._later[queue] = Queue(queue.site, queue.name, queue.subscription, queue.access)
        return self._later[queue]

    def delivered(self, queue, frame):
        if not self.generations:
            super().delivered(queue, frame)
            return
        for offset, packed in enumerate(frame.envelopes):
            name, stamp = name_in(packed), frame.stamp.skip(offset)
            record = self._record_for(queue, frame.epoch, name, stamp)
            if _SALVAGED in packed:
                # The old generation has logged an adopted message a second time.
                is_resent = self._has_salvaged_blindly and queue.site is not self.site
                if self._is_adopted(name) or is_resent:
                    record = self._later_record(self._later_record(queue))
                self._note_salvaged(queue, record, name)
            sequence = frame.sequence + offset
            one = structs.replace(frame, envelopes=[packed], stamp=stamp, sequence=sequence)
            super().delivered(record, one)

    def _record_for(self, queue, epoch, name, stamp):
        if queue.site is self.site:
            return self._later_record(queue) if self._is_new(queue, epoch) else queue
        if name not in queue.stored or not self._may_differ(queue, name):
            return queue
        # Another site takes both generations' copies, but never two that have one id.
        later = self._later_record(queue)
        if queue.stored[name][1] != envelope.message_id(
            stamp.incarnation, stamp.index, stamp.ordinal
        ):
            return later
        if name in later.stored:
            queue.confirmed.pop(name, None)  # It may be the other copy that was acknowledged.
        return queue

    def _may_differ(self, queue, name):
        return self.site in (queue.site, self.topics[name][1]) and self.is_in_doubt(name)

    def _note_salvaged(self, queue, record, name):
        is_repeat = record is not queue and queue.site is self.site and name in queue.confirmed
        if is_repeat and self.has_salvaged_longest_first:  # A shorter log may lack the Settle.
            raise Violation(f"duplicate: {name} was salvaged after its acknowledgement")
        self._events.counts["salvaged messages delivered"] += (record, name) not in self._salvaged
        self._salvaged.add((record, name))
        self._salvaged_names.add(name)

    def settled(self, queue, epoch, newest_epoch, problem, names=()):
        if problem is None and self._is_new(queue, epoch):
            queue = self._later_record(queue)
        elif self._is_new(queue, newest_epoch):
            newest_epoch = epoch  # An old region in async goes on until it hears the news.
        super().settled(queue, epoch, newest_epoch, problem, names)

    def finish(self, queues):
        fates = self.fates
        for queue in queues:
            doubtful = {name for name in fates if self._may_differ(queue, name)}
            self._check_doubtful(queue, doubtful)
            stored = {name: each for name, each in queue.stored.items() if name not in doubtful}
            for name, place in self._later_record(queue).stored.items():
                if name not in doubtful and stored.setdefault(name, place) != place:
                    raise Violation(f"duplicate: {queue} has {name} as {stored[name]} and {place}")
            # What salvage sent blindly may be the only copy, if the old log never committed it.
            for name, place in self._later_record(self._later_record(queue)).stored.items():
                if name not in doubtful:
                    stored.setdefault(name, place)
            self.fates = {name: fate for name, fate in fates.items() if name not in doubtful}
            super().finish([replace(queue, stored=stored)])
            self.fates = fates
            later = self._later_record(queue)
            queue.stored |= later.stored | self._later_record(later).stored  # For later checks.

    def check_unpromised(self, queues):
        """An adopted message may miss other sites, if they had its number from the old region.

        That is why the new generation calls no such message accepted, which `finish` checks.
        """
        adopted = {n for n in self.fates if self.topics[n][1] is self.site and self._is_adopted(n)}
        fates = self.fates
        self.fates = fates | dict.fromkeys(adopted, ("adopted", None))
        super().check_unpromised(queues)
        self.fates = {name: fate for name, fate in fates.items() if name in adopted}
        heard, self._heard = self._heard, set()
        super().check_unpromised([queue for queue in queues if queue.site is self.site])
        self.fates, self._heard = fates, heard

    def _check_doubtful(self, queue, doubtful):
        for name in doubtful:
            is_owed = self.fates[name][0] == "accepted" and queue.takes(*self.topics[name])
            if is_owed and name not in queue.acknowledged:
                raise Violation(f"loss: salvage did not bring {name} back to {queue}")
        # Each generation keeps the order of what it accepts, and salvage of what it brings back.
        for record in (queue, self._later_record(queue)):
            lines = defaultdict(list)
            for name, (_, id_) in sorted(record.stored.items(), key=lambda each: each[1]):
                if self.fates[name][0] == "accepted":
                    lines[id_.split("-")[0], (record, name) in self._salvaged].append(name)
            for names in lines.values():
                super().check_order(queue, names)

    def check_order(self, place, names):
        """A salvaged message comes after those that the new generation accepted meanwhile."""
        super().check_order(place, [name for name in names if name not in self._salvaged_names])
