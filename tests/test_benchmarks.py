"""The benchmarks still run. At these sizes their figures mean nothing, so none is judged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import BENCHMARKS
from benchmarks.results import Figure

TINY = (
    "--rounds=1 --round-seconds=1 --failovers=1 --backlog=500 --passing=3000 --soak-seconds=1 "
    "--site-nodes=1 --subscriptions=500 --load-seconds=1 --connections=50"
)
# That of MQTT compiles its load generator.
NAMES = [pytest.param(name, marks=[pytest.mark.system] * (name == "mqtt")) for name in BENCHMARKS]


def benchmarks(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments],
        cwd=Path(__file__).parent.parent,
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


def test_without_rabbitmq_it_says_how_to_install_it(tmp_path: Path) -> None:
    result = benchmarks(tmp_path, "throughput")
    assert result.returncode == 1
    assert "conda-forge" in result.stderr


def test_a_figure_is_judged_only_by_its_target() -> None:
    assert Figure("pause", 500, "ms", ("<", 500)).is_missed
    assert not Figure("ratio", 1, "x", (">=", 1)).is_missed
    assert not Figure("rate", 0).is_missed
