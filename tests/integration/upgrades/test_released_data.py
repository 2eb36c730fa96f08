"""The data folder and the backup of each release open whole.

Every expected value was recorded from that release: see tests/support/recording.
"""

import json
import shutil
import tarfile

import msgspec
import pytest

from meshmq_node.tools.local import LocalNode
from tests.support import command_line, releases
from tests.support.admin import call
from tests.support.differences import differences
from tests.support.recording import ARCHIVES, state_dump
from tests.support.recording.scenario import PASSWORD, ROUNDS
from tests.support.recording.survey import deliveries, messages_in, survey
from tests.support.semp import basic
from tests.support.waiting import eventually

SITE_VERSION = 2


@pytest.fixture(scope="module", params=releases.COMMITS)
def recorded(request, tmp_path_factory):
    """A folder that no test changes."""
    folder = tmp_path_factory.mktemp("recorded")
    with tarfile.open(ARCHIVES / f"{request.param}.tar.xz") as archive:
        releases.unpack(archive, folder)
    return folder


@pytest.fixture(scope="module")
def surveyed(recorded):
    return json.loads((recorded / "survey.json").read_text())


@pytest.fixture(scope="module")
def read_then(recorded):
    return msgspec.msgpack.decode((recorded / "state.msgpack").read_bytes())


def test_the_log_after_the_snapshot_has_every_kind_of_command(read_then):
    applied = {kind for _, kinds, _ in read_then["steps"] for kind in kinds}
    assert len(read_then["known_kinds"]) >= 46
    assert applied == set(read_then["known_kinds"])
    assert read_then["loaded"]["needs"], "the snapshot holds no message"


def test_the_log_applies_exactly_as_it_did(recorded, read_then):
    now = state_dump.read(recorded / "data")
    assert differences(read_then["loaded"], now["loaded"]) == []
    changed = [then for then in read_then["steps"] if then not in now["steps"]]
    assert changed[:1] == [], differences(read_then["final"], now["final"])
    assert differences(read_then["final"], now["final"]) == []


async def test_verify_finds_the_folder_undamaged(recorded, surveyed):
    report = (await command_line.run("verify", "--data", recorded / "data", "--json")).document
    queues = [
        queue
        for tenant in surveyed["data"]["shown"]["tenants"].values()
        for queue in (*tenant["queues"].values(), *tenant["topic-endpoints"].values())
        if queue["kind"] != "outbox"
    ]
    assert (report["ok"], report["problems"]) == (True, [])
    assert report["messages"] == sum(queue["depth"] for queue in queues)


@pytest.mark.parametrize("source", ["data", "backup"])
async def test_a_node_opens_it_whole_and_rises(mesh, recorded, surveyed, source):
    (node,) = mesh.add_site("eu", nodes=1).nodes
    if source == "data":
        shutil.copytree(recorded / "data", node.data)
    else:
        assert (await command_line.run("restore", recorded / "backup", "--data", node.data)).text

    async def has_risen():
        return (await call(node, "GET", "site"))["site_version"] == SITE_VERSION

    for _ in range(2):
        await node.start()
        await eventually(has_risen)
        await check_whole(node, surveyed[source]["shown"])
        assert await node.stop() == 0

    await node.start()
    for tenant in ROUNDS:
        assert await deliveries(node, tenant) == surveyed[source]["delivered"][tenant]
        for user, status in {"ann": 200, "bo": 401, "cy": 401}.items():
            login = basic(f"{user}@{tenant}", PASSWORD)
            assert (await node.request("GET", "/api/v1/queues", headers=login))[0] == status


async def check_whole(node: LocalNode, then):
    async def is_whole():
        now = await survey(node)
        assert messages_in(now) == messages_in(then)
        assert now["tenants"].keys() == then["tenants"].keys()
        for name, tenant in now["tenants"].items():  # The newest entries come first.
            tenant["audit"] = tenant["audit"][-len(then["tenants"][name]["audit"]) :]
        assert differences(then, now, may_gain_keys=True) == []
        return True

    # Messages are in flight until the node finds that the clients of its last run have gone.
    await eventually(is_whole)
