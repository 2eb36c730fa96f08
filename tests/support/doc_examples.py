"""Runs a Python example as a page of the docs prints it."""

import asyncio
import re
import sys

from tests.support.paths import ROOT

DOCS = ROOT / "docs"


async def run_first_example(page: str, usual: str, ours: str) -> asyncio.subprocess.Process:
    program = re.search(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)[1]
    assert usual in program
    return await asyncio.create_subprocess_exec(
        sys.executable, "-u", "-c", program.replace(usual, ours), stdout=asyncio.subprocess.PIPE
    )
