"""What all stored files share: a versioned preamble, then checksummed records."""

import struct
import zlib
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from meshmq_consensus.disk import UNREADABLE, Bytes, Files

# The newest format that this release reads. Each file is stamped with the oldest format that can
# hold it.
FORMAT_VERSION = 2

_PREAMBLE = struct.Struct("<8sII")  # kind of file, format version, checksum of both
_RECORD = struct.Struct("<II")  # checksum of the length and the payload, length
_LENGTH = struct.Struct("<I")
PREAMBLE_BYTES = _PREAMBLE.size
RECORD_HEADER_BYTES = _RECORD.size
_READ_BYTES = 2**18

Decoded = TypeVar("Decoded")


class StorageError(Exception):
    """Stored data that cannot be used. Its text is one line for the operator."""


class NewerFormat(StorageError):
    def __init__(self, what: str, version: int, known_version: int = FORMAT_VERSION) -> None:
        super().__init__(
            f"{what} has format version {version}, and this release reads up to {known_version}. "
            "Run the newer release of MeshMQ that wrote it."
        )


class Damaged(StorageError):
    def __init__(self, path: str, offset: int, fault: str) -> None:
        super().__init__(f"{path} is damaged at offset {offset}: {fault}.")
        self.path = path
        self.offset = offset


def read_bytes(disk: Files, name: str, offset: int, count: int) -> bytes:
    """Read stored bytes; every read goes through here. Raises Damaged if the disk fails."""
    try:
        return disk.read(name, offset, count)
    except OSError as error:
        raise _as_damage(error, disk.path(name), offset) from None


def size_of(disk: Files, name: str) -> int:
    """Raises Damaged if the file system cannot tell."""
    try:
        return disk.size(name)
    except OSError as error:
        raise _as_damage(error, disk.path(name), 0) from None


def _as_damage(error: OSError, path: str, offset: int) -> Exception:
    """Turn a media error into Damaged. A peer's copy would not cure others, such as EACCES."""
    if error.errno in UNREADABLE:
        return Damaged(path, offset, f"it cannot be read ({error.strerror})")
    return error


def preamble(kind: bytes, version: int = 1) -> bytes:
    return _PREAMBLE.pack(kind, version, zlib.crc32(kind + _LENGTH.pack(version)))


def check_preamble(data: bytes, kind: bytes, path: str) -> None:
    if len(data) < PREAMBLE_BYTES:
        raise Damaged(path, len(data), "the file ends too soon")
    found, version, checksum = _PREAMBLE.unpack_from(data)
    if found != kind or checksum != zlib.crc32(data[:12]):
        raise Damaged(path, 0, "it does not start as such a file should")
    if version > FORMAT_VERSION:
        raise NewerFormat(path, version)


def record_header(payload: Bytes, prefix: bytes = b"") -> bytes:
    """Return what comes before `payload` in a record of `prefix` and `payload`."""
    size = len(prefix) + len(payload)
    return _RECORD.pack(zlib.crc32(payload, zlib.crc32(_LENGTH.pack(size) + prefix)), size) + prefix


def record(payload: bytes) -> bytes:
    return record_header(payload) + payload


def open_record(data: bytes, path: str, offset: int) -> bytes:
    """Return the payload of the record that `data` starts with. Raises Damaged."""
    if len(data) >= RECORD_HEADER_BYTES:
        checksum, size = _RECORD.unpack_from(data)
        end = RECORD_HEADER_BYTES + size
        if len(data) >= end and zlib.crc32(memoryview(data)[4:end]) == checksum:
            return data[RECORD_HEADER_BYTES:end]
    raise Damaged(path, offset, "a record does not match its checksum")


class _ReadAhead:
    """Reads a file in large pieces, but reports a failure only for the bytes asked for."""

    def __init__(self, disk: Files, name: str, end: int) -> None:
        self._disk = disk
        self._name = name
        # Bytes past the end were never synced, so a bad sector there is not damage.
        self._end = end
        self._buffer = b""
        self._start = 0
        self._failed_until = 0  # A failing read can take seconds, so it is not repeated.

    def read(self, offset: int, count: int) -> bytes:
        at = offset - self._start
        if at + count > len(self._buffer):
            self._buffer, self._start, at = self._fetch(offset, count), offset, 0
        return self._buffer[at : at + count]

    def _fetch(self, offset: int, count: int) -> bytes:
        ahead = min(_READ_BYTES, self._end - offset)
        if ahead > count and offset >= self._failed_until:
            try:
                return read_bytes(self._disk, self._name, offset, ahead)
            except Damaged:
                self._failed_until = offset + ahead
        return read_bytes(self._disk, self._name, offset, count)


def read_records(
    disk: Files, name: str, kind: bytes, end: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """Yield each record's offset and payload, up to `end`. Raises Damaged or NewerFormat."""
    path, size = disk.path(name), size_of(disk, name)
    if end is not None and size < end:
        raise Damaged(path, size, f"the file ends there, but was synced up to {end}")
    end = size if end is None else end
    file = _ReadAhead(disk, name, end)
    check_preamble(file.read(0, PREAMBLE_BYTES), kind, path)
    offset = PREAMBLE_BYTES
    while offset < end:
        length = RECORD_HEADER_BYTES
        if len(header := file.read(offset, length)) == length:
            length += _RECORD.unpack(header)[1]
        if offset + length > end:
            raise Damaged(path, offset, "a record runs past the end of the file")
        yield offset, open_record(file.read(offset, length), path, offset)
        offset += length


def read_header(records: Iterator[tuple[int, bytes]], shape: type[Decoded], path: str) -> Decoded:
    """Decode a file's first record. Raises Damaged."""
    offset, payload = next(records, (PREAMBLE_BYTES, b""))
    try:
        return msgspec.msgpack.decode(payload, type=shape)
    except msgspec.DecodeError as error:
        raise Damaged(path, offset, f"its header cannot be read ({error})") from None
