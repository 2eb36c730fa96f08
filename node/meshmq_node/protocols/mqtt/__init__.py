"""MQTT 3.1, 3.1.1 and 5, as docs/mqtt.md describes them. Nothing here does I/O.

Start at handler.py, which serves one connection. It passes PUBLISH packets to inbound.py and
SUBSCRIBE packets to subscriptions.py. Messages for the client go through feeds.py, outbound.py and
writer.py.
"""
