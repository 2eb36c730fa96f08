"""What all stored files share: a versioned preamble, then checksummed records."""

import struct
import zlib
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from consensus.disk import Bytes, Files

FORMAT_VERSION = 1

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


def preamble(kind: bytes) -> bytes:
    return _PREAMBLE.pack(kind, FORMAT_VERSION, zlib.crc32(kind + _LENGTH.pack(FORMAT_VERSION)))


def check_preamble(data: bytes, kind: bytes, path: str) -> None:
    if len(data) < PREAMBLE_BYTES:
        raise Damaged(path, len(data), "the file ends too soon")
    found, version, checksum = _PREAMBLE.unpack_from(data)
    if found != kind or checksum != zlib.crc32(data[:12]):
        raise Damaged(path, 0, "it does not start as such a file should")
    if version > FORMAT_VERSION:
        raise NewerFormat(path, version)


def record_header(payload: Bytes) -> bytes:
    return _RECORD.pack(zlib.crc32(payload, zlib.crc32(_LENGTH.pack(len(payload)))), len(payload))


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


def read_records(
    disk: Files, name: str, kind: bytes, end: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """Yield each record's offset and payload, up to `end`. Raises Damaged or NewerFormat."""
    path, size = disk.path(name), disk.size(name)
    if end is not None and size < end:
        raise Damaged(path, size, f"the file ends there, but was synced up to {end}")
    end = size if end is None else end
    buffer, buffer_offset = disk.read(name, 0, _READ_BYTES), 0
    check_preamble(buffer, kind, path)
    offset = PREAMBLE_BYTES
    while offset < end:
        at = offset - buffer_offset
        if at + RECORD_HEADER_BYTES > len(buffer):
            buffer, buffer_offset, at = disk.read(name, offset, _READ_BYTES), offset, 0
        length = RECORD_HEADER_BYTES
        if len(buffer) >= at + length:
            length += _RECORD.unpack_from(buffer, at)[1]
        if offset + length > end:
            raise Damaged(path, offset, "a record runs past the end of the file")
        if at + length > len(buffer):
            buffer, buffer_offset, at = disk.read(name, offset, max(length, _READ_BYTES)), offset, 0
        yield offset, open_record(buffer[at : at + length], path, offset)
        offset += length


def read_header(records: Iterator[tuple[int, bytes]], shape: type[Decoded], path: str) -> Decoded:
    """Decode a file's first record. Raises Damaged."""
    offset, payload = next(records, (PREAMBLE_BYTES, b""))
    try:
        return msgspec.msgpack.decode(payload, type=shape)
    except msgspec.DecodeError as error:
        raise Damaged(path, offset, f"its header cannot be read ({error})") from None
