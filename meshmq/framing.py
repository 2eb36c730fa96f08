"""Length-prefixed frames, for the native protocol and for connections between nodes. No I/O.

asyncio's `StreamReader` could cut frames too, but it needs an event loop, and the simulator runs
this same code without one.
"""

import struct
from typing import Any, Final

from meshmq.errors import InvalidInput, Problem, invalid

LENGTH: Final = struct.Struct("!I")
_LENGTH_BYTES: Final = 4


class FrameTooLarge(InvalidInput):
    def __init__(self, frame_bytes: int, frame_bytes_max: int) -> None:
        message = f"A frame of {frame_bytes:,} bytes is over the limit of {frame_bytes_max:,}."
        super().__init__(Problem("invalid-frame", message, "Send less at once."))
        self.frame_bytes = frame_bytes


def frame(payload: bytes) -> bytes:
    return LENGTH.pack(len(payload)) + payload


class FrameReader:
    """Turns a stream into frames. The stream opens with a protocol's name and its version."""

    def __init__(self, name: bytes, version: int, frame_bytes_max: int) -> None:
        self.frame_bytes_max = frame_bytes_max
        self.preamble = name + version.to_bytes(2, "big")
        self._name = name
        self._version = version
        self._opened = False
        # Frames are cut from `_data`, starting at `_at`. What arrives before it is used up waits
        # in `_later`, so that a large frame is not copied again for each piece of it.
        self._data = b""
        self._at = 0
        self._later = bytearray()
        self._later_bytes = 0

    @property
    def unread(self) -> int:
        return len(self._data) - self._at + self._later_bytes

    @property
    def wanted(self) -> int:
        """The least that `unread` will be once the next frame is complete."""
        size = self._length() if self._opened and self._has(_LENGTH_BYTES) else 0
        return max(self.unread, min(_LENGTH_BYTES + size, self.frame_bytes_max) if size else 0)

    def feed(self, data: bytes) -> None:
        if self.unread:
            self._later += data
            self._later_bytes += len(data)
        else:
            self._data, self._at = data, 0

    def take(self) -> bytes | None:
        """Remove one frame, or return None if it is incomplete. Raises InvalidInput."""
        if not (self._opened or self._open()) or not self._has(_LENGTH_BYTES):
            return None
        size = self._length()
        if size > self.frame_bytes_max:  # Refuse now, so that its body is never awaited.
            raise FrameTooLarge(size, self.frame_bytes_max)
        if not self._has(_LENGTH_BYTES + size):
            return None
        start = self._at + _LENGTH_BYTES
        payload = self._data[start : start + size]
        self._skip(_LENGTH_BYTES + size)
        return payload

    def _has(self, count: int) -> bool:
        """Return whether this many bytes are unread, and if so see that `_data` holds them."""
        if self._at + count <= len(self._data):
            return True
        if count > self.unread:
            return False
        pieces: list[Any] = [self._data[self._at :], self._later]
        self._data, self._at = b"".join(pieces), 0
        self._later, self._later_bytes = bytearray(), 0
        return True

    def _length(self) -> int:
        data, at = self._data, self._at
        return data[at] * 2**24 + data[at + 1] * 2**16 + data[at + 2] * 2**8 + data[at + 3]

    def _skip(self, count: int) -> None:
        self._at += count
        # Only unread bytes are charged to a connection, so never keep more read ones than those.
        if self._at * 2 > len(self._data):
            self._data, self._at = self._data[self._at :], 0

    def _open(self) -> bool:
        self._has(min(self.unread, len(self.preamble)))
        start = self._data[: len(self.preamble)]
        if start.startswith(b"\x16\x03"):
            message = "One end uses TLS, and the other has none on this port."
            raise invalid("protocol", message, "Give both their certificates: see `meshmq certs`.")
        if not self._name.startswith(start[: len(self._name)]):
            raise invalid(
                "protocol",
                f"The other end speaks another protocol: it began with {start!r}.",
                "Check the port: by default clients use 5550, nodes 5551, and HTTP 8080.",
            )
        if len(start) < len(self.preamble):
            return False
        version = int.from_bytes(start[len(self._name) :], "big")
        if version != self._version:
            message = f"The other end speaks version {version}, and this one {self._version}."
            raise InvalidInput(Problem("unsupported-version", message, "Upgrade the older one."))
        self._skip(len(start))
        self._opened = True
        return True
