"""Lookups in OData services: literals, pages, and empty results."""

import json
from urllib.parse import unquote

import pytest

from meshmq.errors import InvalidInput
from meshmq_node.rules import odata_pages, request_templates
from meshmq_node.rules.pipeline import Pipeline
from meshmq_node.rules.plans import Plan
from meshmq_node.rules.requests import Reply
from meshmq_node.statemachine.rules.parts import Lookup, Receiver, Rule
from tests.support.rule_events import CONTEXT, event_of

ORIGIN = "https://erp.invalid"


def rendered(template, value):
    """A `|` separates the receiver's URL from the rule's path, and V stands for the value."""
    url, _, path = template.replace("V", "${value:@}").partition("|")
    address = request_templates.UrlTemplate(ORIGIN + url, path, CONTEXT)
    return unquote(address.render(event_of(value)).removeprefix(ORIGIN))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("|/P('V')", "/P('o''b')"),
        ("|/P('BPV')", "/P('BPo''b')"),
        ("|/P(A='V-V',B='x/V')", "/P(A='o''b-o''b',B='x/o''b')"),
        ("|/P(%27BPV%27)", "/P('BPo''b')"),
        ("/P('BP|V')", "/P('BPo''b')"),
        ("/P?c=V|('V')?$filter=a eq 'V*'", "/P('o''b')?c=o'b&$filter=a eq 'o''b*'"),
        ("|?$filter=contains(a,'it''s V?')", "/?$filter=contains(a,'it''s o''b?')"),
        ("|?$filter=a eq guid'V'&b=V", "/?$filter=a eq guid'o''b'&b=o'b"),
        ("|/P('a')/V/Q('b')", "/P('a')/o'b/Q('b')"),
        ("|/it's/P('V')", "/it's/P('o''b')"),
        ("|/it's/V?a=it's&b=V&c=it's", "/it's/o'b?a=it's&b=o'b&c=it's"),
        ("|/report(V).pdf?$search=V&$filter=V", "/report(o'b).pdf?$search=o'b&$filter=o'b"),
    ],
)
def test_a_quote_is_doubled_wherever_a_value_is_inside_a_literal(template, expected):
    assert rendered(template, "o'b") == expected


@pytest.mark.parametrize(
    "template",
    [
        "|/P(V)",
        "/P|(A='a',B=V)/Items",
        "|?$filter=a eq 'x' and b eq V",
        "|?%24filter=b in (1,V)",
        "|?filter=b+eq+V",
        "|?$expand=Items($filter=b gt V)",
        "|/P(@b)?@b=V",
    ],
)
def test_outside_quotes_a_value_must_be_one_literal(template):
    guid, time = "01234567-89ab-cdef-0123-456789ABCDEF", "2026-01-31T06:12:26.5+01:00"
    for value in (7, "-1.5", "007", "true", guid, time, "2026-01-31", "'o''b'"):
        assert str(value) in rendered(template, value)
    for value in ("1 or true", "b", "null", "1)/Secrets(1", "1,C=2", "'a' or 'b'", "1\n"):
        with pytest.raises(InvalidInput, match="could change the query"):
            rendered(template, value)


def test_a_value_may_be_a_list_of_literals_but_only_after_in():
    for value in ("1,2, 3", "'a','o''b'"):
        assert rendered("|?$filter=a in (V)", value) == f"/?$filter=a in ({value})"
        with pytest.raises(InvalidInput, match="could change the query"):
            rendered("|/P(V)", value)
    for value in ("1) or (true", "1,b", "'a','b"):
        for template in ("|?$filter=a in (V)", "|?filter=a in (V)"):
            with pytest.raises(InvalidInput, match="could change the query"):
                rendered(template, value)


def look_up(pages, select=None, url="/svc", path="/Items?$top=9"):
    """Returns the record, and what was asked for after the first page."""
    rule = Rule(lookup=Lookup("erp", path, select))
    pipeline = Pipeline(Plan("", "r", rule, source=Receiver(url=ORIGIN + url)), "eu", 10**6)
    event, asked, pages = event_of(1), [], iter(pages)
    joined = pipeline.pages(pipeline.lookup(event))
    while following := joined.add(Reply(200, body=json.dumps(next(pages)).encode())):
        assert following.startswith(f"{ORIGIN}/")
        asked.append(following.removeprefix(ORIGIN))
    pipeline.take_record(event, joined.answer)
    return event.record, asked


def v2(entries, link=None):
    return {"d": {"results": entries} | ({"__next": link} if link else {})}


def v4(entries, link=None, name="@odata.nextLink"):
    return {"value": entries} | ({name: link} if link else {})


@pytest.mark.parametrize(
    "page",
    [
        v2,
        v4,
        lambda *parts: v4(*parts, name="@nextLink"),
        lambda *parts: v4(*parts, name="odata.nextLink"),
    ],
)
def test_pages_are_joined_even_past_an_empty_one(page):
    pages = page([], "?p=2"), page([1, 2], "?p=3"), page([3])
    assert look_up(pages) == (page([1, 2, 3]), ["/svc/Items?p=2", "/svc/Items?p=3"])


@pytest.mark.parametrize(
    ("link", "context", "asked"),
    [
        ("https://ERP.invalid:443/other?$skiptoken='a%2Fb'", "", "/other?$skiptoken='a%2Fb'"),
        ("/other?$filter=a eq 'é'#top", "", "/other?$filter=a%20eq%20'%C3%A9'"),
        ("Items?p=2", "../$metadata#Items", "/svc/Items?p=2"),
        ("svc/Items?p=2", "", "/svc/Items?p=2"),
        ("More?p=2", "", "/svc/More?p=2"),
        ("More?p=2", f"{ORIGIN}/root/$metadata#More", "/root/More?p=2"),
        ("http://inner.invalid:8000/sap/Items?p=2", "", "/svc/Items?p=2"),
        ("//inner.invalid/svc/Items(1)/Parts?p=2", "", "/svc/Items(1)/Parts?p=2"),
    ],
)
def test_a_link_is_only_ever_asked_of_the_receiver(link, context, asked):
    first = v4([1], link) | {"@odata.context": context}
    assert look_up([first, v4([2])], "value") == ([1, 2], [asked])


@pytest.mark.parametrize(
    "link",
    ["http://inner.invalid/svc/Staff(2)/Team?p=2", "//inner.invalid/sap/svc/Staff(2)/Team?p=2"],
)
def test_an_expanded_collection_is_not_continued_from_another_of_its_name(link):
    first = v4([{"Team": [1], "Team@odata.nextLink": link}])
    _, asked = look_up([first, v4([2])], path="/Staff(1)/Team?$expand=Team")
    assert asked == ["/svc/Staff(2)/Team?p=2"]


@pytest.mark.parametrize(
    ("path", "first", "asked"),
    [
        ("/Items/?$top=9", v2([1], "Items?p=2"), "/svc/Items/?p=2"),
        (
            "/Shops(1)/Items",
            v4([{"Parts": [1], "Parts@odata.nextLink": "Items(7)/Parts?p=2"}])
            | {"odata.metadata": f"{ORIGIN}/svc/$metadata#Items"},
            "/svc/Items(7)/Parts?p=2",
        ),
    ],
)
def test_a_relative_link_starts_at_the_services_root(path, first, asked):
    assert look_up([first, v4([2])], path=path)[1] == [asked]


def test_what_only_the_last_page_says_is_kept_and_a_delta_link_is_not_followed():
    ending = {"@odata.deltaLink": "?$deltatoken=1", "@odata.count": 2}
    pages = v4([1], "?p=2"), v4([2]) | ending
    assert look_up(pages) == (v4([1, 2]) | ending, ["/svc/Items?p=2"])
    pages = v2([1], "?p=2"), {"d": {"results": [2], "__delta": "?!deltatoken=1"}}
    assert look_up(pages, "d")[0] == {"results": [1, 2], "__delta": "?!deltatoken=1"}


def test_a_link_gets_the_receivers_own_parameters_that_it_lacks():
    pages = v2([1], "?client=1&p=2"), v2([2])
    _, asked = look_up(pages, url="/svc?key=k&client=1&$format=json&Skip=5")
    assert asked == ["/svc/Items?client=1&p=2&key=k"]


def test_expanded_collections_are_completed_too():
    orders = [{"Parts": [1], "Parts@odata.nextLink": "Parts?p=2"}] * 2
    record, _ = look_up([v4(orders[:1], "?p=2"), v4(orders[1:]), v4([2]), v4([3])], "value")
    assert record == [{"Parts": [1, 2]}, {"Parts": [1, 3]}]
    order = {"d": {"to_Part": v2([1], "Parts?p=2")["d"]}}
    assert look_up([order, v2([2])], "d")[0] == {"to_Part": {"results": [1, 2]}}


def test_no_page_is_fetched_that_the_rule_would_not_select():
    assert look_up([v2([], "?p=2"), v2([1], "?p=3")], "d.results[0]") == (1, ["/svc/Items?p=2"])


@pytest.mark.parametrize(
    ("page", "code", "words"),
    [
        (lambda n: v4([1], "https://other.invalid/collect"), "bad-record", "another host"),
        (lambda n: v4([1], "http://[bad"), "bad-record", "malformed"),
        (lambda n: v4([1], f"?p={n % 2}"), "bad-record", "circle"),
        (lambda n: {"error": 1} if n else v4([1], "?p=2"), "bad-record", "no collection"),
        (lambda n: v4([1], f"?p={n}"), "too-large", "1,000 pages"),
        (lambda n: v4(["a" * 10**6], f"?p={n}"), "too-large", "limit for a record"),
    ],
)
def test_an_answer_that_cannot_be_completed_is_no_record(page, code, words):
    with pytest.raises(InvalidInput, match=words) as raised:
        look_up(map(page, range(odata_pages.PAGES_MAX)))
    assert raised.value.code == f"invalid-{code}"


@pytest.mark.parametrize(
    ("answer", "selects"),
    [
        ({"d": {"results": [], "__count": "0"}}, "@ d d.results d.results[0] {all:d.results}"),
        ({"@odata.context": "c", "@odata.count": 0, "value": []}, "@ value value[0] value[*].a"),
        ({"value": [], "value@odata.count": 0, "@Org.total": -1, "@deltaLink": "d"}, "@"),
        ({"@odata.context": "c", "@odata.null": True}, "@"),
        ({"d": []}, "@ d"),
        ({"d": None}, "@ d"),
        ({}, "@"),
        ([], "@"),
    ],
)
def test_an_empty_result_is_no_record(answer, selects):
    for select in selects.split():
        with pytest.raises(InvalidInput, match="holds no record"):
            look_up([answer], select)


def test_a_record_may_have_empty_parts_and_results_may_be_counted():
    for answer in ({"id": 1, "value": []}, {"value": 0}, {"d": {"to_Part": {"results": []}}}):
        assert look_up([answer])[0] == answer
    for answer in ({"ann@example.com": 1}, {"@odata.id": "P(1)"}, {"@graph": [1]}, {"__v": 0}):
        assert look_up([answer])[0] == answer
    assert look_up([v4([])], "length(value)")[0] == 0
