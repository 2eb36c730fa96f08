"""Selectors, against the rules of JMS 1.1, and against SQLite where the two agree."""

import re
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshmq import InvalidInput
from meshmq.envelope import pack
from meshmq_node.base.selectors import compile_selector
from tests.support.paths import ROOT
from tests.support.selectors import STAMP, envelope_with, truth


@pytest.mark.parametrize(
    "text",
    [
        "JMSType = 'car' and country = 'UK' AnD n > 16",
        "n BETWEEN 15 AND 19 AND n NOT BETWEEN 18 AND 19",
        "country IN ('US', 'UK') AND country NOT IN ('uk')",
        "n NOT IN ('17')",
        "quote = 'it''s' AND größe = 3 AND \"order-id\" = 5",
        'n <> ("order-id")',
        "yes AND NOT no AND yes = TRUE AND yes <> no",
        "yes OR no AND no",
        "NOT n = 1",
        "absent OR yes",
        "absent IS NULL AND nothing IS NULL AND raw IS NOT NULL AND COUNTRY IS NULL",
        "n = 17.0 AND n = 1.7E1 AND n = 17. AND n = 17L AND n = 0x11 AND n = 021 AND n = 17d",
        "price = 2.5f AND price = 25e-1 AND price = .25e+1 AND 0xe+1 = 15",
        "1 + 2 * 3 = 7 AND 10 - 3 - 2 = 5 AND - -n = +n AND -n = -17",
        "7 / 2 = 3 AND -7 / 2 = -3 AND 7 / -2 = -3 AND 7 / 2.0 = 3.5",
        "9223372036854775807 + 1 = -9223372036854775808 AND 0xFFFFFFFFFFFFFFFF = -1",
        "9007199254740993 = 9007199254740992.0 AND 9007199254740993 <> 9007199254740992",
        "price / 0 > 1e308 AND -1 / 0.0 < 0 AND 0.0 / 0 <> 0.0 / 0 AND 1e308 * 10 > 0",
        "JMSMessageID = 'life-7-12' AND JMSTimestamp = 1000000 AND JMSXUserID = 'ann'",
        "JMSPriority = 4 AND \"JMSPriority\" = 'a property' AND JMSExpiration = 0",
        "JMSDeliveryMode = 'PERSISTENT' AND JMSCorrelationID IS NULL AND JMSXGroupID IS NULL",
        "@topic = 'orders/uk' AND topic = 'mine' AND @client_id = 'till-1'",
        r"country NOT LIKE '\_%' ESCAPE '\' AND country LIKE '_%' AND country NOT LIKE '.*'",
    ],
)
def test_true(text):
    assert truth(text) is True


@pytest.mark.parametrize(
    "text",
    [
        "digits > 1",
        "digits = 2",
        "digits <> 2",
        "digits + 1 = 3",
        "-digits <> 0",
        "digits BETWEEN 1 AND 3",
        "digits NOT BETWEEN 1 AND 3",
        "yes = 1",
        "yes > no",
        "country > digits",
        "raw = 'UK'",
        "n LIKE '17'",
        "absent AND no",
    ],
)
def test_false(text):
    assert truth(text) is False


@pytest.mark.parametrize(
    "text",
    [
        "absent = absent",
        "absent + 1 > 0",
        "absent NOT IN ('a')",
        "absent NOT LIKE '%'",
        "absent NOT BETWEEN 1 AND 2",
        "absent AND yes",
        "absent OR no",
        "n / 0 = 0",
        "n",
    ],
)
def test_unknown(text):
    assert truth(text) is None


def test_the_headers_that_a_publisher_sets():
    fields = {"key": "k", "reply_to": "r", "correlation_id": "c", "content_type": "t"}
    envelope = envelope_with({}, priority=0, delay_ms=5, ttl_ms=10, **fields)
    assert truth(" AND ".join(f"@{name} = '{value}'" for name, value in fields.items()), envelope)
    assert truth("JMSXGroupID = 'k' AND JMSPriority = 0 AND JMSExpiration = 1000015", envelope)
    assert truth("JMSXGroupID = 'g'", envelope_with({"JMSXGroupID": "g"}))


@pytest.mark.parametrize(
    ("text", "position", "words"),
    [
        ("n >", 4, "it ends"),
        ("n == 1", 3, "Write ="),
        ("n != 1", 3, "Write <>"),
        ("n = 1 n", 7, "needs an operator"),
        ("(n = 1", 7, "or ')'"),
        ("a = 'it''s", 5, "never closed"),
        ("a = \u2018b\u2019", 5, "straight single quotes"),
        ('country = "UK"', 11, "single quotes"),
        ("order-id = 'x'", 10, "double quotes"),
        ("a.b = 1", 2, "double quotes"),
        ("a = NULL", 5, "IS NULL"),
        ("a > 'b'", 5, "Only numbers"),
        ("a IN (1)", 7, "text in single quotes"),
        ("a NOT = 1", 7, "BETWEEN, IN or LIKE"),
        ("a + 1 LIKE 'x'", 1, "single name"),
        ("a LIKE 'x!' ESCAPE '!'", 8, "escape character"),
        ("a LIKE 'x' ESCAPE ''", 19, "one character"),
        ("a AND 1", 7, "needs a condition"),
        ("JMSDeliveryMode = 2", 17, "text with a number"),
        ("@topc = 'a'", 1, "@topic?"),
        ("n = 9223372036854775808", 5, "too large"),
        ("n = 1e999", 5, "too large"),
        ("n = 1e39f", 5, "too large"),
        ("n = 09", 5, "octal"),
        ("n = 1x", 5, "not a number"),
        ("a = '\ud800'", 6, "Unicode"),
        pytest.param("(" * 33 + "a" + ")" * 33, 33, "32 levels", id="deep"),
        pytest.param("a" * 2001, 2001, "2,000 bytes", id="long"),
        pytest.param("é" * 1001, 1001, "2,000 bytes", id="wide"),
    ],
)
def test_a_bad_selector_is_refused_with_its_position(text, position, words):
    with pytest.raises(InvalidInput, match=f"position {position}:.*{re.escape(words)}") as caught:
        compile_selector(text)
    assert caught.value.code == "invalid-selector"


@pytest.mark.parametrize(
    "text",
    [
        " ",
        "yes".ljust(2000),
        "NOT (no OR yes AND " * 32 + "yes" + ")" * 32,
        "NOT " * 498 + "yes",
        "-" * 1990 + "n = 17",
        "n*" * 995 + "n <> 0",
        "no OR " * 332 + "yes",
    ],
    ids=lambda text: text[:8],
)
def test_selectors_at_the_limits_work(text):
    assert compile_selector(text).matches(STAMP, 0, envelope_with())


def test_a_pattern_that_would_make_a_regular_expression_backtrack_ends():
    envelope = envelope_with({"a": "a" * 60_000})
    assert truth(f"a LIKE '{'%a' * 900}%b%'", envelope) is False


@given(
    st.binary(max_size=12) | st.binary(max_size=6).map(lambda header: pack(b"\xff", header, b""))
)
def test_a_damaged_envelope_does_not_match(envelope):
    assert not compile_selector("a = 1 OR @topic = 'orders'").matches(STAMP, 0, envelope)


WORDS = "a 1 .5 0x 'x' \"q\" @key ( ) , = < + - / NOT AND OR IN IS NULL LIKE ESCAPE BETWEEN TRUE '"


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=7).map(" ".join) | st.text(max_size=9))
def test_any_text_is_compiled_or_refused(text):
    try:
        assert compile_selector(text).matches(STAMP, 0, envelope_with({"a": 1})) in (True, False)
    except InvalidInput as error:
        assert 1 <= int(re.search(r"position (\d+)", str(error))[1]) <= len(text) + 1


def written(template, *parts):
    return st.tuples(*parts).map(lambda values: template.format(*values))


maybe_not = st.sampled_from(["", "NOT"])
numbers = st.recursive(
    st.sampled_from(["a", "b", "-a", "0", "2", "-3"]),
    lambda inner: (
        written("{} {} {}", inner, st.sampled_from("+-*/"), inner) | written("({})", inner)
    ),
    max_leaves=4,
)
patterns = st.lists(st.sampled_from(["x", "y", "%", "_", "!%", "!!"]), max_size=5).map("".join)
conditions = st.recursive(
    written("{} {} {}", numbers, st.sampled_from(["=", "<>", "<", "<=", ">", ">="]), numbers)
    | written("{} {} BETWEEN {} AND {}", numbers, maybe_not, numbers, numbers)
    | written("s {} LIKE '{}' ESCAPE '!'", maybe_not, patterns)
    | written("s {} IN ('x', '')", maybe_not)
    | written("a IS {} NULL", maybe_not),
    lambda inner: (
        written("{} {} {}", inner, st.sampled_from(["AND", "OR"]), inner)
        | written("{} ({})", maybe_not, inner)
    ),
    max_leaves=4,
)
small = st.none() | st.integers(-5, 5)
texts = st.text("xy%!\n", max_size=5)


def in_sqlite(text, row):
    with closing(sqlite3.connect(":memory:")) as database:
        query = f"SELECT {text} FROM (SELECT :a AS a, :b AS b, :s AS s)"
        return database.execute(query, row).fetchone()[0]


@settings(max_examples=300)
@given(conditions, st.fixed_dictionaries({"a": small, "b": small, "s": st.none() | texts}))
def test_sqlite_agrees_on_well_typed_selectors(text, row):
    assert truth(text, envelope_with(row)) == in_sqlite(text, row)


@settings(max_examples=300)
@given(patterns, texts)
def test_sqlite_agrees_on_patterns(pattern, text):
    selector, row = f"s LIKE '{pattern}' ESCAPE '!'", {"a": 0, "b": 0, "s": text}
    assert truth(selector, envelope_with(row)) == in_sqlite(selector, row)


def test_the_documented_selectors_compile():
    page = (ROOT / "docs" / "selectors.md").read_text("utf-8")
    lines = re.search(r"```sql\n(.*?)```", page, re.DOTALL)[1].splitlines()
    assert [compile_selector(line).text for line in lines] == lines != []
