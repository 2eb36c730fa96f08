"""The image and the Compose file, on a real Docker engine: make test-containers."""

import contextlib
import json
import re
import secrets
import shutil
from functools import partial

import pytest
from commands import ROOT, run, say, until
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network

import meshmq.sync
from meshmq.testing.containers import MeshMQContainer

pytestmark = pytest.mark.timeout(2400)  # The first test waits for the image to compile.

# This consumer prints before it acknowledges, so a message may be printed twice but is never
# missed. After `limit` messages it hangs, and leaves those that it still holds unacknowledged.
CONSUMER = """
import sys, time, meshmq.sync
with meshmq.sync.connect(sys.argv[1]) as client, client.consume("orders") as consumer:
    for count, message in enumerate(consumer, 1):
        print("got", message.body.decode(), flush=True)
        if count == int(sys.argv[2]):
            time.sleep(3600)
        message.ack()
"""


def node(image, site, region, password, link_secret):
    container = MeshMQContainer(image, password).with_network(region).with_network_aliases(site)
    container.with_envs(MESHMQ_SITE=site, MESHMQ_LINK_SECRET=link_secret)
    container.with_envs(MESHMQ_ALLOW_PLAIN_LINKS="true")
    return container.with_kwargs(read_only=True, cap_drop=["ALL"])


def consumer(image, region, password, limit):
    words = ["-c", CONSUMER, f"meshmq://admin:{password}@us", str(limit)]
    container = DockerContainer(image).with_network(region).with_command(words)
    return container.with_kwargs(entrypoint="python")


def printed(container):
    return [int(each) for each in re.findall(rb"got (\d+)", container.get_logs()[0])]


def test_the_image_is_compiled(image):
    say(version := run("docker", "run", "--rm", image, "--version").strip())
    assert re.search(r"\bcompiled\b", version)


def test_nothing_is_lost_to_a_killed_consumer_or_a_region_cut_off(image):
    password, link_secret = secrets.token_hex(8), secrets.token_hex(16)
    with (
        Network() as in_eu,
        Network() as in_us,
        Network() as wan,
        node(image, "eu", in_eu, password, link_secret) as eu_container,
        node(image, "us", in_us, password, link_secret) as us_container,
    ):
        far = us_container.get_wrapped_container().id

        def join(container, alias):
            run("docker", "network", "connect", "--alias", alias, wan.name, container)

        def is_reachable():
            return any(
                site["reachable"] for site in eu_container.broker.request("GET", "mesh")["sites"]
            )

        def publish(numbers):
            with meshmq.sync.connect(eu_container.broker.url) as client:
                for number in numbers:
                    client.publish("orders/new", str(number).encode(), mandatory=True)

        def consumers():
            return us_container.broker.request("GET", "queues/orders")["consumers"]

        join(eu_container.get_wrapped_container().id, "eu.wan")
        join(far, "us.wan")
        us_container.broker.create_queue("orders", "orders/>")
        eu_container.broker.request("PUT", "links/us", {"addresses": ["us.wan"]})
        until(is_reachable)
        with consumer(image, in_us, password, 50) as active:
            until(consumers)
            with consumer(image, in_us, password, 0) as standby:
                until(lambda: len(consumers()) == 2)
                publish(range(100))
                until(lambda: len(printed(active)) == 50)
                assert printed(standby) == []
                active.get_wrapped_container().kill()
                until(lambda: 99 in printed(standby))
                say("the standby took over from the killed consumer")
                run("docker", "network", "disconnect", wan.name, far)
                publish(range(100, 300))
                until(lambda: not is_reachable())
                (site,) = eu_container.broker.request("GET", "mesh")["sites"]
                assert site["outbox_depth"] == 200
                say("us is cut off, and 200 messages wait for it")
                join(far, "us.wan")
                until(lambda: 299 in printed(standby))
                assert printed(active) == list(range(50))
                assert printed(standby) == list(range(49, 300))
                say("all 300 arrived in order; only the unacknowledged one came twice")
        assert run("docker", "exec", far, "id", "-u").strip() == "10001"
        health = "docker", "inspect", "--format", "{{.State.Health.Status}}", far
        until(lambda: run(*health).strip() == "healthy")


def test_a_volume_that_is_not_writable_stops_the_node_with_one_line(image, tmp_path):
    options = "--rm", "-v", f"{tmp_path}:/var/lib/meshmq:ro", "-e", "MESHMQ_HOST=127.0.0.1"
    (line,) = run("docker", "run", *options, image, check=False).splitlines()
    assert "The data folder /var/lib/meshmq cannot be used" in line


@contextlib.contextmanager
def composed(image, monkeypatch):
    """Bring the Compose file up, and yield a function that runs a Compose command on it."""
    file = ROOT / "deploy" / "compose.yaml"
    monkeypatch.setenv("IMAGE", f"{image}-compose")
    for port in re.findall(r"\$\{(\w+_PORT)", file.read_text()):
        monkeypatch.setenv(port, "0")
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    project = f"meshmq-test-{secrets.token_hex(4)}"
    compose = partial(run, *program, "--file", file, "--project-name", project)
    try:
        compose("up", "--build", "--detach")
        yield compose
    except BaseException:
        print(compose("logs", "--tail", 15, check=False))
        raise
    finally:
        compose("down", "--volumes", "--timeout", 1, check=False)
        run("docker", "image", "rm", "--no-prune", f"{image}-compose", check=False)


def inside(compose, service, *words):
    return compose("exec", "-T", service, "meshmq", *words)


def test_the_compose_file_carries_a_message_across_three_regions(image, monkeypatch):
    with composed(image, monkeypatch) as compose:
        # These are the manual's commands, with no wait between them.
        inside(compose, "us1", "publish", "orders/uk/1", "from us")
        for service in ("eu2", "ap1"):
            assert "from us" in inside(compose, service, "consume", "orders", "--count", 1)
        say("a message published at us was consumed at eu and at ap")
        password = compose("exec", "-T", "eu1", "cat", "/etc/meshmq/admin-password")
        address = compose("port", "us1", 5550).strip()
        with meshmq.sync.connect(f"meshmq://admin:{password}@{address}") as client:
            assert client.publish("orders/uk/2", b"from outside").sites == 2


def test_the_compose_files_standby_takes_over_and_hands_back(image, monkeypatch):
    monkeypatch.setenv("COMPOSE_PROFILES", "standby")
    old = ["eu1", "eu2", "eu3"]
    with composed(image, monkeypatch) as compose:

        def standby(*words):
            return json.loads(inside(compose, "eu-s1", "standby", *words, "--json"))

        def caught_up():
            return [node["name"] for node in standby("status")["nodes"] if node["caught_up"]]

        def consume(service, count):
            lines = inside(compose, service, "consume", "orders", "--count", count).splitlines()
            return [line.split()[-1] for line in lines]

        until(lambda: caught_up() == ["eu-s1"])
        for body in ("consumed", "kept"):
            inside(compose, "eu1", "publish", "orders/uk/1", body)
        assert consume("eu1", 1) == ["consumed"]
        compose("kill", *old)
        inside(compose, "us1", "publish", "orders/uk/1", "meanwhile")
        promoted = standby("promote", "--force", "--yes")
        assert (promoted["primary"], promoted["generation"]) == (["eu-s1"], 2)
        assert consume("eu-s1", 2) == ["kept", "meanwhile"]
        say("eu was killed; its standby has its queue, its position, and what us held for it")

        compose("start", *old)
        until(lambda: all(f"{node} is fenced" in compose("logs", node) for node in old))
        compose("stop", *old)
        for node in old:
            report = compose("run", "--rm", "-T", node, "standby", "salvage", "--url", "eu-s1")
            assert "Salvaged 0 messages" in report
        say("the old nodes were fenced, and had nothing that the standby lacked")

        monkeypatch.setenv("EU_STANDBY", "true")
        compose("up", "--detach", *old)
        until(lambda: caught_up() == old)
        assert standby("promote")["primary"] == old
        inside(compose, "ap1", "publish", "orders/uk/1", "back")
        assert consume("eu2", 1) == ["back"]
        say("they returned as the standby, and were promoted")
