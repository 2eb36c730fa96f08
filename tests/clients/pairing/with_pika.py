"""pika, as tests/support/third_party_clients.py drives it: ROLE HOST PORT TOPIC."""

import json
import sys

import pika

role, host, port, topic = sys.argv[1:]
key = topic.translate(str.maketrans("/.", "./"))
connection = pika.BlockingConnection(pika.ConnectionParameters(host, int(port)))
channel = connection.channel()
if role == "publish":
    channel.confirm_delivery()
    for document in json.load(sys.stdin):
        given = pika.BasicProperties(document["content_type"], headers=document["properties"])
        channel.basic_publish("amq.topic", key, bytes.fromhex(document["body"]), given)
    connection.close()
    sys.exit()

queue = channel.queue_declare("", exclusive=True).method.queue
channel.queue_bind(queue, "amq.topic", key)
for delivery, given, body in channel.consume(queue):
    assert (delivery.exchange, delivery.routing_key) == ("amq.topic", key)
    document = {
        "body": body.hex(),
        "content_type": given.content_type,
        "properties": given.headers or {},
    }
    print(json.dumps(document), flush=True)
    if role == "respond" and given.reply_to:
        echoed = pika.BasicProperties(correlation_id=given.correlation_id)
        channel.basic_publish("", given.reply_to, b"pika:" + body, echoed)
    channel.basic_ack(delivery.delivery_tag)
