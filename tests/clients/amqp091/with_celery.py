"""Calls the tasks of celery_tasks.py, which a worker named `worker@shop` runs.

Usage: with_celery.py PART...
"""

import itertools
import sys
import time
from pathlib import Path

from celery import group
from celery_tasks import add, app, clock, crash_once, divide, pay, succeed_after

WORKER = "worker@shop"
PATIENT_S = 60
ASKING = {"destination": [WORKER], "timeout": PATIENT_S}


def results():
    assert add.delay(2, 3).get(PATIENT_S) == 5
    assert isinstance(divide.delay(1, 0).get(PATIENT_S, propagate=False), ZeroDivisionError)
    assert (add.s(1, 1) | add.s(10) | divide.s(4))().get(PATIENT_S) == 3
    assert group(add.s(n, n) for n in range(50))().get(PATIENT_S) == list(range(0, 100, 2))


def polling():
    """Until a call of `get` starts a consumer, Celery looks for a result with `basic.get`."""
    result = add.delay(4, 4)
    while not result.ready():
        time.sleep(0.02)
    assert result.result == 8


def retries():
    assert succeed_after.delay(retries=2, countdown=1).get(PATIENT_S) == 2


def countdown():
    # Three seconds take a task through two of the queues of native delayed delivery.
    sent = time.time()
    assert clock.apply_async(countdown=3).get(PATIENT_S) >= sent + 2.99


def far_countdown():
    clock.apply_async(countdown=2**11)


def many_countdowns():
    """A worker holds these, and raises its prefetch by one for each so that other tasks still come."""
    for _ in range(20):
        clock.apply_async(countdown=3600)
    assert add.delay(1, 2).get(PATIENT_S) == 3
    assert len(app.control.inspect(**ASKING).scheduled()[WORKER]) == 20


def late_acknowledgement():
    assert crash_once.delay().get(PATIENT_S) == "survived"


def remote_control():
    assert app.control.ping(**ASKING) == [{WORKER: {"ok": "pong"}}]
    assert add.name in app.control.inspect(**ASKING).registered()[WORKER]

    revoked, kept = (add.apply_async((n, n), queue="extra") for n in (1, 2))
    app.control.revoke(revoked.id, reply=True, **ASKING)
    app.control.add_consumer("extra", reply=True, **ASKING)
    assert kept.get(PATIENT_S) == 4
    assert type(revoked.get(PATIENT_S, propagate=False)).__name__ == "TaskRevokedError"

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
