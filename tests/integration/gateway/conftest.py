"""Fixtures that the tests of logins and rights share."""

import pytest

from tests.support.logs import checked_logs


@pytest.fixture
def node(secured_mesh):
    """A node that requires logins. A traceback in its log fails the test."""
    with checked_logs(secured_mesh):
        yield secured_mesh.nodes[0]
