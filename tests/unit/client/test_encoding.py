"""What the client makes of a publish's arguments."""

from datetime import UTC, datetime, timedelta, timezone
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import InvalidInput
from meshmq.client.encoding import compose
from meshmq.envelope import Header, encode_header, header_of, pack

JSON = "application/json"


def composed(body=b"", **options):
    header, encoded = compose(body, options)
    return header_of(pack(b"t", header, encoded)), encoded


@pytest.mark.parametrize(
    ("body", "encoded", "is_text", "content_type"),
    [
        (bytearray(b"\xff"), b"\xff", False, None),
        ("é", b"\xc3\xa9", True, None),
        ({"é": [1, None]}, b'{"\xc3\xa9":[1,null]}', True, JSON),
        (MappingProxyType({"a": (True,)}), b'{"a":[true]}', True, JSON),
        ([], b"[]", True, JSON),
        (0, b"0", True, JSON),
    ],
)
def test_bodies(body, encoded, is_text, content_type):
    assert composed(body) == (Header(content_type=content_type, is_text=is_text), encoded)
    assert composed(body, content_type="a/b")[0].content_type == "a/b"


@pytest.mark.parametrize(
    "time",
    [
        datetime(1970, 1, 2, tzinfo=UTC),
        datetime(1970, 1, 2, 1, tzinfo=timezone(timedelta(hours=1))),
        "1970-01-02 00:00Z",
    ],
)
def test_a_time_to_deliver_at(time):
    assert composed(deliver_at=time)[0] == Header(due_at_ms=86_400_000)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"body": None}, "is None"),
        ({"body": {"a": float("nan")}}, "as JSON"),
        ({"body": [b"bytes"]}, "JSON has no bytes"),
        ({"body": "a\ud800"}, "position 2"),
        ({"key": "\ud800"}, "cannot be encoded"),
        ({"key": "k" * 65_535}, "the limit is 65,535"),
        ({"priority": 10}, "from 0 to 9"),
        ({"ttl_ms": -1}, "ttl_ms"),
        ({"delay_ms": 1.5}, "whole number"),
        ({"delay_ms": 1, "deliver_at": "2030-01-01Z"}, "not both"),
        ({"deliver_at": datetime(2030, 1, 1)}, "no time zone"),
        ({"deliver_at": "2030-01-01"}, "Add the time zone"),
        ({"deliver_at": datetime.max.replace(tzinfo=UTC)}, "from 1970 to"),
        ({"deliver_at": 1_900_000_000}, "not int"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(InvalidInput, match=words):
        composed(**options)


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(TypeError, match="'ttl'"):
        composed(ttl=5)


@given(st.text())
def test_the_short_cut_for_a_key_gives_the_usual_header(key):
    assert compose(b"", {"key": key})[0] == encode_header(Header(key=key))
