"""One client's WebSocket after its handshake: a connection whose bytes travel in frames."""

from typing import Final

from meshmq_node.transport import websocket_frames as frames
from meshmq_node.transport.connection import Connection
from meshmq_node.transport.sockets import HandlerFactory, Sockets

# Clients close on a message that is over their own limit, and some limits are as low as this.
_FRAME_BYTES_MAX: Final = 65_535
_PONG_BACKLOG_BYTES_MAX: Final = 2**19


class WebSocketConnection(Connection):
    def __init__(self, sockets: Sockets, create_handler: HandlerFactory) -> None:
        super().__init__(sockets, create_handler)
        self._reader = frames.Reader()
        self._closing: bytes | None = None  # The close frame, once it is chosen.

    def data_received(self, data: bytes) -> None:
        if self._closing is not None:
            return
        pieces: list[bytes] = []
        closing = None
        try:
            for opcode, payload in self._reader.read(data):
                if opcode == frames.BINARY:
                    pieces.append(payload)
                elif opcode == frames.CLOSE:
                    closing = frames.closing(frames.NORMAL)
                    break
                elif opcode == frames.PING and self._may_pong():
                    self._transport.write(frames.header(frames.PONG, len(payload)) + payload)
        except frames.Malformed as error:
            closing = frames.closing(error.status, str(error))
        if pieces:
            super().data_received(b"".join(pieces))
        if closing is not None:
            self._close_with(closing)

    def _close_with(self, closing: bytes) -> None:
        if self._closing is None:  # The handler may have closed first, on the last of its input.
            self._closing = closing
            self.handler.disconnected()
            self.close()

    def _may_pong(self) -> bool:
        is_behind = self._throttle.buffered_bytes >= _PONG_BACKLOG_BYTES_MAX
        return not self._is_blocked or (self.has_memory and not is_behind)

    def _send(self, data: bytes) -> None:
        framed: list[bytes] = []
        for at in range(0, len(data), _FRAME_BYTES_MAX):
            payload = data[at : at + _FRAME_BYTES_MAX]
            framed += [frames.header(frames.BINARY, len(payload)), payload]
        super()._send(b"".join(framed))

    def _send_eof(self) -> None:
        self._closing = self._closing or frames.closing(frames.NORMAL)
        self._transport.write(self._closing)
        super()._send_eof()
