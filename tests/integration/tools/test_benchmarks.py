"""The benchmarks still run. At these sizes their figures mean nothing, so none is judged."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.__main__ import BENCHMARKS, run_one
from benchmarks.conditions import PARTS
from benchmarks.other_brokers import PeerPool
from benchmarks.overload import AMQP_091_LOADS, LOADS
from benchmarks.report import document
from benchmarks.results import Options
from tests.support.paths import ROOT

pytestmark = [pytest.mark.pure, pytest.mark.slow]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="Memory is read from /proc.")

TINY = {
    "rounds": 1,
    "round_seconds": 1,
    "failovers": 1,
    "backlog": 500,
    "passing": 3000,
    "soak_seconds": 1,
    "site_nodes": 1,
    "subscriptions": 500,
    "load_seconds": 1,
    "connections": 50,
    "load_percent": 1,
}
# These compile the load generator. The other rows of the table differ only in their settings.
ROWS = "latency", "best-fan-out", "amqp091-queues"
SYSTEM = *ROWS, *PARTS, "sizes", "queues", "costs", "mqtt", "standby", *LOADS
NAMES = [
    pytest.param(name, marks=[pytest.mark.system] * (name in SYSTEM))
    for name in (*ROWS, *BENCHMARKS)
    if name not in AMQP_091_LOADS  # They share a site in test_amqp091_benchmarks.py.
]


def benchmarks(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    sizes = [f"--{name.replace('_', '-')}={size}" for name, size in TINY.items()]
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments, *sizes],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(folder), "RABBITMQ_PREFIX": ""},
        capture_output=True,
        text=True,
    )


@needs_proc
@pytest.mark.parametrize("name", NAMES)
async def test_a_benchmark_runs(tmp_path: Path, name: str, monkeypatch) -> None:
    """It runs in this process, so that its nodes are forked and the generator is compiled once."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    async with contextlib.aclosing(PeerPool()) as pool:
        figures = await run_one(name, Options(with_peer=False, **TINY), pool)
    assert any(figure.value > 0 for figure in figures)
    assert json.dumps([document(name, figure) for figure in figures])
    assert set(tmp_path.iterdir()) == set(tmp_path.glob("meshmq-eventload-*"))


@needs_proc
@pytest.mark.system
def test_the_status_follows_the_targets_and_nothing_is_left_behind(tmp_path: Path) -> None:
    result = benchmarks(tmp_path, "latency", "memory", "--no-peer", "--json")
    report = json.loads(result.stdout)
    assert (report["errors"], report["missing"]) == ({}, [])
    verdicts = {figure["met"] for figure in report["figures"]} - {None}
    assert verdicts and result.returncode == (False in verdicts)
    assert not list(tmp_path.iterdir())


@pytest.mark.system
def test_without_rabbitmq_it_says_how_to_install_it_and_goes_on(tmp_path: Path) -> None:
    result = benchmarks(tmp_path, "pause", "--json")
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
    report = json.loads(benchmarks(tmp_path, "tls", "--json").stdout)
    assert report["passed"]
    assert report["figures"] == []
    assert "libssl-dev" in report["missing"][0]
