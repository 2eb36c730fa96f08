"""An ordinary Celery application. Its settings are in a module `celeryconfig`, which a test writes.

It says what it has done in the file `journal`, in the working folder.
"""

import os
import signal
import time
from pathlib import Path

from celery import Celery, signals, states

app = Celery("shop")
app.config_from_object("celeryconfig")


def note(line):
    with Path("journal").open("a") as journal:
        journal.write(f"{line}\n")


@signals.task_postrun.connect
def note_result(task_id, task, state, **_):
    if state in states.READY_STATES and not task.ignore_result:
        note(f"answered {task_id}")


@signals.task_revoked.connect
def note_revocation(request, **_):
    note(f"answered {request.id}")


@app.task
def add(x, y):
    return x + y


@app.task
def divide(x, y):
    return x / y


@app.task
def clock():
    return time.time()


@app.task(bind=True)
def succeed_after(self, retries, countdown):
    if self.request.retries < retries:
        raise self.retry(countdown=countdown)
    return self.request.retries


@app.task(bind=True, acks_late=True, reject_on_worker_lost=True)
def crash_once(self):
    if not self.request.delivery_info["redelivered"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@app.task(ignore_result=True)
def pay(number, is_slow):
    """A slow payment lasts until there is a file `gate`."""
    note(f"started {number}")
    while is_slow and not Path("gate").exists():
        time.sleep(0.02)
    note(f"paid {number}")
