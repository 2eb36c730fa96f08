"""Runs a sequence on two brokers in step, and shrinks one on which they differ."""

import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.differential import deliberate
from tests.differential.generator import Generator
from tests.differential.operation import Operation
from tests.differential.picture import Picture, closing_of
from tests.differential.side import Side
from tests.support.differences import differences

LENGTH = 50
_SHRINKING_S_MAX = 40.0


@dataclass
class Difference:
    operations: list  # The last one shows it.
    places: list

    @property
    def kind(self):
        """The last method, and whether a reply, a consumer or something else differs."""
        return self.operations[-1].name, self.places[0][:5]

    def __str__(self):
        lines = [*(f"    {each!r}," for each in self.operations), *self.places[:6]]
        return "\n".join(["RabbitMQ's result 'was', and the other broker's 'is', after:", *lines])


class Comparison:
    """`patience_s` is how long a broker that seems at rest may take to agree after all."""

    def __init__(self, rabbitmq_url, url, patience_s=5.0):
        self._urls, self.patience_s = (rabbitmq_url, url), patience_s
        self.tamper = lambda operation: operation  # Changes what the second broker is sent.
        self.counts = Counter()

    def __enter__(self):
        self.sides = [Side(each) for each in self._urls]
        self._thread = ThreadPoolExecutor(1)
        return self

    def __exit__(self, failure, *_):
        with contextlib.suppress(Exception) if failure else contextlib.nullcontext():
            self._on_both(Side.close)
        self._thread.shutdown()

    def _on_both(self, action):
        theirs = self._thread.submit(action, self.sides[0])
        try:
            action(self.sides[1])
        finally:
            theirs.result()

    def run_seed(self, seed, length=LENGTH):
        return self._run(lambda picture: Generator(seed, picture).operations(length))

    def run(self, operations):
        return self._run(lambda _: operations)

    def run_script(self, operations):
        """Compare every step, even one whose result AMQP leaves open."""
        self._on_both(Side.clear)
        for place, operation in enumerate(operations, 1):
            if places := self._step(operation, unsafe=()):
                return Difference(operations[:place], places)
        return None

    def results(self, operations):
        """Return what each broker makes of the last operation. Nothing is skipped or compared."""
        for side in self.sides:
            side.clear()
            for operation in operations:
                side.apply(operation)
                side.come_to_rest()
        return [side.seen for side in self.sides]

    def _run(self, source):
        self._on_both(Side.clear)
        picture, done = Picture(self.sides[0]), []
        for operation in source(picture):
            if not picture.is_determined(operation):
                self.counts["skipped: a race would decide it"] += 1
                continue
            if known := deliberate.shown_by(operation, picture):
                self.counts[f"skipped: {known.title}"] += 1
                continue
            closings = "channel.close", "connection.close"
            unsafe = [each for each in closings if not _may_close(operation, each, picture)]
            done.append(operation)
            picture.before(operation)
            places = self._step(operation, unsafe)
            if places:
                return Difference(done, places)
            if closing_of(self.sides[0].seen) in unsafe:
                self.counts["cut short by an error that returned messages"] += 1
                break
            self.counts.update(_outcomes(operation, self.sides[0].seen, picture))
            picture.after(operation)
        return None

    def _step(self, operation, unsafe):
        theirs, ours = self.sides
        self._on_both(
            lambda side: side.apply(self.tamper(operation) if side is ours else operation)
        )
        if closing_of(theirs.seen) in unsafe:
            return differences(theirs.seen["reply"], ours.seen.get("reply"), "/reply")
        since = None
        while True:
            self._on_both(Side.come_to_rest)
            places = differences(*(deliberate.comparable(each) for each in self.sides))
            since = since or time.monotonic()
            waited_s = time.monotonic() - since
            is_final = any(each.startswith("/reply") for each in places)
            if not places or is_final or waited_s > self.patience_s:
                return places
            self.counts["rounds while a broker was late"] += 1
            time.sleep(waited_s / 2)

    def shrink(self, difference):
        """Drop operations, and then their options, for as long as the difference is of its kind."""
        patience_s, counts = self.patience_s, self.counts
        self.patience_s, self.counts = 0.1, Counter()
        best, deadline = difference, time.monotonic() + _SHRINKING_S_MAX

        def is_kept(operations):
            nonlocal best
            found = time.monotonic() < deadline and self.run(operations)
            if found and found.kind == difference.kind:
                best = found
            return best is found

        size = len(best.operations)
        while size := size // 2:
            for end in range(len(best.operations) - 1, 0, -size):
                if end < len(best.operations):
                    is_kept(best.operations[: max(end - size, 0)] + best.operations[end:])
        for place in range(len(best.operations)):
            for option in ("properties", "arguments", "mandatory", "nowait", "durable"):
                operations = list(best.operations)
                if place < len(operations) and option in (each := operations[place]).fields:
                    fields = {key: value for key, value in each.fields.items() if key != option}
                    operations[place] = Operation(each.channel, each.name, **fields)
                    is_kept(operations)
        self.patience_s = patience_s
        confirmed = self.run(best.operations)  # Haste may have taken a late result for a wrong one.
        self.counts = counts
        return confirmed or difference


def _may_close(operation, closing, picture):
    close = Operation(operation.channel, closing)
    return picture.is_determined(close) and not deliberate.shown_by(close, picture)


def _outcomes(operation, seen, picture):
    """Name what a step reached, so that a test can insist on each."""
    yield "steps"
    yield operation.name
    if operation.get("multiple"):
        yield f"{operation.name} of many"
    if operation.name == "queue.declare" and not closing_of(seen):
        yield from operation.get("arguments", {})
    if operation.name != "queue.delete":
        for _ in picture.counts.keys() - seen["queues"].keys():
            yield f"queue gone after {operation.name}"
    for stream, events in seen.items():
        for event in events if stream != "queues" else ():
            yield f"got {event['method']} {event.get('reply_code', '')}".strip()
            if "redelivered" in event:
                yield f"delivered through {picture.type_of(event['exchange']) or 'default'}"
                yield from ["redelivered"] * event["redelivered"]
                for death in event.get("headers", {}).get("x-death", []):
                    yield f"dead letter: {death['reason']}"
                    yield from ["dead letter: twice for one reason"] * (death["count"] > 1)
