"""Bodies, expressions and topic templates, with no node."""

import json
import math

import jmespath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq import envelope, topics
from meshmq.envelope import Header, Stamp
from meshmq.errors import InvalidInput
from meshmq.templates.bodies import as_utf8, read_json
from meshmq.templates.events import Event
from meshmq.templates.expressions import STEPS_MAX, Effort, compile_expression, is_true
from meshmq.templates.levels import Level, Template
from meshmq_node.rules.pipeline import context_for

STAMP = Stamp("life", 7, 0, 1_769_839_946_851, "ana", "client")

scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from(["", "a", 1.0, 0.5])
documents = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


def render(levels, body, **properties):
    header = envelope.encode_header(Header(tuple(properties.items()), key="k"))
    event = Event(STAMP, 2, envelope.pack(b"a/b%2F/c", header, json.dumps(body).encode()))
    template = Template([Level(**each) for each in levels], context_for("eu", "shop", Effort()))
    return template.render(event).decode()


def search(text, document):
    return compile_expression(text, Effort())(document)


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ({"text": "x"}, "t/x"),
        ({"text": ""}, "t/"),
        ({"system": "site"}, "t/eu"),
        ({"system": "tenant"}, "t/shop"),
        ({"system": "user"}, "t/ana"),
        ({"system": "date"}, "t/2026-01-31"),
        ({"system": "time"}, "t/06:12:26"),
        ({"system": "id"}, "t/life-7-2"),
        ({"system": "key"}, "t/k"),
        ({"level": 1}, "t/a"),
        ({"level": -2}, "t/b%2F"),
        ({"level": 4}, "t"),
        ({"level": -4, "default": "none"}, "t/none"),
        ({"property": "p"}, "t/0"),
        ({"property": "absent"}, "t"),
        ({"value": "city"}, "t/São Paulo"),
        ({"value": "no"}, "t/false"),
        ({"value": "odd"}, "t/%24%2F%2A%3E%2B%23%25%00"),
        ({"value": "list"}, "t"),
        ({"value": "empty", "default": "-"}, "t/-"),
        ({"value": "city.street"}, "t"),
    ],
)
def test_each_kind_of_level(level, expected):
    body = {"city": "São Paulo", "no": False, "odd": "$/*>+#%\0", "list": [1], "empty": ""}
    assert render([{"text": "t"}, level], body, p=0) == expected


@given(
    st.text("ab/*>+#$!%\0 é", min_size=1, max_size=20), st.text("ab/*%2F", min_size=1, max_size=5)
)
def test_a_value_is_one_level_of_its_own_and_never_a_wildcard(value, other):
    topic = render([{"value": "@"}], value)
    assert "/" not in topic and not topic.startswith(("#", "$", "!"))
    assert topics.matches(topic, render([{"value": "@"}], other)) == (value == other)


@pytest.mark.parametrize(
    "levels",
    [
        [],
        [{}],
        [{"text": "a", "value": "b"}],
        [{"text": "a/b"}],
        [{"text": "a*"}],
        [{"text": "x" * 251}],
        [{"value": "a", "default": ">"}],
        [{"value": "a."}],
        [{"level": 0}],
    ],
)
def test_a_bad_template_is_refused(levels):
    with pytest.raises(InvalidInput) as caught:
        render(levels, {})
    assert caught.value.code != "invalid-bad-topic"  # That code is given only for a real message.


@pytest.mark.parametrize("body", [{}, {"a": "x" * 251}])
def test_an_empty_or_long_topic_cannot_be_used(body):
    with pytest.raises(InvalidInput) as caught:
        render([{"value": "a"}], body)
    assert caught.value.code == "invalid-bad-topic"


@pytest.mark.parametrize(
    ("encoding", "content_type"),
    [
        ("utf-8", None),
        ("utf-8-sig", "application/json; charset=latin1"),
        ("utf-16", None),
        ("utf-32", None),
        ("utf-16-be", "application/json;charset=UTF-16"),
        ("utf-16-le", "application/json;charset=UTF-16"),
        ("cp1252", 'application/json; v=1; Charset="Windows-1252"'),
    ],
)
def test_a_byte_order_mark_or_a_declared_charset_is_followed(encoding, content_type):
    assert read_json(as_utf8('{"a": "São"}'.encode(encoding), content_type)) == {"a": "São"}


@pytest.mark.parametrize(
    ("body", "charset"),
    [(b"", "utf-8"), (b"NaN", "utf-8"), (b'"\xff"', "utf-8"), (b'"\\ud800"', "utf-8")]
    + [(b"1", name) for name in ("klingon", "punycode", "base64", "utf-16", "")],
)
def test_what_is_not_json_says_so(body, charset):
    with pytest.raises(InvalidInput) as caught:
        read_json(as_utf8(body, f"text/plain; charset={charset}"))
    assert caught.value.code == "invalid-not-json"


@given(st.text('[]{}"\\a', max_size=8), st.integers(63, 66))
def test_only_real_nesting_counts_towards_the_limit(noise, depth):
    document = noise * 70
    for level in range(depth):
        document = [noise, document, ""] if level % 2 else {noise: document}
    if depth <= 64:
        assert read_json(json.dumps(document).encode()) == document
    else:
        with pytest.raises(InvalidInput, match="nests past 64"):
            read_json(json.dumps(document).encode())


@given(documents, documents, st.sampled_from(["==", "!=", "<", ">=", "&&", "||"]))
def test_the_quick_paths_agree_with_the_library(left, right, operator):
    document = {"a": left, "b": right}
    for text in (f"a {operator} b", f"a.b {operator} `1`", f"[a {operator} b.a]", "a.a.b"):
        try:
            expected = jmespath.search(text, document)
        except TypeError:
            with pytest.raises(InvalidInput, match="orders text against a number"):
                search(text, document)
        else:
            assert repr(search(text, document)) == repr(expected)
    assert is_true(left) == jmespath.search("!!a", document)


@pytest.mark.parametrize(
    "text",
    ["", "a.", "a = 1", "nope(a)", "length(a, b)", "join(a)", "a[::0]", "`{", "!" * 900 + "a"],
)
def test_a_bad_expression_is_refused_before_any_message(text):
    with pytest.raises(InvalidInput) as caught:
        compile_expression(text, Effort())
    assert caught.value.code == "invalid-expression"


@pytest.mark.parametrize(
    ("text", "document"),
    [
        ("length(a)", {}),
        ("a > `1`", {"a": "2"}),
        ("a <= 'x'", {"a": 1.5}),
        ("a < b", {"a": 1, "b": "2"}),
        ("[?a >= `1`]", [{"a": 1}, {"a": "2"}]),
        ("ceil(@)", math.inf),
        ("max_by(@, &a)", [{"a": 1}, {"a": "x"}]),
        ("|".join(["[@,@]"] * 40), 1),
        ("|".join(["[@,@][]"] * 22), 1),
        ("|".join(["to_string(to_array(@))"] * 40), '"'),
        ("join(a, b)", {"a": "x" * 100_000, "b": [""] * 100_000}),
        ("a == b", {"a": [[0] * 300_000], "b": [[0] * 300_000]}),
        ("contains(@, @[0])", [[0] * 300_000]),
        ("sort(@)", [0] * 300_000),
    ],
    ids=range(14),
)
def test_an_expression_that_fails_or_explodes_is_stopped(text, document):
    effort = Effort()
    with pytest.raises(InvalidInput) as caught:
        compile_expression(text, effort)(document)
    assert caught.value.code == "invalid-expression-failed"
    assert effort.steps <= STEPS_MAX


@pytest.mark.parametrize("text", [r'`"\ud800"`', r'keys({"\udc00": a})[0]', r'`[{"a": "\ud800"}]`'])
def test_half_a_character_is_refused_since_no_url_could_hold_it(text):
    with pytest.raises(InvalidInput, match="half of a character"):
        compile_expression(text, Effort())
