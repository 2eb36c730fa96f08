"""For pytest. In the top conftest.py, write: pytest_plugins = ["meshmq.testing.fixtures"]"""

from collections.abc import Iterator

import pytest

from meshmq.testing import Broker, running_site


@pytest.fixture
def meshmq_node() -> Iterator[Broker]:
    """A new, empty node."""
    with running_site() as broker:
        yield broker


@pytest.fixture
def meshmq_site() -> Iterator[Broker]:
    """A new, empty site of three nodes."""
    with running_site(3) as broker:
        yield broker
