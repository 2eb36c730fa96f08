"""MeshMQ works once installed, away from the checkout, and the Makefile explains an old Python.

Nothing is downloaded: each new environment borrows its dependencies from this one.
"""

import ast
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import meshmq
from tests.support.command_line import run
from tests.support.paths import ROOT

FOLDERS = ("meshmq", "consensus", "mesh", "node")
PACKAGES = ("meshmq", "meshmq_consensus", "meshmq_mesh", "meshmq_node")

pytestmark = pytest.mark.pure


def call(*words, cwd=None):
    result = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Copy the source, since building leaves files behind, and hide the C compiler."""
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.delenv("MESHMQ_COMPILE", raising=False)
    copy = tmp_path / "source"
    for package in FOLDERS:
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("*.pyc"))
    for name in (
        "pyproject.toml",
        "setup.py",
        "README.md",
        "LICENSE",
        "Makefile",
        "constraints.txt",
    ):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A user's folder, whose modules have the names of this repository's top folders."""
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    for name in ("node", "mesh", "consensus"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}.py')")
    monkeypatch.setenv("PYTHONPATH", str(folder))  # As an IDE or a container often has it.
    return folder


def install(requirement, folder):
    """Return the new environment's folder of programs."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    call(
        folder / "bin/python", "-Im", "pip", "install", "--ignore-installed", *offline, requirement
    )
    installed = {path.relative_to(packages) for path in packages.rglob("*.py")}
    assert {path.parts[0] for path in installed} == set(PACKAGES)
    assert (packages / "meshmq" / "py.typed").exists()
    for name in ("index.html", "js/pages/mesh.js", "vendor/preact/LICENSE"):
        assert (packages / "meshmq_node/admin/console/static" / name).exists()
    return folder / "bin"


async def check_both_ways_to_start(programs, folder):
    for program in ([programs / "meshmq"], [programs / "python", "-m", "meshmq"]):
        said = await run("--version", program=program, cwd=folder)
        assert said.text == f"meshmq {meshmq.__version__} (pure)\n"
        assert "demo" in (await run("--help", program=program, cwd=folder)).text


async def check_demo(program, folder):
    demo = await run("demo", "--exit", program=program, cwd=folder)
    assert re.search(r"took over in \d+\.\d\d s", demo.text)
    assert demo.text.endswith("nothing was lost.\n")


@pytest.mark.slow
async def test_a_wheel_runs_the_demo_in_a_folder_with_its_own_node_py(source, elsewhere, tmp_path):
    call(sys.executable, "-m", "build", "-nx", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    programs = install(wheel, tmp_path / "environment")
    await check_both_ways_to_start(programs, elsewhere)

    code = "import sys, meshmq; from meshmq import *; print(meshmq.__file__, *sys.modules)"
    imported = await run("-c", code, program=[programs / "python"], cwd=elsewhere)
    location, *modules = imported.text.split()
    assert Path(location).is_relative_to(programs.parent)
    assert not {*PACKAGES[1:], "aiohttp", "click"} & set(modules)

    await check_demo([programs / "meshmq"], elsewhere)


def test_a_build_that_must_be_compiled_fails_without_a_compiler(source, monkeypatch):
    monkeypatch.setenv("MESHMQ_COMPILE", "1")
    with pytest.raises(AssertionError, match="no-compiler"):
        call(sys.executable, "-m", "build", "-nx", "--wheel", source)


@pytest.mark.system
async def test_pip_installs_from_git(source, elsewhere, tmp_path):
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    shutil.copy(ROOT / ".gitignore", source)  # .gitignore must hide nothing that the package needs.
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        call(*git, *words, cwd=source)
    programs = install(f"git+{source.as_uri()}", tmp_path / "environment")
    await check_both_ways_to_start(programs, elsewhere)
    await check_demo([programs / "python", "-m", "meshmq"], elsewhere)


def test_every_import_is_a_declared_and_pinned_dependency():
    imported = set()
    for path in (path for package in FOLDERS for path in (ROOT / package).rglob("*.py")):
        for statement in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(statement, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom):
                imported.add(statement.module.partition(".")[0])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {normalised(re.match(r"[\w-]+", line)[0]) for line in project["dependencies"]}
    # Only `meshmq.testing` imports these two, for users who have them.
    needed = imported - {*sys.stdlib_module_names, *PACKAGES, "pytest", "testcontainers"}
    providers = importlib.metadata.packages_distributions()
    assert {normalised(providers[name][0]) for name in needed} == declared
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "constraints.txt").read_text(), re.M)
    assert declared <= set(map(normalised, pinned))


def normalised(distribution):
    return distribution.lower().replace("_", "-")


async def test_make_says_what_to_do_without_a_recent_python(source):
    outer_make = {"MAKEFLAGS": "", "MAKELEVEL": "0"}
    result = await run("demo", "PYTHON=false", program=["make"], cwd=source, environment=outer_make)
    assert result.status != 0 and "needs Python 3.11 or later" in result.stderr
    assert not (source / ".venv").exists()
