"""Earlier releases, built from the git history and run only as other processes."""

import compileall
import io
import os
import subprocess
import tarfile
from pathlib import Path

from meshmq_node.tools.local import LocalNode
from tests.support.command_line import PROGRAM
from tests.support.paths import ROOT

COMMITS = {"0.1.0": "368080c"}

_PACKAGES = "meshmq", "consensus", "mesh", "node"


def unpack(archive: tarfile.TarFile, folder: Path) -> None:
    """The standard library's safe filter came only with Python 3.11.4."""
    archive.extraction_filter = getattr(tarfile, "data_filter", None)
    archive.extractall(folder)


def _expose_packages(folder: Path) -> None:
    """Make `-m meshmq_node.cli` run this release. Otherwise it would run the code under test."""
    for package in list(folder.glob("*/meshmq_*")):
        package.rename(folder / package.name)
    if not (folder / "meshmq_node").exists():  # Release 0.1.0 calls that package `node`.
        (folder / "meshmq_node").mkdir()
        (folder / "meshmq_node/__init__.py").touch()
        (folder / "meshmq_node/cli.py").write_text("from node.cli import main\nmain()\n")


class Release:
    """An earlier release as plain Python, which uses the test interpreter's dependencies."""

    def __init__(self, name: str, folder: Path) -> None:
        commit = COMMITS[name]
        exported = subprocess.run(
            ["git", "-C", ROOT, "archive", commit, *_PACKAGES], capture_output=True
        )
        if exported.returncode:
            raise AssertionError(
                f"Release {name} is built from commit {commit}, which this clone lacks. Fetch the "
                f"history with `git fetch --unshallow`. Git said: {exported.stderr.decode()}"
            )
        with tarfile.open(fileobj=io.BytesIO(exported.stdout)) as archive:
            unpack(archive, folder)
        _expose_packages(folder)
        compileall.compile_dir(folder, quiet=1)
        self.name = name
        self.environment = {"PYTHONPATH": str(folder)}  # This path comes before any installation.
        said = subprocess.check_output(
            [*PROGRAM, "--version"], env=os.environ | self.environment, text=True
        )
        assert name in said.split(), f"Release {name} was asked for, and {said.strip()} runs."

    def install(self, node: LocalNode) -> None:
        """The node runs this release from its next start."""
        node.environment |= self.environment

    def uninstall(self, node: LocalNode) -> None:
        """The node runs the code under test from its next start."""
        del node.environment["PYTHONPATH"]
