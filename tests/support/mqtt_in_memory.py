"""An MQTT client of a node that runs in memory, whose time a test can move on at will."""

from meshmq_node.protocols.mqtt.handler import MqttHandler
from meshmq_node.transport.protocol_handler import TICK_S
from tests.support import mqtt_packets as packets
from tests.support.sockets import UnlimitedSocket


class MemoryClient(UnlimitedSocket):
    def __init__(self, node, client_id, version=5, hello=b"", **options):
        self.node, self.version, self.received = node, version, []
        self._parser = packets.Parser(version)
        self.handler = MqttHandler(node.gateway, self)
        self.send(hello or packets.connect(version, client_id, **options))
        self.connack = self.received.pop(0)

    @property
    def is_closed(self):
        return self.handler.is_over

    def send(self, *data):
        self.handler.receive(b"".join(data))
        self.node.settle()

    def subscribe(self, *filters, qos=1):
        self.send(packets.subscribe(self.version, 1, [(text, qos) for text in filters]))
        return self.take(packets.SUBACK)[0].codes

    def take(self, kind=packets.PUBLISH):
        taken = [each for each in self.received if each.kind == kind]
        self.received = [each for each in self.received if each.kind != kind]
        return taken

    def stay_silent(self, seconds):
        for _ in range(int(seconds / TICK_S)):
            if not self.is_closed:
                self.handler.tick(is_reading=True)
        self.node.settle()

    def write(self, data):
        self.received += self._parser.feed(data)

    def close(self):
        pass
