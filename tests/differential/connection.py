"""A blocking connection that tells replies from what a broker sends of its own accord."""

import socket
from collections import defaultdict, deque
from urllib.parse import unquote, urlsplit

from tests.support import amqp091_wire as wire
from tests.support.waiting import DEADLINE_S

_NOTICES = "basic.deliver", "basic.return", "basic.ack", "basic.nack", "basic.cancel"


class Connection:
    def __init__(self, url, on_notice):
        parts = urlsplit(url)
        self._socket = socket.create_connection((parts.hostname, parts.port), DEADLINE_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader, self._on_notice = wire.Reader(), on_notice
        self._replies, self._open, self._unsent = defaultdict(deque), {0}, []
        self.ending = None  # The broker's `connection.close`.
        login = unquote(parts.username or "guest"), unquote(parts.password or "guest")
        for data in wire.opening(*login, unquote(parts.path[1:]) or "/"):
            self._socket.sendall(data)
            assert self.reply(0) is not self.ending, self.ending

    def send(self, channel, name, /, body=None, properties=None, **fields):
        """Queue a method, on a channel that is opened first if need be. Reading flushes it."""
        if channel not in self._open:
            self._open.add(channel)
            assert self.call(channel, "channel.open").name == "channel.openok"
        frames = [wire.method_frame(channel, name, **fields)]
        if name == "basic.publish":
            frames += wire.content_frames(channel, properties or {}, body or b"")
        self._unsent += frames

    def flush(self):
        if self._unsent:
            self._socket.sendall(b"".join(self._unsent))
            self._unsent = []

    def call(self, channel, name, /, **fields):
        self.send(channel, name, **fields)
        return self.reply(channel)

    def ping(self, channel):
        """Ask for a reply that changes nothing, and comes after all that the channel has sent."""
        self.send(channel, "exchange.declare", exchange="amq.direct", passive=True)

    def reply(self, channel):
        """Return the channel's next reply, which may be its closing or the connection's."""
        while not self._replies[channel]:
            if self.ending:
                return self.ending
            self.receive()
        return self._replies[channel].popleft()

    def receive(self):
        self.flush()
        data = self._socket.recv(2**18)
        assert data, "the broker hung up without `connection.close`"
        for command in self._reader.read(data):
            if command.name in _NOTICES:
                self._on_notice(command)
            elif command.name == "connection.close":
                self.ending = command
                self.send(0, "connection.closeok")
                self.flush()
            else:
                self._replies[command.channel].append(command)
                if command.name == "channel.close":
                    self.send(command.channel, "channel.closeok")
                if command.name in ("channel.close", "channel.closeok"):
                    self._open.discard(command.channel)

    def close(self):
        with self._socket:
            if not self.ending:
                fields = {"reply_code": 200, "reply_text": "", "class_id": 0, "method_id": 0}
                self.call(0, "connection.close", **fields)
