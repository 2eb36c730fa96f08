"""`meshmq apply` with several files and several sites, and with `--check`."""

import json
import os
import pty

import pytest

from tests.support.admin import call, put_queue
from tests.support.command_line import ended, run, started
from tests.support.load import publish_all
from tests.support.meshes import connect

PASSWORDS = {"eu": "the first password", "us": "the second password"}


@pytest.fixture
async def nodes(mesh):
    for site, password in PASSWORDS.items():
        mesh.add_site(site, 1, environment={"MESHMQ_ADMIN_PASSWORD": password})
    await mesh.start()
    return mesh.nodes


@pytest.fixture
def files(tmp_path):
    (tmp_path / "a.yaml").write_text("queues:\n  orders: {dead_letter_queue: failed}\n")
    (tmp_path / "b.toml").write_text("[queues.failed]\n")
    return tmp_path / "a.yaml", tmp_path / "b.toml"


def address(node):
    return f"{node.host}:{node.http_port}"


def urls(nodes):
    logins = zip(nodes, PASSWORDS.values(), strict=True)
    return [f"--url=http://admin:{password}@{address(node)}" for node, password in logins]


async def queues(node):
    names = (each["name"] for each in (await call(node, "GET", "queues"))["queues"])
    return sorted(name for name in names if not name.startswith("#"))


async def test_sites_are_checked_and_then_made_to_match(nodes, files):
    eu, us = nodes
    words = "apply", *files, *urls(nodes)
    checked = await run(*words, "--check")
    assert checked.status == 3 and await queues(eu) == await queues(us) == []
    assert f"{address(us)}: + queue 'failed'" in checked.stdout.decode()

    made = (await run(*words, "--prune")).text
    assert all(f"{address(node)}: Made 2 changes." in made for node in nodes)
    assert "password" not in made
    assert await queues(eu) == await queues(us) == ["failed", "orders"]

    await put_queue(us, "extra", "x")
    assert (await run(*words, "--check")).text.count("Nothing to change.") == 2
    checked = await run(*words, "--check", "--prune", "--json")
    answers = map(json.loads, checked.stdout.splitlines())
    counts = {each["url"]: len(each["changes"]) for each in answers}
    assert (checked.status, counts) == (3, {address(eu): 0, address(us): 1})


async def test_no_site_is_changed_unless_all_would_take_the_files(nodes, files):
    eu, us = nodes
    # The password in one URL is not tried at another site.
    refused = await run("apply", *files, urls(nodes)[0], f"--url={address(us)}")
    assert refused.status == 1 and refused.stderr.startswith(f"meshmq: {address(us)}: ")
    assert "No site was changed." in refused.stderr

    await put_queue(us, "old", "old")
    async with connect(us) as client:
        await publish_all(client, "old", 2)
    unasked = await run("apply", *files, *urls(nodes), "--prune")
    assert f"{address(us)}: This would destroy 2 messages" in unasked.error

    await us.kill()
    checked = await run("apply", *files, *urls(nodes)[::-1], "--check")
    assert checked.status == 1 and f"{address(us)}: Could not reach" in checked.stderr
    assert f"{address(eu)}: Would make 2 changes." in checked.stdout.decode()
    assert await queues(eu) == []


async def test_a_site_that_fails_after_the_check_is_named_with_those_that_changed(nodes, files):
    eu, us = nodes
    await put_queue(eu, "old", "old")
    async with connect(eu) as client:
        await publish_all(client, "old", 1)
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0), open(terminal, "rb") as stdin:
        async with started("apply", *files, *urls(nodes), "--prune", stdin=stdin) as process:
            await process.stderr.readuntil(b"[y/N]")
            await us.kill()
            os.write(keyboard, b"y\n")
            result = await ended(process)
    assert result.status == 1 and await queues(eu) == ["failed", "orders"]
    assert f"Stopped at {address(us)}. Applied at: {address(eu)}. Not tried: none." in result.stderr
