"""Urgent messages go first, delayed ones wait, and a scheduled one can be cancelled.

Usage: python scheduling.py [URL]
"""

import sys
from datetime import UTC, datetime, timedelta

import meshmq

with meshmq.sync.connect(*sys.argv[1:]) as client:
    queue = client.queue("example-scheduling")
    queue.create(subscriptions=["example/tasks"])

    client.publish("example/tasks", "routine")
    client.publish("example/tasks", "urgent", priority=9)
    client.publish("example/tasks", "in half a second", delay_ms=500)
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    reminder = client.publish("example/tasks", "tomorrow", deliver_at=tomorrow)

    with client.consume(queue.name) as consumer:
        for _ in range(3):
            message = consumer.receive()
            print(message.text)
            message.ack()

    for waiting in queue.browse(state="scheduled"):
        print("still scheduled:", waiting.text)
    queue.delete_message(reminder.id)
    print("left after cancelling:", queue.describe()["depth"])

    queue.delete()
