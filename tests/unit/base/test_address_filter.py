"""A receiver may have a private address only if the operator has listed its network."""

import pytest

from meshmq_node.base import address_filter

PRIVATE = [
    *("127.0.0.1", "10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "192.0.0.100"),
    *("::1", "fd12::1", "fec0::1", "64:ff9b:1::1"),
    *("::ffff:127.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
]
PUBLIC = ["11.0.0.1", "::ffff:11.0.0.1", "2600::1"]


@pytest.mark.parametrize(
    ("networks", "allowed"),
    [
        ("", PUBLIC),
        ("0.0.0.0/0 ::/0", PUBLIC),
        ("10.0.0.0/8", ["10.0.0.1"]),
        ("10.0.0.0/8 0.0.0.0/0 ::/0", ["10.0.0.1", *PUBLIC]),
        ("10.0.0.0/8 !10.0.0.0/24", []),
    ],
)
def test_a_private_address_in_any_form_must_be_listed(networks, allowed):
    listed = list(map(address_filter.read_network, networks.split()))
    every = *PRIVATE, *PUBLIC
    assert [
        x for x in every if not address_filter.refusal(x, listed, allow_private=False)
    ] == allowed
    assert not any(address_filter.refusal(each, allow_private=True) for each in every)


def test_a_network_that_could_be_a_host_is_not_guessed_at():
    with pytest.raises(
        ValueError, match=r"10\.1\.0\.0/16 for the whole .* 10\.1\.2\.3 for that one"
    ):
        address_filter.read_network("10.1.2.3/16")
    assert address_filter.read_network("! 10.0.0.0/8") == address_filter.read_network("!10.0.0.0/8")
