"""The script with which the Helm chart keeps a rollout from taking a second pod."""

import asyncio
import importlib.util
import sys
from types import SimpleNamespace

import pytest

from tests.support.admin import start_site
from tests.support.command_line import ended, run, started
from tests.support.paths import ROOT

SCRIPT = ROOT / "deploy/helm/meshmq/files/rollout.py"
PROGRAM = sys.executable, "-c", SCRIPT.read_text()


@pytest.fixture
def rollout():
    spec = importlib.util.spec_from_file_location("rollout", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def scripted(rollout, *phases):
    """Each phase lasts 5 s of a clock that only sleeping moves, and the last lasts for ever.

    It has a letter for each pod: ready, unready, absent, or ? for a name that cannot be looked up.
    """
    states = {"r": rollout.READY, "u": rollout.UNREADY, "a": rollout.ABSENT, "?": rollout.UNKNOWN}
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    rollout.time = clock

    def states_of(pods):
        phase = phases[min(int(clock.now / 5), len(phases) - 1)]
        return [states[phase[int(pod)]] for pod in pods]

    rollout.states_of = states_of
    return clock, [str(number) for number in range(len(phases[0]))]


@pytest.mark.parametrize(
    ("phases", "is_allowed"),
    [
        ("rrr", True),
        ("urr", False),
        ("rar", False),
        ("rrurr", False),
        ("urr urr rrr", True),
        ("rru", True),  # A bad release stalled at the first pod that it reached.
        ("raa", True),  # The site is about to grow.
        ("uuu", True),
        ("u", True),
        ("uuu urr", False),  # An election, while a pod is down.
        ("???", False),
    ],
)
def test_a_rollout_starts_only_if_it_reaches_the_pods_that_are_down_first(
    rollout, phases, is_allowed
):
    _, pods = scripted(rollout, *phases.split())
    assert (rollout.check(60, pods) is None) == is_allowed


@pytest.mark.parametrize(
    ("phases", "held_s"),
    [
        ("rrr", 0),
        ("r", 0),
        ("urr arr urr urr rrr", 20),
        ("urr uuu urr urr rrr", 20),  # An election does not end the wait.
        ("urr", 600),
        ("??r", 600),
        ("uru", 10),
        ("aar", 0),
    ],
)
def test_the_last_pod_is_held_only_while_the_site_needs_it(rollout, tmp_path, phases, held_s):
    clock, pods = scripted(rollout, *phases.split())
    (tmp_path / "peers").write_text(",".join(pods))
    complaint = rollout.hold(600, pods[-1], tmp_path / "peers")
    assert (clock.now, complaint is not None) == (held_s, held_s == 600)


async def test_with_a_real_node_down_the_upgrade_is_refused_and_a_stopping_pod_waits(
    mesh, tmp_path
):
    site = await start_site(mesh, 3)
    pods = [f"{node.host}:{node.http_port}" for node in site.nodes]
    listing = tmp_path / "peers"
    listing.write_text(",".join(pods))
    as_last_pod = {"program": PROGRAM, "environment": {"MESHMQ_ADVERTISE": pods[-1]}}
    assert (await run("check", "60", *pods, program=PROGRAM)).status == 0
    await site.nodes[0].stop()
    await asyncio.gather(*(node.ready() for node in site.nodes[1:]))
    async with started("hold", "100", listing, **as_last_pod) as holding:
        assert f"{pods[0]} is not ready" in (await run("check", "0", *pods, program=PROGRAM)).error
        assert "still not ready" in (await run("hold", "0", listing, **as_last_pod)).error
        assert holding.returncode is None
        await site.nodes[0].start()
        assert (await ended(holding)).status == 0


async def test_a_node_that_serves_only_tls_is_seen_to_be_ready(mesh, rollout):
    (node,) = (await start_site(mesh, 1, tls=True)).nodes
    state = await asyncio.to_thread(rollout.state_of, f"{node.host}:{node.http_port}")
    assert state == rollout.READY
