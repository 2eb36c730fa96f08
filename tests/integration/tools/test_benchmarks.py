"""The benchmarks still run. At these sizes their figures mean nothing, so none is judged."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import BENCHMARKS
from benchmarks.conditions import PARTS
from benchmarks.overload import AMQP_091_LOADS, LOADS
from tests.support.paths import ROOT

pytestmark = [pytest.mark.pure, pytest.mark.slow]

TINY = (
    "--rounds=1 --round-seconds=1 --failovers=1 --backlog=500 --passing=3000 --soak-seconds=1 "
    "--site-nodes=1 --subscriptions=500 --load-seconds=1 --connections=50 --load-percent=1"
)
# These compile the load generator. The other rows of the table differ only in their settings.
ROWS = "latency", "best-fan-out", "amqp091-queues"
SYSTEM = *ROWS, *PARTS, "sizes", "queues", "costs", "mqtt", "standby", *LOADS
NAMES = [
    pytest.param(name, marks=[pytest.mark.system] * (name in SYSTEM))
    for name in (*ROWS, *BENCHMARKS)
    if name not in AMQP_091_LOADS  # They share a site in test_amqp091_benchmarks.py.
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
def test_a_benchmark_runs_and_its_status_follows_its_targets(tmp_path: Path, name: str) -> None:
    result = benchmarks(tmp_path, name, "--no-peer", "--json", *TINY.split())
    report = json.loads(result.stdout)
    assert report["errors"] == {}
    if report["missing"]:
        pytest.skip(report["missing"][0])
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


@pytest.mark.system
def test_without_openssl_it_says_so_and_leaves_tls_out(tmp_path: Path, monkeypatch) -> None:
    compiler = tmp_path / "cc"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-lssl*) exit 1;; esac\nexec {shutil.which("cc")} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    report = json.loads(benchmarks(tmp_path, "tls", "--json", *TINY.split()).stdout)
    assert report["passed"]
    assert report["figures"] == []
    assert "libssl-dev" in report["missing"][0]
