"""Client URLs and addresses."""

import pytest

from meshmq import InvalidInput
from meshmq.addresses import Url, is_loopback, parse_address, parse_url

HOST = (("h", 5550),)


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("meshmq://h", Url(HOST)),
        (" h ", Url(HOST)),
        ("MeshMQ://h/", Url(HOST)),
        ("meshmq://a,b:1,[::1]:2", Url((("a", 5550), ("b", 1), ("::1", 2)))),
        ("meshmq://h/acme", Url(HOST, "acme")),
        ("meshmq://h?tenant=acme", Url(HOST, "acme")),
        ("meshmq://h/acme?tenant=acme", Url(HOST, "acme")),
        ("meshmq://admin@acme:pw@h", Url(HOST, "", "admin@acme", "pw")),
        ("meshmq://admin:p@/?:w@h/acme", Url(HOST, "acme", "admin", "p@/?:w")),
        ("meshmq://admin:p%25%20w@h", Url(HOST, "", "admin", "p% w")),
    ],
)
def test_urls(text, url):
    assert parse_url(text) == url


@pytest.mark.parametrize(
    "text",
    [
        "http://admin:hunter2@h",
        "meshmq://admin:hunter2@",
        "meshmq://admin:hunter2@h:0",
        "meshmq://admin:hunter2@h:65536",
        "meshmq://admin:hunter2@a,,b",
        "meshmq://admin:hunter2@h?tennant=a",
        "meshmq://admin:hunter2@h/one?tenant=two",
        "meshmq://admin:hunter2",
        "meshmq://admin:hunter2\udc80@h",
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(text):
    with pytest.raises(InvalidInput) as caught:
        parse_url(text)
    assert "hunter2" not in str(caught.value)


def test_a_parsed_url_hides_its_password():
    assert "hunter2" not in repr(parse_url("meshmq://admin:hunter2@h"))


@pytest.mark.parametrize("text", ["h:1", "127.0.0.1:65535", "[::1]:7", "a.b-c.d:80"])
def test_an_address_prints_as_it_was_written(text):
    assert str(parse_address(text, 9)) == text


def test_loopback_is_told_from_the_rest():
    hosts = ["127.0.0.11", "::1", "LocalHost", "0.0.0.0", "::", "127.example", ""]
    assert [host for host in hosts if is_loopback(host)] == hosts[:3]
