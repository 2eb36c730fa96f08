"""Turn each order into exactly one invoice, by acknowledging and publishing in a transaction.

Usage: python transactions.py [URL]
"""

import sys

import meshmq


def write_invoice(client: meshmq.sync.Client, message: meshmq.sync.Message, *, fail: bool) -> None:
    # Leaving the block commits both steps. An exception rolls both back.
    with client.transaction() as transaction:
        transaction.ack(message)  # This comes first, so that a rollback gives the order back.
        order = message.json()
        transaction.publish("example/invoices", {"order": order["id"], "due": order["total"]})
        if fail:
            raise RuntimeError("the tax service is down")


with meshmq.sync.connect(*sys.argv[1:]) as client:
    orders, invoices = client.queue("example-orders"), client.queue("example-invoices")
    orders.create(subscriptions=["example/orders"])
    invoices.create(subscriptions=["example/invoices"])

    client.publish("example/orders", {"id": 1, "total": 40})
    client.publish("example/orders", {"id": 2, "total": 75})

    with client.consume(orders.name) as consumer:
        for fail in False, True, False:
            message = consumer.receive()
            name = f"order {message.json()['id']}{', again' if message.redelivered else ''}"
            try:
                write_invoice(client, message, fail=fail)
                print(f"{name}: committed")
            except RuntimeError as error:
                print(f"{name}: rolled back, because {error}")

    for invoice in invoices.browse():
        print("invoice", invoice.json())
    print("orders left:", orders.describe()["depth"])

    orders.delete()
    invoices.delete()
