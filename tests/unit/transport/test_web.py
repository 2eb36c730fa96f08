"""Reading a request's body."""

import weakref
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from meshmq.errors import InvalidInput
from meshmq_node.transport.http.web import read_body


class Piece(bytearray):
    """A chunk of a body that, unlike bytes, can be watched by a weak reference."""


async def test_a_body_that_is_cut_short_is_freed_while_its_error_lives():
    pieces = [Piece(b"half")]
    watched = weakref.ref(pieces[0])
    pieces.insert(0, Piece(b"last"))  # The loop's own variable keeps one.

    def read():
        if not pieces:
            raise ConnectionResetError
        return pieces.pop()

    content = Mock(readany=AsyncMock(wraps=read), total_bytes=0)
    content.read_nowait.return_value, content.at_eof.return_value = b"", False
    request = MagicMock(content_length=100, headers={}, content=content)
    with pytest.raises(InvalidInput, match="cut short") as caught:
        await read_body(request, 100, Mock())
    assert caught.tb is not None and watched() is None
