"""Reads and writes sizes, durations and times. Each ValueError says what to write instead.

The standard library reads no sizes or durations. `datetime.fromisoformat` refuses RFC 3339's leap
seconds and a lower-case "z", and its errors do not say what to write.
"""

import re
from datetime import UTC, datetime, timedelta, timezone
from fractions import Fraction
from functools import lru_cache

from meshmq.envelope import TIME_MS_MAX

_NUMBER = r"\d{1,20}(?:\.\d{1,9})?"
_SIZE = re.compile(rf"(?P<number>{_NUMBER}) ?(?P<unit>[kmgt]i?b|b|)", re.ASCII)
_BYTES_BY_UNIT = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}

_MS_BY_UNIT = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DURATION = re.compile(
    "".join(rf"(?:(?P<{unit}>{_NUMBER}) ?{unit} ?)?" for unit in _MS_BY_UNIT), re.ASCII
)

_TIME = re.compile(
    r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)"
    r"(?:[t ](?P<hour>\d\d):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<part>\d{1,12}))?)?)?"
    r" ?(?P<zone>z|utc|(?P<sign>[+-])(?P<hours>[01]\d|2[0-3]):?(?P<minutes>[0-5]\d))?",
    re.ASCII,
)
_START = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_LAST_MS = (datetime.max.replace(tzinfo=UTC) - _START) // _MILLISECOND
_TIME_OUT_OF_RANGE = "Use a time from 1970 to 3083."


def _tidied(text: str) -> str:
    """Lower the case and normalize spaces, as text pasted from a document has no-break ones."""
    return " ".join(text.lower().split())


def parse_size(text: str) -> int:
    """Return the bytes in `400MB`, `1 GiB` or `1024`."""
    found = _SIZE.fullmatch(_tidied(text).replace("_", ""))
    count = Fraction(found["number"]) * _BYTES_BY_UNIT[found["unit"]] if found else 0
    if count < 1 or (found and "." in found["number"] and found["unit"] in ("", "b")):
        raise ValueError("Use a whole number of bytes above 0, or a size such as 20MB or 512KiB.")
    return int(count)


def parse_duration_ms(text: str) -> int:
    """Return the milliseconds in `500ms`, `1.5h` or `1h30m`. Only 0 needs no unit."""
    text = _tidied(text)
    if re.fullmatch(_NUMBER, text, re.ASCII):
        if Fraction(text):
            raise ValueError(f"Give the duration a unit, as in {text}s or {text}ms.")
        return 0
    if not text or not (found := _DURATION.fullmatch(text)):
        raise ValueError("Use a duration such as 500ms, 30s, 5m, 1.5h, 2d or 1h30m.")
    total = sum(Fraction(found[unit] or 0) * each_ms for unit, each_ms in _MS_BY_UNIT.items())
    if 0 < total < 1:  # This would round to 0, which often means "never".
        raise ValueError("Use a duration of at least 1ms, or 0.")
    if total > TIME_MS_MAX:
        raise ValueError(f"Use a duration of at most {TIME_MS_MAX // _MS_BY_UNIT['d']}d.")
    return round(total)


def parse_time_ms(text: str, *, local: bool) -> int:
    """Return the milliseconds since 1970. A time with no zone is local, if `local` allows it."""
    text = text.strip()
    if not (found := _TIME.fullmatch(text.lower())):
        example = "2026-03-01, 2026-03-01 14:30 or " if local else ""
        raise ValueError(f"Use a time such as {example}2026-03-01T14:30:00Z.")
    year, month, day, hour, minute, second = (
        int(found[name] or 0) for name in ("year", "month", "day", "hour", "minute", "second")
    )
    leap = second == 60  # RFC 3339 has leap seconds, which clocks count as the next second.
    try:
        moment = datetime(year, month, day, hour, minute, second - leap)
    except ValueError:
        raise ValueError("Use a day and a time that exist, as in 2026-03-01T14:30:00Z.") from None
    if not 1969 <= year <= 3083:
        raise ValueError(_TIME_OUT_OF_RANGE)
    if found["zone"]:
        offset = timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
        moment = moment.replace(tzinfo=timezone(-offset if found["sign"] == "-" else offset))
    elif local:
        moment = moment.astimezone()
    else:
        whole = text if found["hour"] else f"{text}T00:00:00"
        raise ValueError(f"Add the time zone, as in {whole}Z for UTC, or {whole}+01:00.")
    time_ms = to_time_ms(moment) + leap * 1000 + int((found["part"] or "")[:3].ljust(3, "0"))
    if time_ms < 0:
        raise ValueError(_TIME_OUT_OF_RANGE)
    return time_ms


def to_time_ms(moment: datetime) -> int:
    """Return the milliseconds since 1970 of a datetime that has a zone."""
    return (moment - _START) // _MILLISECOND


def to_datetime(time_ms: int) -> datetime:
    """Return a time in UTC. One outside the years 1970 to 9999 becomes the nearest inside."""
    return _START + min(max(time_ms, 0), _LAST_MS) * _MILLISECOND


@lru_cache(maxsize=64)  # The messages of one log entry have the same time.
def format_time(time_ms: int) -> str:
    """Return RFC 3339 in UTC, such as `2026-03-01T14:30:00.000Z`."""
    return to_datetime(time_ms).isoformat(timespec="milliseconds").replace("+00:00", "Z")
