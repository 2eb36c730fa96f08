"""Imports point one way, and the cores do no I/O."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"meshmq", "consensus", "mesh", "node"}


def imports_of(path: Path) -> set[str]:
    found = set()
    for statement in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(statement, ast.Import):
            found |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            assert not statement.level, f"{path} has a relative import"
            found |= {f"{statement.module}.{alias.name}" for alias in statement.names}
    return found


def packages_used_by(pattern: str) -> set[str]:
    paths = list(ROOT.glob(pattern))
    assert paths
    return {name.partition(".")[0] for path in paths for name in imports_of(path)}


@pytest.mark.parametrize(
    ("package", "allowed"), [("meshmq", set()), ("consensus", set()), ("mesh", {"meshmq"})]
)
def test_a_package_imports_only_those_below_it(package, allowed):
    assert packages_used_by(f"{package}/**/*.py") & PACKAGES <= {package, *allowed}


def test_protocols_do_not_import_each_other():
    folder = ROOT / "node" / "protocols"
    for path in folder.rglob("*.py"):
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        used = {name.split(".")[2] for name in imports_of(path) if "node.protocols." in name}
        assert used <= {own, "mapping", "sockets", "websocket_frames"}, path


@pytest.mark.parametrize(
    "pattern",
    ["node/broker/**/*.py", "node/forwarding/*.py", "mesh/router.py", "mesh/topology.py"],
)
def test_a_core_has_no_loop_clock_or_randomness(pattern):
    outside = {"asyncio", "datetime", "os", "random", "secrets", "socket", "time", "uuid"}
    assert not packages_used_by(pattern) & outside


def test_only_one_module_knows_the_engine_and_nothing_is_unpickled():
    used = {
        path.relative_to(ROOT).as_posix(): {name.partition(".")[0] for name in imports_of(path)}
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
    }
    assert [path for path in used if "pysyncobj" in used[path]] == ["consensus/engine.py"]
    assert [path for path in used if "pickle" in used[path]] == []


def test_importing_the_client_loads_no_server_code():
    program = "import sys, meshmq; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
    loaded = {name.partition(".")[0] for name in output.split()}
    assert loaded & {*PACKAGES, "aiohttp", "click", "pysyncobj", "structlog"} == {"meshmq"}
