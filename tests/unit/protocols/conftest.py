"""Fixtures that the protocols' unit tests share."""

import pytest

from tests.support.memory_node import MemoryNode


@pytest.fixture
def node():
    return MemoryNode()
