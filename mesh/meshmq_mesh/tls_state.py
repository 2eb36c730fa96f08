"""One TLS connection's handshake and records, as bytes in and bytes out."""

import ssl
from typing import Any, Final

# OpenSSL's buffers never shrink, so they are given no more than one record at a time.
_RECORD_BYTES: Final = 2**14


class TlsState:
    """The state of one TLS connection. No I/O."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """With a `server_name` this is the client's end, and otherwise the server's."""
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, not server_name, server_name)
        self.certificate: dict[str, Any] | None = None  # The other end's, if it was verified.
        self.has_input_ended = False  # By the other end's close_notify, or by an error.
        self.error: ssl.SSLError | None = None

    def advance_handshake(self) -> bool | ssl.SSLError:
        """Take the handshake as far as the input allows, and say whether it is done."""
        try:
            self.tls.do_handshake()
            self.certificate = self.tls.getpeercert()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError as error:
            return error
        except ValueError:  # A name in the certificate is not valid text.
            return ssl.SSLError()
        return True

    def decrypt(self, data: bytes) -> bytes:
        """Return the content of the records that `data` completes. Check `has_input_ended` next."""
        incoming, tls, view = self.incoming, self.tls, memoryview(data)
        pieces: list[bytes] = []
        for start in range(0, len(data) or 1, _RECORD_BYTES):
            if self.has_input_ended:
                break
            incoming.write(view[start : start + _RECORD_BYTES])
            try:
                while incoming.pending and not self.has_input_ended:
                    piece = tls.read(_RECORD_BYTES)
                    pieces.append(piece)
                    self.has_input_ended = not piece
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                self.error, self.has_input_ended = error, True
        return b"".join(pieces)

    def encrypt(self, data: "bytes | bytearray | memoryview[Any]") -> bytes:
        """Raises ssl.SSLError."""
        view = memoryview(data).cast("B")
        records: list[bytes] = []
        for start in range(0, len(view), _RECORD_BYTES):
            self.tls.write(view[start : start + _RECORD_BYTES])
            records.append(self.outgoing.read())
        return b"".join(records)
