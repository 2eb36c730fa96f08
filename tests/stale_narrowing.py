"""Finds compiled code that may trust a narrowed type after it has gone stale. `make lint` runs it.

After `if self.x is None`, mypy takes `self.x` for None even past a call that sets it. Plain Python
does not care, but mypyc checks that type at the next read and raises TypeError, and it may turn
code that mypy thinks unreachable into a RuntimeError. Neither kind of code has a use unless mypy is
wrong, so both are refused. To mend one, make the second test in a method of its own.
"""

import ast
import os
import sys

from mypy import build
from mypy.main import process_options
from mypy.nodes import IndexExpr, MemberExpr
from mypy.server.subexpr import get_subexpressions
from mypy.types import NoneType, get_proper_type

from tests.support.paths import ROOT

ADVICE = "error: mypy takes this for None, so compiled code fails if a call has set it"


def hot_modules():
    """Importing setup.py would run a build, so its list is read from the source."""
    (listed,) = (
        each.value
        for each in ast.parse((ROOT / "setup.py").read_bytes()).body
        if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == "HOT_MODULES"
    )
    return ast.literal_eval(listed)


def findings(paths):
    flags = ["--follow-imports=silent", "--warn-unreachable", f"--cache-dir={os.devnull}"]
    sources, options = process_options([*flags, *paths])
    options.export_types = options.preserve_asts = True
    result = build.build(sources, options)
    yield from result.errors
    for source in sources:
        for each in get_subexpressions(result.files[source.module]):
            is_none = isinstance(get_proper_type(result.types.get(each)), NoneType)
            if is_none and isinstance(each, MemberExpr | IndexExpr):
                yield f"{source.path}:{each.line}: {ADVICE}"


if __name__ == "__main__":
    sys.exit("\n".join(findings(hot_modules())) or None)
