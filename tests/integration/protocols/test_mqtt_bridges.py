"""A real Mosquitto, with a bridge to a node."""

import contextlib
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from meshmq_node.tools.local.ports import Ports
from tests.support.admin import depth
from tests.support.mqtt import AS_PUBLISHED, connected, payloads, retained_at
from tests.support.users import ADMIN_PASSWORD, PASSWORD, guarded, put_user
from tests.support.waiting import eventually

pytestmark = [pytest.mark.system, pytest.mark.asyncio(loop_scope="module")]

VERSIONS = ["mqttv31", "mqttv311", "mqttv50"]


@contextlib.asynccontextmanager
async def mosquitto(folder, node, name, version, *settings):
    """Yield its address. It is killed on leaving, so its bridge sends no DISCONNECT."""
    program = shutil.which("mosquitto", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
    assert program, "mosquitto is not installed"
    with contextlib.closing(Ports()) as ports:
        edge = SimpleNamespace(host="127.0.0.1", mqtt_port=ports.claim())
        lines = [f"listener {edge.mqtt_port} {edge.host}", "allow_anonymous true"]
        lines += ["connection hub", f"address {node.host}:{node.mqtt_port}"]
        lines += [f"remote_clientid {name}", f"bridge_protocol_version {version}", *settings]
        (config := folder / "mosquitto.conf").write_text("\n".join([*lines, ""]))
        process = subprocess.Popen([program, "-c", config])
        try:
            await eventually(lambda: is_bridged(edge, name))
            yield edge
        finally:
            process.kill()
            process.wait()


def state_topic(name):
    return f"$SYS/broker/connection/{name}/state"


async def is_bridged(edge, name):
    with contextlib.suppress(OSError):
        async with connected(edge) as client:
            await client.subscribe(state_topic(name), options=0)
            return (await client.receive()).payload == b"1"
    return False


async def pass_marker(sender, receiver, topic):
    """Return what came before a message that was sent now."""
    await sender.publish(topic, b"end")
    return await receiver.receive_until()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("qos", [0, 1, 2])
async def test_messages_cross_once_in_their_directions_with_the_retain_flag(
    eu, name, tmp_path, version, qos
):
    settings = [f"topic {name}/{way}/# {way} {qos}" for way in ("in", "out", "both")]
    marker = f"{name}/both/marker"
    async with (
        mosquitto(tmp_path, eu.nodes[0], name, version, *settings) as edge,
        connected(edge) as at_edge,
        connected(eu.nodes[0]) as at_hub,
    ):
        for client in (at_edge, at_hub):
            await client.subscribe(f"{name}/#", options=1 | AS_PUBLISHED)
        await pass_marker(at_edge, at_hub, marker)  # The bridge has subscribed by now.
        await at_edge.receive_until()
        for sender, receiver, way in ((at_edge, at_hub, "out"), (at_hub, at_edge, "in")):
            sent = [(f"{name}/{each}/{way}", each == "both") for each in ("in", "out", "both")]
            for topic, retain in sent:
                await sender.publish(topic, b"on", retain=retain)
            crossed = await pass_marker(sender, receiver, marker)
            assert [(each.topic, each.retain) for each in crossed] == [
                (f"{name}/{way}/{way}", False),
                (f"{name}/both/{way}", True),
            ]
            assert [(each.topic, each.retain) for each in await sender.receive_until()] == sent
            # An echo would come before this.
            assert await pass_marker(receiver, sender, marker) == []
            assert await receiver.receive_until() == []


@pytest.mark.parametrize("version", VERSIONS)
async def test_the_bridge_reports_its_state_and_its_will_follows(eu, name, tmp_path, version):
    async with connected(eu.nodes[1]) as watcher:
        await watcher.subscribe(state_topic(name))
        async with mosquitto(tmp_path, eu.nodes[0], name, version, f"topic {name} out"):
            assert (await watcher.receive()).payload == b"1"
        assert (await watcher.receive()).payload == b"0"
    assert await retained_at(eu.nodes[2], state_topic(name)) == {state_topic(name): b"0"}


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_lasting_session_keeps_messages_until_the_bridge_unsubscribes(
    eu, name, tmp_path, version
):
    kept, dropped = f"topic {name}/kept in 1", f"topic {name}/dropped"
    async with connected(eu.nodes[1]) as at_hub:
        await at_hub.subscribe(f"{name}/dropped", options=0)
        async with (
            mosquitto(tmp_path, eu.nodes[0], name, version, kept, f"{dropped} both 1") as edge,
            connected(edge) as at_edge,
        ):
            await pass_marker(at_edge, at_hub, f"{name}/dropped")
        await at_hub.publish(f"{name}/kept", b"meanwhile", retain=True)
        assert await depth(eu, f"#MQTT/{name}") >= 1
        async with (
            mosquitto(tmp_path, eu.nodes[2], name, version, kept, f"{dropped} out 1") as edge,
            connected(edge) as at_edge,
        ):
            await pass_marker(at_edge, at_hub, f"{name}/dropped")
            await at_edge.subscribe(f"{name}/+")
            await at_hub.publish(f"{name}/dropped", b"unwanted")
            assert set(payloads(await pass_marker(at_hub, at_edge, f"{name}/kept"))) == {
                b"meanwhile"
            }


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("announces", ["true", "false"])
async def test_a_burst_of_qos_2_loses_nothing(eu, name, tmp_path, version, announces):
    settings = f"topic {name}/down in 2", f"topic {name}/up out 2", f"try_private {announces}"
    sent = [b"%d" % number for number in range(200)]
    async with (
        mosquitto(tmp_path, eu.nodes[0], name, version, *settings) as edge,
        connected(edge) as at_edge,
        connected(eu.nodes[1]) as at_hub,
    ):
        await at_hub.subscribe(f"{name}/up")
        await at_edge.subscribe(f"{name}/down", options=0)
        await pass_marker(at_edge, at_hub, f"{name}/up")
        for payload in sent:
            at_hub.send_publish(f"{name}/down", payload, 2)
        assert payloads(await pass_marker(at_hub, at_edge, f"{name}/down")) == sent


async def test_a_user_with_no_right_to_the_notification_topic_can_bridge(tmp_path):
    async with guarded(tmp_path / "mesh", hub=1) as mesh:
        node, admin = mesh.nodes[0], {"login": ("admin", ADMIN_PASSWORD)}
        await put_user(node, "default", "edge", publish=["plant/>"])
        login = "remote_username edge", f"remote_password {PASSWORD}"
        for version in VERSIONS:
            async with (
                connected(node, **admin) as at_hub,
                mosquitto(tmp_path, node, version, version, "topic plant/# out 1", *login) as edge,
                connected(edge) as at_edge,
            ):
                await at_hub.subscribe("plant/#")
                assert await pass_marker(at_edge, at_hub, "plant/1") == []
        assert await retained_at(node, "$SYS/broker/connection/#", **admin) == {}
