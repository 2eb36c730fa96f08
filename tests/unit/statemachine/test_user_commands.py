"""Password changes in the state machine."""

import pytest

from meshmq_node.statemachine import formats
from meshmq_node.statemachine.access.users import User
from meshmq_node.statemachine.commands import PutTenant, PutUser
from meshmq_node.statemachine.settings import OAuthSettings, TenantSettings
from tests.support.state_machine import Site


def test_an_overlap_does_not_undo_a_change_that_came_first():
    site = Site()
    site.state.version = 2
    assert site.run(PutUser("default", "ann", User("reset"))) is None
    overlap = User("new", old_password_hash="leaked")
    late = PutUser("default", "ann", overlap, expected_password_hashes=("leaked",))
    assert site.run(late).code == "precondition-failed"
    assert site.run(PutUser("default", "bob", overlap)) is None
    site.restore()
    assert site.state.tenants["default"].users == {"ann": User("reset"), "bob": overlap}


def test_a_site_at_version_1_stores_a_plain_change_and_nothing_newer():
    plain = PutUser("default", "a:b", User("new"), ["password_hash", "old_password_hash"])
    assert b"old_password" not in formats.encode(plain, 1)
    for newer in (
        PutUser("default", "ann", User("new", old_password_hash="old")),
        PutTenant("default", TenantSettings(oauth=OAuthSettings(ca="text"))),
    ):
        with pytest.raises(formats.NotStorable):
            formats.encode(newer, 1)
