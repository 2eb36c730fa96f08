"""The benchmarks still run. At these sizes their figures mean nothing, so none is judged."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import plot
from benchmarks.__main__ import BENCHMARKS
from benchmarks.overload import LOADS
from benchmarks.results import Figure
from benchmarks.table import ROWS
from tests.support.paths import ROOT

pytestmark = pytest.mark.pure

TINY = (
    "--rounds=1 --round-seconds=1 --failovers=1 --backlog=500 --passing=3000 --soak-seconds=1 "
    "--site-nodes=1 --subscriptions=500 --load-seconds=1 --connections=50 --load-percent=1"
)
# These compile the load generator. The other rows of the table differ only in their settings.
NEED_CC = "latency", "throughput", "sizes", "topics", "costs"
SYSTEM = *NEED_CC, "queues", "mqtt", *LOADS
NAMES = [
    pytest.param(name, marks=[pytest.mark.system] * (name in SYSTEM))
    for name in BENCHMARKS
    if name in NEED_CC or name not in ROWS
]


def benchmarks(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(folder), "RABBITMQ_PREFIX": ""},
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="Memory is read from /proc.")
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_its_status_follows_its_targets(tmp_path: Path, name: str) -> None:
    result = benchmarks(tmp_path, name, "--no-peer", "--json", *TINY.split())
    report = json.loads(result.stdout)
    assert report["errors"] == {}
    assert any(figure["value"] > 0 for figure in report["figures"])
    assert result.returncode == any(figure["met"] is False for figure in report["figures"])
    assert not list(tmp_path.iterdir())


@pytest.mark.system
def test_without_rabbitmq_it_says_how_to_install_it_and_goes_on(tmp_path: Path) -> None:
    result = benchmarks(tmp_path, "pause", "--json", *TINY.split())
    report = json.loads(result.stdout)
    assert report["passed"]
    assert "conda-forge" in report["missing"][0]
    assert [figure["unit"] for figure in report["figures"]] == ["ms"]


def ratios(row, values, *forms):
    """Give the row one result for each form of MeshMQ, and then for each of its peers."""
    ours = [SimpleNamespace(name=form, form=form) for form in forms]
    peers = {each: SimpleNamespace(name=each.peer.title) for each in row.targets}
    metric, names = row.metrics[0], [each.name for each in (*ours, *peers.values())]
    results = {name: [{metric.field: value}] for name, value in zip(names, values, strict=True)}
    figures = row.figures(metric, results, ours, peers)
    return [(each.against, each.value, each.target) for each in figures if each.against]


def test_each_form_is_held_to_its_own_target_and_a_shorter_time_is_better() -> None:
    both = ratios(ROWS["direct"], [8, 3, 4, 1], "compiled", "pure")
    assert both == [("NATS", 2, (">=", 1)), ("Mosquitto", 3, (">=", 2))]
    assert ratios(ROWS["direct"], [3, 4, 1], "pure")[0] == ("NATS", 0.75, None)
    assert ratios(ROWS["pause"], [50, 200], "pure") == [("RabbitMQ", 4, (">=", 1))]


def test_the_plot_draws_a_ratio_on_its_side_of_one() -> None:
    row = {"name": "<a>", "against": "NATS", "target": [">=", 1]}
    figures = [row | {"value": 0.5, "met": False}, row | {"value": 2, "met": True}]
    picture = ElementTree.fromstring(plot.draw(figures, "meshmq"))
    _, worse, better = picture.findall("{*}rect")
    assert worse.get("width") == better.get("width")
    assert float(worse.get("x")) + float(worse.get("width")) == float(better.get("x"))


def test_a_figure_is_judged_only_by_its_target() -> None:
    assert Figure("pause", 500, "ms", ("<", 500)).is_missed
    assert not Figure("ratio", 1, "x", (">=", 1)).is_missed
    assert not Figure("rate", 0).is_missed
