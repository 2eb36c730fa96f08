"""Fixtures that the protocols' unit tests share."""

import pytest

from tests.support.amqp_fuzzing import MemoryNode


@pytest.fixture
def node():
    return MemoryNode()
