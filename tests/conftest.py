"""Fixtures for tests with real node processes, and the settings of property tests."""

import gc
import itertools
import os

import pytest
import pytest_asyncio
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from meshmq import version  # noqa: E402
from meshmq_node.tools.local import LocalMesh  # noqa: E402
from tests.support.forking import forked_processes  # noqa: E402
from tests.support.logs import checked_logs  # noqa: E402
from tests.support.meshes import heal_mesh, start_mesh  # noqa: E402

# The same examples on every run, and no deadline, so that a busy machine fails nothing.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")

_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="insist on the compiled form")


def pytest_configure(config):
    if not config.getoption("--compiled"):
        return
    if not version.is_compiled():
        raise pytest.UsageError(f"{version.__file__} is not of a compiled installation")
    # Otherwise a child's `python -c` or `-m` would import the plain `meshmq` from the checkout.
    os.environ["PYTHONSAFEPATH"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests never become garbage, so no collection need walk through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Long tests go first, so that none is left to run alone at the end.

    Simulations also never wait, so their worker uses the time in which the others do.
    """
    items.sort(key=lambda item: item.path.parent.name not in ("simulation", "upgrades"))


@pytest.fixture(scope="session", autouse=True)
def _forked_processes():
    with forked_processes():
        yield


@pytest.fixture
async def mesh(tmp_path):
    """An empty LocalMesh. A failure shows the nodes' logs, and a traceback in one is a failure."""
    mesh = LocalMesh(tmp_path / "mesh")
    with checked_logs(mesh):
        async with mesh:
            yield mesh


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _shared_mesh(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("shared")) as mesh:
        eu = mesh.add_site("eu", nodes=3)
        mesh.add_site("us", nodes=1, link_to=eu)
        await mesh.start()
        yield mesh


@pytest.fixture
def shared_mesh(_shared_mesh):
    """Sites eu (three nodes) and us (one), running and linked, for tests that cause no fault.

    The link's relays need their loop, so mark the module `asyncio(loop_scope="module")`.
    """
    with checked_logs(_shared_mesh):
        yield _shared_mesh


@pytest.fixture
def eu(shared_mesh):
    return shared_mesh.sites[0]


@pytest.fixture
def us(shared_mesh):
    return shared_mesh.sites[1]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def _chain(tmp_path_factory):
    async with LocalMesh(tmp_path_factory.mktemp("chain")) as mesh:
        await start_mesh(mesh, "a-b c-b", c=3)
        yield mesh


@pytest_asyncio.fixture(loop_scope="module")
async def chain(_chain):
    """Sites a, b and c (three nodes) in a row, shared like `shared_mesh`, and healed afterwards."""
    with checked_logs(_chain):
        yield _chain.sites
        await heal_mesh(_chain)


@pytest.fixture
def name():
    """A name for a queue, a topic or a tenant that no other test of a shared mesh has."""
    return f"n{next(_numbers)}"
