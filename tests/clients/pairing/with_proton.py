"""python-qpid-proton, as tests/support/third_party_clients.py drives it: ROLE HOST PORT ADDRESS."""

import json
import sys

from proton import Message
from proton.utils import BlockingConnection

role, host, port, address = sys.argv[1:]
connection = BlockingConnection(f"amqp://{host}:{port}", timeout=None)
if role == "publish":
    sender = connection.create_sender(address)
    for document in json.load(sys.stdin):
        message = Message(bytes.fromhex(document["body"]), inferred=True, durable=True)
        message.content_type, message.properties = document["content_type"], document["properties"]
        sender.send(message)
    connection.close()
    sys.exit()

receiver = connection.create_receiver(address, credit=100)
replies = connection.create_sender(None) if role == "respond" else None
while True:
    message = receiver.receive()
    body = bytes(message.body or b"")
    document = {
        "body": body.hex(),
        "content_type": None if message.content_type == "None" else message.content_type,
        "properties": message.properties or {},
    }
    print(json.dumps(document), flush=True)
    if replies and message.reply_to:
        reply = Message(b"proton:" + body, inferred=True, address=message.reply_to)
        given = message.correlation_id  # Proton gives a binary one as a view, but takes none.
        reply.correlation_id = bytes(given) if isinstance(given, memoryview) else given
        replies.send(reply)
    receiver.accept()
