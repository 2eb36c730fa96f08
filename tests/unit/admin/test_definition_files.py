"""Files of definitions, as people and their editors write them."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmq.errors import InvalidInput
from meshmq_node.admin.definitions import file_formats
from meshmq_node.admin.definitions.file_errors import FileSyntaxError
from meshmq_node.admin.services import request_bodies
from meshmq_node.statemachine.settings import QueueSettings

DOCUMENT = {"queues": {"zürich": {"subscriptions": ["€/>"], "ttl_ms": None, "max_bytes": 7}}}
TEXTS = {
    "yaml": "# Ours\nqueues:\n  zürich:\n    subscriptions: [€/>]\n    ttl_ms: ~\n"
    "    max_bytes: 7\n",
    "json": '{\n"queues": {\n\t"zürich": {\n"subscriptions": ["€/>"],\n"ttl_ms": null,\n'
    '"max_bytes": 7}}}',
    "toml": '# Ours\n\n[queues."zürich"]\nsubscriptions = ["€/>"]\nttl_ms = {null = true}\n'
    "max_bytes = 7\n",
}


@pytest.mark.parametrize("form", file_formats.FORMATS)
def test_every_encoding_and_line_ending_gives_the_same_document_and_lines(form):
    encodings = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"
    for encoding in encodings:
        for ending in ("\n", "\r\n", "\r"):
            source = file_formats.read(TEXTS[form].replace("\n", ending).encode(encoding))
            assert source.document == DOCUMENT
            assert source.line_of(("queues", "zürich", "max_bytes")) == 6
            assert source.line_of(("queues", "zürich", "left out")) == 3
            assert source.guessed_line == (3 if encoding == "cp1252" else None)


_texts = st.text() | st.sampled_from(
    [
        "no",
        "NULL",
        "tRue",
        "~",
        "010",
        "1_0",
        "1.5e3",
        "<<",
        "#a",
        "!a/>",
        "*",
        "1:30",
        "a\x85b",
        "\u201ca\u201d",
        "\xa0a",
    ]
)
_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | _texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_texts, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("form", file_formats.FORMATS)
@given(queues=st.dictionaries(_texts, _values, max_size=4))
def test_what_is_written_is_read_back(form, queues):
    assert file_formats.read(file_formats.write({"queues": queues}, form).encode()).document == {
        "queues": queues
    }


def test_yaml_keeps_names_as_text_and_merges_anchors():
    text = "queues:\n  no: &usual {ttl_ms: 5, selector: off}\n  1.10: {<<: *usual, ttl_ms: 1_000}\n"
    assert file_formats.read(text.encode()).document["queues"] == {
        "no": {"ttl_ms": 5, "selector": "off"},
        "1.10": {"ttl_ms": 1000, "selector": "off"},
    }


def _laughs() -> str:
    rows = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(25))
    return "\n".join(["a0: &a0 [ha]", *rows])


def _deepening() -> str:
    return "\n".join(["a0: &a0 []", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(40))])


_REFUSED = {
    "expanding": ("yaml", _laughs(), "over 4 MiB", 8),
    "deepening": ("yaml", _deepening(), "32 levels", 32),
    "itself": ("yaml", "a: &a [*a]", "no finished anchor", 1),
    "deep yaml": ("yaml", "[" * 2**20, "32 levels", 1),
    "deep json": ("json", "[" * 2**20, "32 levels", None),
    "deep toml": ("toml", "\na" + ".a" * 2**20 + " = 1", "32 levels", 2),
    "large": ("yaml", "#" * (4 * 2**20 + 1), "over 4 MiB", None),
    "code": ("yaml", "a: !!python/name:os.getcwd", "is a tag", 1),
    "exception": ("yaml", "a:\n  - !orders/test/a", "is a tag", 2),
    "comment": ("yaml", "é: €\nb:\n  dead_letter_queue: #DEAD_MSG_QUEUE", "comment", 3),
    "twice yaml": ("yaml", "queues:\n  a: {}\n  a: {}", "queues.a is given twice", 3),
    "twice json": ("json", '{"l": [{"a": 1}, {"a": 1}],\n"q": {"a": 1,\n"a": 2}}', "q.a is", 3),
    "twice toml": ("toml", "[queues.a]\n\n[queues.a]", "twice", 3),
    "two documents": ("yaml", "a: 1\n---\nb: 2", "second document", 3),
    "tab": ("yaml", "a:\n\tpassword: hunter2", "has a tab", 2),
    "tab after a dash": ("yaml", "a:\n-\thunter2", "has a tab", 2),
    "tab in quotes": ("json", '{\n"password": "hunter2\t"}', "has a tab", 2),
    "indented by no-break spaces": ("yaml", "a:\n\xa0\xa0b: hunter2", "no-break space", 2),
    "no-break space after a colon": ("yaml", "a:\n  b:\xa0hunter2", "no-break space", 2),
    "no-break space in a list": ("yaml", "a: [b,\xa0hunter2]", "no-break space", 1),
    "no-break space in json": ("json", '{"a":\xa01}', "no-break space", 1),
    "zero-width space": ("yaml", "a\u200b: 1", "invisible", 1),
    "curly quotes": ("yaml", "a: [\u201chunter2\u201d]", "curly quotes", 1),
    "apostrophe": ("yaml", "a: b: it\u2019s hunter2", "not YAML", 1),
    "open quote": ("yaml", 'a: 1\npassword: "hunter2', "not YAML", 2),
    "comma": ("json", '{"password": "hunter2"\n"b": 1}', "not JSON", 2),
    "bare": ("toml", "a = 1\npassword = hunter2", "not TOML", 2),
    "control": ("yaml", "a: 1\nb: \x07", "control character", 2),
    "fence": ("json", "```json\n{}\n```", "Markdown", 1),
    "no-break space": ("toml", "a = 1\nb =\xa02", "no-break space", 2),
    "empty": ("yaml", "# Nothing yet\n", "no definitions", None),
}


@pytest.mark.parametrize("case", _REFUSED)
def test_a_bad_file_is_refused_with_its_line_and_none_of_its_values(case):
    form, text, cause, line = _REFUSED[case]
    with pytest.raises(FileSyntaxError, match=cause) as caught:
        file_formats.read(text.encode(), form)
    assert caught.value.line == line
    assert "hunter2" not in str(caught.value.problem)


@pytest.mark.parametrize(
    "content",
    [
        b"a: \xc3\xa9\nb: \xe9",
        codecs.BOM_UTF8 + b"a: 1\nb: \xe9",
        "Müller: {}\n".encode() + "# Größe\n".encode("cp1252"),
    ],
)
def test_damaged_utf8_is_not_taken_for_another_encoding(content):
    with pytest.raises(FileSyntaxError, match="not text") as caught:
        file_formats.read(content)
    assert caught.value.line == 2


@pytest.mark.parametrize(
    "read", [request_bodies.load, lambda body: file_formats.read(body, "yaml").document]
)
def test_32_levels_are_the_most(read):
    assert "a" in read(b'{"a": ' + b"[" * 31 + b"]" * 31 + b"}")
    with pytest.raises(InvalidInput, match="32 levels"):
        read(b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}")


@given(st.text(st.characters(categories=["L", "N", "S"], min_codepoint=161), min_size=1))
def test_utf8_is_never_taken_for_another_encoding(name):
    text = f"# coding: latin-1\nqueues:\n  '{name}': {{subscriptions: [a/*/>]}}\n"
    assert file_formats.decode(text.encode()) == (text, None)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"max_messages": "1000"}', "Remove the quotes"),
        ('{"ttl_ms": "4000"}', "Remove the quotes"),
        ('{"delivery_paused": "true"}', "Remove the quotes"),
        ('{"selector": 1}', "Put quotes round it"),
        ('{"max_messages": "1\xa0000"}', "no-break space"),
        ('{"max_messages":\xa01000}', "no-break space"),
        ('{"max_messages": "5\\t"}', "has a tab"),
        ('{"selector": "a\tb"}', "has a tab"),
        ('{"max_messages": "many"}', "must be a whole number"),
    ],
)
def test_a_setting_that_looks_right_is_refused_with_the_cause(body, cause):
    with pytest.raises(InvalidInput, match=cause):
        request_bodies.parse(body.encode(), QueueSettings)


def test_a_no_break_space_may_stand_before_a_unit_or_inside_text():
    text = "a: {max_bytes: 4\xa0MB, ttl_ms: 1\u202fh}\nb: two\xa0words\nc: '\xa0'"
    document = file_formats.read(text.encode()).document
    settings = request_bodies.convert(document.pop("a"), QueueSettings)
    assert (settings.max_bytes, settings.ttl_ms) == (4_000_000, 3_600_000)
    assert document == {"b": "two\xa0words", "c": "\xa0"}


def test_a_whole_number_may_have_a_point():
    assert request_bodies.parse(b'{"max_messages": 1000.0}', QueueSettings).max_messages == 1000


@pytest.mark.parametrize("prose", ["\u201cOrders\u201d of \u201cAcme\u201d", "Note\xa0:\xa0urgent"])
def test_prose_may_have_curly_quotes_and_no_break_spaces(prose):
    assert file_formats.read(f"description: {prose}\n".encode()).document == {"description": prose}


@pytest.mark.parametrize("form", file_formats.FORMATS)
def test_a_number_of_any_magnitude_is_read_as_it_was_written(form):
    document = {"arguments": [1e100, -1.7976931348623157e308, 5e-324, 1e16, "1.0e+308"]}
    assert file_formats.read(file_formats.write(document, form).encode()).document == document


def test_what_is_too_large_for_a_number_is_text():
    assert file_formats.read(b"a: 1.0e+999").document == {"a": "1.0e+999"}
