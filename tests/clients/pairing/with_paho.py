"""paho-mqtt, as tests/support/third_party_clients.py drives it: ROLE HOST PORT ADDRESS."""

import json
import sys

import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

role, host, port, address = sys.argv[1:]
client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)


def show(client, userdata, message):
    given = message.properties
    document = {
        "body": message.payload.hex(),
        "content_type": getattr(given, "ContentType", None),
        "properties": dict(getattr(given, "UserProperty", [])),
    }
    print(json.dumps(document), flush=True)
    if role == "respond" and hasattr(given, "ResponseTopic"):
        echoed = Properties(PacketTypes.PUBLISH)
        echoed.CorrelationData = given.CorrelationData
        client.publish(given.ResponseTopic, b"paho:" + message.payload, qos=1, properties=echoed)


client.on_message = show
client.connect(host, int(port))
if role == "publish":
    client.loop_start()
    for document in json.load(sys.stdin):
        properties = Properties(PacketTypes.PUBLISH)
        properties.ContentType = document["content_type"]
        if document["properties"]:
            properties.UserProperty = list(document["properties"].items())
        body = bytes.fromhex(document["body"])
        client.publish(address, body, qos=1, properties=properties).wait_for_publish()
    client.disconnect()
    client.loop_stop()
else:
    client.subscribe(address, qos=1)
    client.loop_forever()
