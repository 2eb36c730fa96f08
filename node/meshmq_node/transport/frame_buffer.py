"""The input of an AMQP connection, which in either version is a protocol header and then frames."""

from typing import Final

_HEADER_BYTES: Final = 8


class FrameBuffer:
    """Each version's reader extends this, and parses `_data` from `_at` on."""

    def __init__(self) -> None:
        self._data = b""
        self._at = 0

    @property
    def unread(self) -> int:
        return len(self._data) - self._at

    def feed(self, data: bytes) -> None:
        self._data, self._at = self._data[self._at :] + data, 0

    def take_header(self) -> bytes | None:
        """Return the protocol header, or at once any bytes that cannot be the start of one."""
        header = self._data[self._at : self._at + _HEADER_BYTES]
        if len(header) < _HEADER_BYTES and b"AMQP".startswith(header[:4]):
            return None
        self._at += len(header)
        return header

    def _drop_parsed(self) -> None:
        self._data, self._at = self._data[self._at :], 0
