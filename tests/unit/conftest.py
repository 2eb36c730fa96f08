"""Keeps the unit tests fast, by failing any that starts a node process."""

from unittest import mock

import pytest

from meshmq_node.tools.local import process


def _refuse_to_spawn(*_):
    pytest.fail("A unit test must not start a node process. Move it to tests/integration.")


# Fixtures that a module shares are set up before a test's own, so the scope must be the module.
@pytest.fixture(scope="module", autouse=True)
def _no_node_processes():
    with mock.patch.object(process, "spawn", _refuse_to_spawn):
        yield
