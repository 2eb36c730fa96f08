"""Length-prefixed frames, for the native protocol and for connections between nodes. No I/O.

asyncio's `StreamReader` could cut frames too, but it needs an event loop, and the simulator runs
this same code without one.
"""

import struct

from meshmq.errors import InvalidInput, Problem, invalid

LENGTH = struct.Struct("!I")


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
        self._buffer = bytearray()

    @property
    def unread(self) -> int:
        return len(self._buffer)

    @property
    def wanted(self) -> int:
        """The least that `unread` will be once the next frame is complete."""
        has_length = self._opened and len(self._buffer) >= LENGTH.size
        size = LENGTH.unpack_from(self._buffer)[0] if has_length else 0
        return max(len(self._buffer), min(LENGTH.size + size, self.frame_bytes_max) if size else 0)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> bytes | None:
        """Remove one frame, or return None if it is incomplete. Raises InvalidInput."""
        buffer = self._buffer
        if not (self._opened or self._open()) or len(buffer) < LENGTH.size:
            return None
        (size,) = LENGTH.unpack_from(buffer)
        if size > self.frame_bytes_max:  # Refuse now, so that its body is never awaited.
            raise FrameTooLarge(size, self.frame_bytes_max)
        end = LENGTH.size + size
        if len(buffer) < end:
            return None
        with memoryview(buffer) as view:
            payload = bytes(view[LENGTH.size : end])
        del buffer[:end]
        return payload

    def _open(self) -> bool:
        start = bytes(self._buffer[: len(self.preamble)])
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
        del self._buffer[: len(start)]
        self._opened = True
        return True
