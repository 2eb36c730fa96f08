"""Sizes, durations and times as people write them."""

import contextlib
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq.units import format_time, parse_duration_ms, parse_size, parse_time_ms

MARCH_MS = 1_772_323_200_000  # 2026-03-01 at midnight in UTC
HOUR_MS = 3_600_000


@pytest.mark.parametrize(
    ("text", "size"),
    [("400MB", 400_000_000), ("1 GiB", 2**30), (" 1.5kb ", 1500), ("1_024", 1024), ("7B", 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "MB", "1M", "1e3", "\u0661", "9" * 5000])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="such as 20MB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "duration_ms"),
    [
        ("0", 0),
        ("0s", 0),
        ("500ms", 500),
        ("30 S", 30_000),
        ("0.29s", 290),
        ("1.5h", 5_400_000),
        ("1h30m", 5_400_000),
        ("2d", 172_800_000),
        ("1m 1s 1ms", 61_001),
    ],
)
def test_durations(text, duration_ms):
    assert parse_duration_ms(text) == duration_ms


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("30", "a unit, as in 30s"),
        ("", "such as"),
        ("-1s", "such as"),
        ("1h30", "such as"),
        ("1s1s", "such as"),
        ("0.1ms", "at least 1ms"),
        ("9999999d", "at most"),
    ],
)
def test_bad_durations(text, remedy):
    with pytest.raises(ValueError, match=remedy):
        parse_duration_ms(text)


@pytest.mark.parametrize(
    ("text", "after_ms"),
    [
        ("2026-03-01T00:00:00Z", 0),
        ("2026-03-01t00:00:00.5z", 500),
        ("2026-03-01 00:00:00.123999999 UTC", 123),
        ("2026-03-01 02:00+01:00", HOUR_MS),
        ("2026-03-01T00:00:00-0130", HOUR_MS * 1.5),
        ("2026-03-01Z", 0),
        ("2026-02-28T23:59:60Z", 0),
    ],
)
def test_times_with_a_zone(text, after_ms):
    assert parse_time_ms(text, local=False) == MARCH_MS + after_ms


@pytest.fixture
def in_new_york():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


def test_a_time_with_no_zone_is_local_on_its_own_date_or_is_refused(in_new_york):
    assert parse_time_ms("2026-03-01", local=True) == MARCH_MS + 5 * HOUR_MS
    assert format_time(parse_time_ms("2026-07-01 12:00", local=True)) == "2026-07-01T16:00:00.000Z"
    with pytest.raises(ValueError, match="time zone, as in 2026-03-01T00:00:00Z"):
        parse_time_ms("2026-03-01", local=False)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("yesterday", "such as"),
        ("2026-03-01T00:00+24:00", "such as"),
        ("2026-02-30", "that exist"),
        ("2026-03-01T24:00Z", "that exist"),
        ("1969-12-31T23:59:59Z", "from 1970"),
        ("0001-01-01", "from 1970"),
        ("9999-12-31", "from 1970"),
    ],
)
def test_bad_times(text, remedy):
    with pytest.raises(ValueError, match=remedy):
        parse_time_ms(text, local=True)


@given(st.integers(0, 35_000_000_000_000))
def test_a_formatted_time_reads_back(time_ms):
    assert parse_time_ms(format_time(time_ms), local=False) == time_ms


def test_any_number_can_be_formatted():
    assert format_time(-1) == "1970-01-01T00:00:00.000Z"
    assert format_time(2**70) == "9999-12-31T23:59:59.999Z"


@given(st.from_regex(r"\A[0-9]{4}-[01][0-9]-[0-3][0-9]( [0-2][0-9]:[0-6][0-9])?Z?\Z"))
def test_a_time_that_is_read_keeps_its_year(text):
    with contextlib.suppress(ValueError):
        assert abs(int(format_time(parse_time_ms(text, local=True))[:4]) - int(text[:4])) <= 1
