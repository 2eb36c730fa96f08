"""The MQTT workload: clients whose sessions must survive every fault."""

from array import array
from collections import defaultdict
from functools import partial
from itertools import count, islice

from meshmq import envelope
from meshmq_node.protocols.mqtt.handler import MqttHandler
from meshmq_node.statemachine.mqtt import filters
from meshmq_node.statemachine.sites.mqtt_groups import away_mark
from meshmq_node.transport.protocol_handler import TICK_S
from tests.simulator.clients import LATENCY_S
from tests.simulator.events import Violation
from tests.support import mqtt_packets as packets
from tests.support.mqtt_packets import CONNACK, PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, SUBACK
from tests.support.sockets import UnlimitedSocket

DATA, STATE, WILL = "things/data", "things/state/", "things/gone"
LAMP = "things/lamp"
SHARE = f"$share/g/{DATA}"
GROUP = filters.parse(SHARE).queue
_UNAVAILABLE = {4: 0x03, 5: 0x88}  # In a CONNACK, by version.
_UNSPECIFIC, _QUOTA_EXCEEDED = 0x83, 0x97


class MqttWorkload:
    """A QoS 2 sender and receiver, a mixed-QoS lamp, and a shared group at up to three sites."""

    def __init__(self, world):
        random, sites = world.events.random, world.sites[:3]
        self.sender = Sender(world, sites[0], "sender")
        self.receiver = Receiver(world, random.choice(sites[:2]), "receiver", DATA, 2)
        self.members = [Receiver(world, each, "member", SHARE, 1) for each in sites]
        self.lamp = Lamp(world, sites[0], "lamp")
        self.clients = [self.sender, self.receiver, self.lamp, *self.members]
        self._world = world

    def until_subscribed(self):
        if any(each.wanted for each in self.clients):
            return "a device has not subscribed"
        return None

    def start(self):
        """Subscribe to retained messages late, so that some must be copied between sites."""
        events = self._world.events
        self.sender.is_publishing = self.lamp.is_publishing = True
        events.after(events.random.uniform(0, 3), self.members[1].want, STATE + "+", 0)

    def until_done(self):
        self.sender.is_publishing = self.lamp.is_publishing = False
        if missing := self.until_subscribed() or (self.sender.open and "an exchange is open"):
            return missing
        shared = {number for member in self.members for number in member.received}
        for name, received in (("receiver", set(self.receiver.received)), ("group", shared)):
            if lost := self.sender.accepted - received:
                return f"loss: the {name} lacks {sorted(lost)[:5]}"
        sites = self._world.sites[:2]
        first, *others = (_retained(host) for site in sites for host in site.live_hosts)
        return None if all(each == first for each in others) else "retained messages differ"

    def check_absent_member(self, deadline_s):
        """While all is well and the sender's site has no member, the others must get everything."""
        events, sender, home = self._world.events, self.sender, self.members[0]
        for member in self.members:
            member.is_steady = True
        events.run_until(self._until_members_connected, deadline_s)
        home.stays_away = True
        home.leave()
        events.run_until(self._until_absence_known, deadline_s)
        count, sender.is_publishing = len(sender.accepted), True
        events.run_until(lambda: None if len(sender.accepted) > count else "none sent", deadline_s)
        events.run_until(self.until_done, 5)
        home.stays_away = False

    def _until_members_connected(self):
        sockets = [each.socket for each in self.members]
        if all(each and each.is_open for each in sockets):
            return None
        return "a member of the group is not connected"

    def _until_absence_known(self):
        leader = self.sender.site.leader
        if leader is None or GROUP not in _session_table(leader).abandoned:
            return "the member has not left"
        if (state := leader.core.state).remote_sites.out_of_reach:
            return "a site that is up is thought out of reach"
        if any(away_mark("default", GROUP) in each.interest for each in state.sites.values()):
            return "a member that is connected is thought away"
        return None

    def finish(self):
        """Check what was received, and end the sessions."""
        sender, received = self.sender, self.receiver.received
        if len(set(received)) < len(received):
            raise Violation("duplicate: a message of QoS 2 came twice")
        # The group is served at QoS 1, which may repeat a message.
        shares = [set(member.received) for member in self.members]
        if set(received).union(*shares) - sender.accepted:
            raise Violation("invention: a refused MQTT message was delivered")
        # MQTT 5 can refuse one message and accept the next. If the refusal is lost with the
        # connection, the resent message is stored after the later one. Only a full disk causes a
        # refusal here.
        may_trail = sender.version == 5 and sender.site.has_had_full_disk
        resent = sender.resent if may_trail else set()
        in_turn = [number for number in received if (DATA, b"%d" % number) not in resent]
        if in_turn != sorted(in_turn):
            raise Violation("order: MQTT messages overtook one another")
        if sum(map(len, shares)) > len(set().union(*shares)):
            raise Violation("duplicate: a group got a message at two sites")
        values = _retained(sender.site.leader)
        for topic, last in sender.values.items():
            body = values[topic] and values[topic][envelope.body_start(values[topic]) :]
            if body != last and (topic, body) not in resent:
                raise Violation(f"loss: {topic} retains {body}, and {last} was accepted last")
        self._world.events.counts["messages that came once at QoS 2"] += len(received)
        for client in self.clients:
            client.is_leaving = True
            client.leave()

    def until_gone(self):
        for host in (host for site in self._world.sites[:3] for host in site.live_hosts):
            if not all(each.is_gone for each in self.clients) or _session_table(host).sessions:
                return f"{host} still has MQTT sessions"
        return None


def _session_table(host):
    return host.core.state.tenants["default"].mqtt


def _retained(host):
    """Read the retained messages from the node's own disk, which must have kept each."""
    values = defaultdict(bytes)
    for topic, record in _session_table(host).retained.records.items():
        if not record.is_cleared:
            position = array("Q", [record.position])
            values[topic] = host.core.reader.run_at(position, 0, record.parts)[1][0]
    return values


class Socket(UnlimitedSocket):
    def __init__(self, device, host):
        self.host, self.life, self.is_welcomed = host, host.life, False
        self.has_lost_quorum = False
        self.batcher, self.boot = host.core.batcher, host.core.batcher.boot
        self.handler = MqttHandler(host.gateway, self)
        self._device, self._parser = device, packets.Parser(device.version)

    @property
    def is_open(self):
        return self.is_welcomed and self.host.life == self.life and not self.handler.is_over

    def to_node(self, action, *arguments):
        def act():
            if not self.handler.is_over:
                action(*arguments)

        self.host.events.after(LATENCY_S, self.host.now, self.life, self.host.feed, act)

    def write(self, data):
        self.has_lost_quorum |= not self.host.core.status.has_quorum
        self.host.events.after(LATENCY_S, self._arrive, data)

    def close(self):
        self.host.events.after(LATENCY_S, self._device.leave, self)

    def _arrive(self, data):
        for packet in self._parser.feed(data):
            if self._device.socket is self:
                self._device.receive(packet)


class Device:
    def __init__(self, world, site, name):
        self.site, self.name, self.socket = site, name, None
        self.wanted = []
        self.is_leaving = self.is_gone = self._has_session = False
        self.is_steady = self.stays_away = False  # A steady device never leaves by chance.
        self._events, self._random = world.events, world.events.random
        self.version = self._random.choice([4, 5])
        self._events.after(0, self._watch)

    def send(self, data):
        if self.socket is not None and self.socket.is_welcomed:
            self.socket.to_node(self.socket.handler.receive, data)

    def want(self, text, qos):
        self.wanted.append((text, qos))
        self.send(packets.subscribe(self.version, len(self.wanted), self.wanted))

    def leave(self, socket=None):
        if self.socket is not None and socket in (None, self.socket):
            is_orderly = self.is_leaving or self.stays_away
            if is_orderly or self._random.random() < 0.5:  # Else the node is never told.
                self.socket.to_node(self.socket.handler.disconnected)
            self.socket = None

    def receive(self, packet):
        if packet.kind == SUBACK:
            self.wanted = self.wanted if packet.id < len(self.wanted) else []
        elif packet.kind == CONNACK and packet.reason:
            # A node that is cut off sends the client to another node. If no node took the client,
            # the run would not end. A node that has meanwhile installed a snapshot cannot tell
            # whether the session was opened.
            has_lost_track = self.socket.batcher.boot != self.socket.boot
            if packet.reason not in (_UNAVAILABLE[self.version], has_lost_track and _UNSPECIFIC):
                raise Violation(f"{self.name} was turned away with {packet.reason:#x}")
        elif packet.kind == CONNACK and self.is_leaving:
            self.is_gone = True
            self.leave()
        elif packet.kind == CONNACK:
            if self._has_session and not packet.is_present:
                raise Violation(f"loss: the session of {self.name} has gone")
            self._events.counts["sessions taken up again"] += self._has_session
            self._has_session = self.socket.is_welcomed = True
            if self.wanted:
                self.send(packets.subscribe(self.version, len(self.wanted), self.wanted))
            self.resume()

    def resume(self):
        pass

    def _watch(self):
        if self.is_gone:
            return
        self._events.after(TICK_S, self._watch)
        if (socket := self.socket) is not None:
            socket.to_node(partial(socket.handler.tick, is_reading=True))
            chance = (0 if self.is_steady else 0.03) if socket.host.is_up else 0.3
            if socket.host.life != socket.life or self._random.random() < chance:
                self.leave()
        hosts = [host for host in self.site.hosts if host.is_up]
        if self.socket is None and hosts and not self.stays_away:
            socket = self.socket = Socket(self, self._random.choice(hosts))
            asked = {"session_expiry": 2**31 * (not self.is_leaving), "receive_maximum": 5}
            asked["will"] = packets.will(self.version, WILL, self.name)
            hello = packets.connect(self.version, self.name, self.is_leaving, **asked)
            socket.to_node(socket.handler.receive, hello)


class Sender(Device):
    """A QoS 2 publisher that uses few packet ids, so that each is reused at once."""

    def __init__(self, world, site, name):
        super().__init__(world, site, name)
        self.is_publishing = False
        self.open = {}  # By id: the message, or None once it has been received.
        self.accepted, self.resent, self.values = set(), set(), {}
        self._numbers = count()
        self._events.after(0, self._publish)

    def resume(self):
        for packet_id, message in self.open.items():
            self.resent.add(message)
            self.send(self._packet(packet_id, message, dup=True))

    def receive(self, packet):
        if packet.kind == PUBREC and not packet.reason:
            (topic, body), self.open[packet.id] = self.open[packet.id], None
            if topic == DATA:
                self.accepted.add(int(body))
            else:
                self.values[topic] = body
            self.send(packets.ack(PUBREL, packet.id))
        elif packet.kind in (PUBREC, PUBCOMP):
            is_refused = packet.kind == PUBREC
            if is_refused and not (
                packet.reason == _QUOTA_EXCEEDED and self.site.has_had_full_disk
            ):
                raise Violation(
                    f"an MQTT message was refused with {packet.reason:#x}, for no cause"
                )
            del self.open[packet.id]
        super().receive(packet)

    def _packet(self, packet_id, message, dup=False):
        if message is None:
            return packets.ack(PUBREL, packet_id)
        return packets.publish(self.version, *message, 2, packet_id, message[0] != DATA, dup)

    def _publish(self):
        if not self.is_gone:
            self._events.after(self._random.uniform(0, 0.1), self._publish)
        for packet_id in range(1, self._random.randint(2, 6)) if self.is_publishing else ():
            if packet_id not in self.open:
                message = DATA, b"%d" % next(self._numbers)
                if self._random.random() < 0.15:
                    topic = f"{STATE}{self._random.randrange(30)}"
                    message = topic, self._random.choice([b"", message[1], message[1]])
                self.open[packet_id] = message
                self.send(self._packet(packet_id, message))


class Lamp(Device):
    """A client that publishes bursts of mixed QoS, never resends, and must get them in order."""

    def __init__(self, world, site, name):
        super().__init__(world, site, name)
        self.is_publishing = False
        self.wanted = [(LAMP, self._random.randrange(2))]
        self._numbers, self._first, self._last = count(1), 0, 0
        self._events.after(0, self._publish)

    def resume(self):
        self._first = self._last = next(self._numbers)  # Order is promised within a connection.

    def receive(self, packet):
        if packet.kind == PUBLISH and packet.qos:
            self.send(packets.ack(PUBACK, packet.id))
        # Without a quorum, direct messages stop waiting for the persistent ones before them.
        is_checked = packet.kind == PUBLISH and not (packet.dup or self.socket.has_lost_quorum)
        if is_checked and (number := int(packet.payload)) > self._first:
            if number <= self._last:
                raise Violation(f"order: the lamp heard {number} after {self._last}")
            self._last = number
            self._events.counts["messages of mixed QoS that came in order"] += 1
        super().receive(packet)

    def _publish(self):
        if not self.is_gone:
            self._events.after(self._random.uniform(0, 0.5), self._publish)
        for number in islice(self._numbers, 3) if self.is_publishing else ():
            qos = self._random.randrange(2)
            self.send(packets.publish(self.version, LAMP, b"%d" % number, qos, number % 65_535 + 1))


class Receiver(Device):
    def __init__(self, world, site, name, text, qos):
        super().__init__(world, site, name)
        self.wanted, self.received = [(text, qos)], []
        self._open = set()

    def receive(self, packet):
        if packet.kind == PUBLISH and packet.topic == DATA:
            if packet.id not in self._open:
                self.received.append(int(packet.payload))
            if packet.qos == 2:
                self._open.add(packet.id)
            self.send(packets.ack(PUBREC if packet.qos == 2 else PUBACK, packet.id))
        elif packet.kind == PUBREL:
            self._open.discard(packet.id)
            self.send(packets.ack(PUBCOMP, packet.id))
        super().receive(packet)
