"""Fixtures that integration tests share. A module may replace any of them with its own."""

import pytest
import pytest_asyncio

from tests.support.users import guarded


@pytest.fixture
def node(eu):
    """One node of the shared site `eu`."""
    return eu.nodes[1]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def secured_mesh(tmp_path_factory):
    """A site of one node that requires logins, shared by the tests of a module."""
    async with guarded(tmp_path_factory.mktemp("secured"), eu=1) as mesh:
        yield mesh
