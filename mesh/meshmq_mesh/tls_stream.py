"""A TLS connection after its handshake.

asyncio's own TLS transport keeps a buffer of 256 KiB for each connection, and cannot close only one
direction. This one holds no bytes: it passes them straight on, and leaves flow control to the
socket.
"""

import asyncio
import contextlib
import ssl
from typing import Any, cast

from meshmq_mesh.large_reads import LargeReads
from meshmq_mesh.tls_state import TlsState


class TlsStream(asyncio.Transport, LargeReads):
    """The protocol of the socket below, and the transport of the protocol above."""

    def __init__(self, socket: asyncio.Transport, state: TlsState, above: asyncio.Protocol) -> None:
        super().__init__()
        self._socket = socket
        self._state = state
        self._above = above
        self._has_ended = False

    def data_received(self, data: bytes) -> None:
        if self._has_ended:
            return
        state = self._state
        if plain := state.decrypt(data):
            self._above.data_received(plain)
        if state.error is not None:
            self.abort()
        elif state.has_input_ended and not self.eof_received():
            self.close()

    def eof_received(self) -> bool | None:
        return self._above.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_ended = True
        self._above.connection_lost(self._state.error or exc)
        self._above = asyncio.Protocol()  # So that no cycle keeps OpenSSL's memory.

    def pause_writing(self) -> None:
        self._above.pause_writing()

    def resume_writing(self) -> None:
        self._above.resume_writing()

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if self._has_ended or not data:
            return
        try:
            records = self._state.encrypt(data)
        except ssl.SSLError as error:
            self._state.error = self._state.error or error
            self.abort()
        else:
            self._socket.write(records)

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        """Close the sending direction. Later input is thrown away."""
        self._send_close_notify()
        self._socket.write_eof()

    def close(self) -> None:
        self._send_close_notify()
        self._socket.close()

    def abort(self) -> None:
        self._has_ended = True
        self._socket.abort()

    def _send_close_notify(self) -> None:
        if not self._has_ended and not self._socket.is_closing():
            with contextlib.suppress(ssl.SSLError):  # The peer's close_notify is not awaited.
                self._state.tls.unwrap()
            self._socket.write(self._state.outgoing.read())
        self._has_ended = True

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        match name:
            case "peercert":
                return self._state.certificate
            case "ssl_object":
                return self._state.tls
            case "sslcontext":
                return self._state.tls.context
        return self._socket.get_extra_info(name, default)

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._above = cast(asyncio.Protocol, protocol)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._above

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def is_reading(self) -> bool:
        return self._socket.is_reading()

    def pause_reading(self) -> None:
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._socket.resume_reading()

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._socket.get_write_buffer_limits()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)
