"""Selectors on text that MQTT or HTTP has carried without a type."""

import pytest
from msgspec.structs import replace

from meshmq import envelope
from meshmq_node.base import mapping
from meshmq_node.statemachine import commands
from meshmq_node.transport.http import message_headers
from tests.support.selectors import truth
from tests.support.state_machine import TENANT, Site

PREFIX = "Solace-User-Property-"
TEXTS = {
    "amount": "1500",
    "limit": "900",
    "padded": "0900",
    "price": "-1.5e3",
    "long": "9007199254740993",
    "huge": "1" + "0" * 30,
    "urgent": "True",
    "late": "false",
}


def packed(header):
    return envelope.pack(b"t", envelope.encode_header(header), b"")


def over_mqtt(properties):
    return mapping.from_user_properties(properties.items())


def over_http(properties):
    return message_headers.read((PREFIX + name, text) for name, text in properties.items()).header


@pytest.mark.parametrize("carry", [over_mqtt, over_http])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("amount > 1000 AND 1000 < amount AND amount = 1500 AND 1500.0 = amount", True),
        ("amount <> 1 AND amount BETWEEN 1 AND 2000 AND amount NOT BETWEEN 1 AND 2", True),
        ("amount / 1000 = 1 AND -amount = price AND amount > limit AND padded = 900", True),
        ("amount = '1500' AND amount LIKE '15%' AND amount IN ('1500')", True),
        ("long <> 9007199254740992 AND huge = 1e30", True),
        ("urgent AND NOT late AND urgent = TRUE AND TRUE <> late", True),
        ("amount < 1000 OR padded = '900' OR padded = limit OR urgent = 1 OR amount = TRUE", False),
        ("absent > 1", None),
        ("amount", None),
    ],
)
def test_untyped_text_is_what_the_selector_calls_for(carry, text, expected):
    assert truth(text, packed(carry(TEXTS))) is expected


@pytest.mark.parametrize(
    "text",
    ["", " 1", "1\n", "1,5", "1_0", "0x1", "1L", "NaN", "inf", "\u0661", "1" * 5000],
    ids=len,
)
def test_text_that_is_no_decimal_number_compares_with_none(text):
    assert truth("n > 0 OR n <= 0 OR n <> 0", packed(over_mqtt({"n": text}))) is False


def test_a_string_with_a_type_stays_a_string():
    lines = [("ce-n", "5"), (PREFIX + "typed", "5; type=string"), (PREFIX + "plain", "5")]
    message = packed(message_headers.read([*lines, (PREFIX + "n", "5; type=int8")]).header)
    assert truth("typed = 5 OR typed > 1 OR typed <> 5 OR typed = n", message) is False
    assert truth("typed = '5' AND typed = plain AND plain = n AND ce_n = 5", message)
    for protocol in "native", "amqp":
        typed = replace(over_mqtt(TEXTS), source_protocol=protocol)
        assert truth("amount > 1000 OR urgent = TRUE", packed(typed)) is False


def test_only_a_name_from_http_matches_in_any_case():
    properties = {"orderid": "1", "Kind": "a", "KIND": "b", "Jmstype": "car", "é": "x"}
    text = "orderId = '1' AND Kind = 'a' AND kind = 'b' AND JMSType = 'car' AND É IS NULL"
    assert truth(text, packed(over_http(properties)))
    assert truth("orderId IS NULL", packed(over_mqtt(properties)))


@pytest.mark.parametrize(("version", "depth"), [(1, 0), (2, 1)])
def test_an_entry_of_version_1_is_selected_as_it_was(version, depth):
    site = Site()
    site.state.version = version
    site.put("number", selector="amount > 1000")
    site.put("case", selector="AMOUNT = '1500'")
    site.run(commands.Publish(TENANT, "", "client", [packed(over_http(TEXTS))]))
    assert (site.depth("number"), site.depth("case")) == (depth, depth)
