"""`meshmq serve`: starting, refusing to start, and its logs."""

import asyncio
import json
import os
import pty
import socket
import sys

import pytest

import meshmq
from tests.support.command_line import ended, line_with, own_host, run, started
from tests.support.waiting import eventually

LOGGING = """
import logging, structlog
from meshmq_node.base import logs
logs.configure("info")
structlog.contextvars.bind_contextvars(node="eu1")
forged = "a\\x1b[2J\\nforged\\x9b"
structlog.get_logger().debug("hidden")
structlog.get_logger().info(forged, client=forged)
logging.getLogger("aiohttp.server").error("bad %s", forged, exc_info=ValueError(forged))
"""


def planned(mesh):
    """A node that is not started, and the flags that give a command its ports and folder."""
    (node,) = mesh.add_site(f"site{len(mesh.sites)}", nodes=1).nodes
    ports = {"port": node.port, "peer-port": node.peer_port, "http-port": node.http_port}
    ports |= {"mqtt-port": node.mqtt_port, "amqp-port": node.amqp_port}
    return node, [f"--data={node.data}", *(f"--{flag}={port}" for flag, port in ports.items())]


async def test_a_lone_node_keeps_its_data_across_a_restart(tmp_path):
    host = own_host()
    options = {"cwd": tmp_path, "environment": {"MESHMQ_HOST": host, "MESHMQ_URL": host}}
    async with started("serve", **options) as node:
        await line_with(node.stderr, '"ready"')
        assert (await run("queue", "create", "q", "--url", f"meshmq://{host}")).status == 0
        assert (await run("publish", "--queue", "q", "kept", **options)).status == 0
        node.terminate()
        assert (await ended(node)).status == 0
    assert (tmp_path / "meshmq-data").is_dir()
    async with started("serve", **options) as node:
        await line_with(node.stderr, '"ready"')
        assert (await run("consume", "q", "--count=1", "--raw", **options)).text == "kept"
        assert (await run("queue", "show", "q", "--json", **options)).document["depth"] == 0


@pytest.mark.parametrize("flag", ["port", "peer-port", "http-port", "amqp-port"])
async def test_a_port_in_use_is_one_line(mesh, flag):
    node, flags = planned(mesh)
    port = getattr(node, flag.replace("-", "_"))
    with socket.create_server((node.host, port)):
        error = (await run("serve", *flags)).error
    assert f"Port {port}" in error and f"change --{flag}." in error


async def test_an_unusable_data_folder_is_one_line(mesh, tmp_path):
    _, flags = planned(mesh)
    (tmp_path / "file").touch()  # Unlike permissions, this also stops root.
    error = (await run("serve", *flags, "--data", tmp_path / "file" / "data")).error
    assert "cannot be used" in error and "--data" in error


async def test_a_folder_of_another_process_or_site_is_one_line(mesh):
    owner, _ = planned(mesh)
    _, flags = planned(mesh)
    await owner.start()
    assert (
        f"in use by process {owner.pid}" in (await run("serve", *flags, "--data", owner.data)).error
    )
    assert await owner.stop() == 0
    refusal = await run("serve", *flags, "--data", owner.data, "--site", "other")
    assert f"belongs to site '{owner.site}', not 'other'" in refusal.error


@pytest.mark.parametrize(
    ("words", "part"),
    [
        (["--host", "0.0.0.0"], "Set MESHMQ_SECRET and MESHMQ_ADMIN_PASSWORD"),
        (["--config", "absent.toml"], "absent.toml cannot be read"),
        (["--site", "a\nb"], "--site cannot be 'a\\nb'"),
        (["--prot", "1"], "--port"),
    ],
)
async def test_a_bad_setting_is_one_line_and_creates_nothing(words, part, tmp_path):
    assert part in (await run("serve", *words, cwd=tmp_path)).error
    assert list(tmp_path.iterdir()) == []


async def test_a_file_configures_the_node_and_its_secrets_are_never_logged(mesh, tmp_path):
    node, flags = planned(mesh)
    lines = [
        'site = "uk"',
        'secret = "hush1"',
        'admin_password = "hush2"',
        'max-body-bytes = "1kB"',
    ]
    (tmp_path / "node.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    words = "serve", *flags, "--config", tmp_path / "node.toml", "--log-level=debug"
    with node.log_path.open("wb") as log:
        async with started(*words, stderr=log, environment={"MESHMQ_LINK_SECRT": "hush3"}) as child:
            await eventually(lambda: node.probe("/readyz"))
            async with meshmq.connect(f"admin:hush2@{node.host}:{node.port}") as client:
                with pytest.raises(meshmq.InvalidInput, match="limit of 1,000"):
                    await client.publish("a", bytes(1001))
            child.terminate()
            assert (await ended(child)).status == 0
    events = [json.loads(line) for line in node.log_path.read_text().splitlines()]
    assert events[0]["nearest"] == "MESHMQ_LINK_SECRET"
    assert events[-1]["site"] == "uk"
    assert "hush" not in node.log_path.read_text()


async def test_logs_are_lines_of_json_off_a_terminal():
    result = await run("-c", LOGGING, program=[sys.executable])
    own, library = map(json.loads, result.stderr.splitlines())
    assert (own["level"], own["node"], own["client"]) == ("info", "eu1", "a\x1b[2J\nforged\x9b")
    assert (library["logger"], library["node"]) == ("aiohttp.server", "eu1")
    assert library["exception"].startswith("ValueError")


async def test_logs_on_a_terminal_are_readable_and_cannot_be_forged():
    screen, terminal = pty.openpty()
    try:
        await run(
            "-c", LOGGING, program=[sys.executable], stderr=terminal, environment={"NO_COLOR": "1"}
        )
        os.write(terminal, b"END")
        shown = b""
        while not shown.endswith(b"END"):
            shown += await asyncio.to_thread(os.read, screen, 65536)
    finally:
        os.close(screen)
        os.close(terminal)
    lines = shown.decode().splitlines()
    assert r"info    a\x1b[2J\nforged\x9b client=a\x1b[2J\nforged\x9b node=eu1" in lines[0]
    assert not any("\x1b" in line or "\x9b" in line or line.startswith("forged") for line in lines)
