"""A message that keeps failing moves to a dead-letter queue, from which it can be sent back.

Usage: python dead_letters.py [URL]
"""

import sys

import meshmq

with meshmq.sync.connect(*sys.argv[1:]) as client:
    failed = client.queue("example-failed-payments")
    failed.create()
    payments = client.queue("example-payments")
    payments.create(
        subscriptions=["example/payments"],
        max_redeliveries=2,
        redelivery_delay_ms=50,
        dead_letter_queue=failed.name,
    )

    client.publish("example/payments", {"amount": 12})

    with client.consume(payments.name) as consumer:
        for _ in range(3):
            message = consumer.receive()
            print("attempt", message.failures + 1, "fails")
            message.nack(confirm=True)

        for letter in failed.browse():
            print(letter.dead_letter.reason, "in", letter.dead_letter.queue)
        failed.send_back_all()

        message = consumer.receive()
        print("paid", message.json()["amount"])
        message.ack()

    payments.delete()
    failed.delete()
