"""No modules import each other in a cycle. `make lint` checks the order of the layers."""

import ast
from graphlib import TopologicalSorter

from tests.support.paths import ROOT

PACKAGES = [
    ROOT / "meshmq",
    *(ROOT / top / f"meshmq_{top}" for top in ("consensus", "mesh", "node")),
]
FILE_BY_MODULE = {
    ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for package in PACKAGES
    for file in package.rglob("*.py")
}


def imported_by(file):
    """Imports inside functions count, and so do those under TYPE_CHECKING."""
    for statement in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                submodule = f"{statement.module}.{alias.name}"
                yield submodule if submodule in FILE_BY_MODULE else statement.module


def test_the_modules_can_be_put_in_an_order_in_which_each_imports_only_earlier_ones():
    graph = {module: set(imported_by(file)) for module, file in FILE_BY_MODULE.items()}
    order = list(TopologicalSorter(graph).static_order())  # Its error names a cycle.
    assert order.index("meshmq_consensus.log") < order.index("meshmq_node.core.node")
