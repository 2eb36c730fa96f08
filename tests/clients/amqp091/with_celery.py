"""Calls the tasks of celery_tasks.py, which a worker named `worker@shop` runs.

Usage: with_celery.py PART...
"""

import itertools
import sys
import time
from pathlib import Path

from celery import group
from celery.exceptions import TaskRevokedError
from celery_tasks import add, app, clock, crash_once, divide, pay, succeed_after

WORKER = "worker@shop"
PATIENT_S = 60
ASKING = {"destination": [WORKER], "timeout": PATIENT_S}


def outcome(result):
    """Return a task's value or exception, or a group's.

    After a second with no result, `get` in Celery 5.6.3 cancels its consumer and starts another.
    That deletes the queue, on any broker, and loses a result that comes just then. So wait first.
    """
    for each in getattr(result, "results", [result]):
        while f"answered {each.id}" not in Path("journal").read_text():
            time.sleep(0.02)
    return result.get(PATIENT_S, propagate=False)


def results():
    assert outcome(add.delay(2, 3)) == 5
    assert isinstance(outcome(divide.delay(1, 0)), ZeroDivisionError)
    assert outcome((add.s(1, 1) | add.s(10) | divide.s(4)).delay()) == 3
    assert outcome(group(add.s(n, n) for n in range(50)).delay()) == list(range(0, 100, 2))


def polling():
    """Until a call of `get` starts a consumer, Celery looks for a result with `basic.get`."""
    result = add.delay(4, 4)
    while not result.ready():
        time.sleep(0.02)
    assert result.result == 8


def retries():
    assert outcome(succeed_after.delay(retries=2, countdown=1)) == 2


def countdown():
    # Three seconds take a task through two of the queues of native delayed delivery.
    sent = time.time()
    assert outcome(clock.apply_async(countdown=3)) >= sent + 2.99


def far_countdown():
    clock.apply_async(countdown=2**11)


def many_countdowns():
    """A worker holds these, and raises its prefetch for each. RabbitMQ 4 ignores that."""
    for _ in range(20):
        clock.apply_async(countdown=3600)
    assert outcome(add.delay(1, 2)) == 3
    assert len(app.control.inspect(**ASKING).scheduled()[WORKER]) == 20


def late_acknowledgement():
    assert outcome(crash_once.delay()) == "survived"


def remote_control():
    assert app.control.ping(**ASKING) == [{WORKER: {"ok": "pong"}}]
    assert add.name in app.control.inspect(**ASKING).registered()[WORKER]

    revoked, kept = (add.apply_async((n, n), queue="extra") for n in (1, 2))
    app.control.revoke(revoked.id, reply=True, **ASKING)
    app.control.add_consumer("extra", reply=True, **ASKING)
    assert outcome(kept) == 4
    assert isinstance(outcome(revoked), TaskRevokedError)

    app.control.cancel_consumer("extra", reply=True, **ASKING)
    queues = app.control.inspect(**ASKING).active_queues()[WORKER]
    assert [queue["name"] for queue in queues] == ["celery"]


def events():
    with app.connection() as connection:
        sent, seen = [], set()

        def on_event(event):
            if event.get("uuid") in sent:
                seen.add(event["type"])
            receiver.should_stop = seen >= {"task-received", "task-started", "task-succeeded"}

        receiver = app.events.Receiver(connection, handlers={"*": on_event})
        receiver.on_consume_ready = lambda *_, **__: sent.append(add.delay(1, 1).id)
        receiver.capture(timeout=PATIENT_S)


def payments():
    """Send until 100 have followed the file `gate`, and print each number once it is confirmed."""
    left = 100
    for number in itertools.count():
        pay.delay(number, is_slow=number == 50)
        print(number, flush=True)
        left -= Path("gate").exists()
        time.sleep(0.002)  # Otherwise it would outrun the worker, and make the test long.
        if not left:
            return


for part in sys.argv[1:]:
    globals()[part]()
print("done")
