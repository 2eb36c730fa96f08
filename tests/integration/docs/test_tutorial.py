"""The tutorial's commands work as they are printed, and print what the page shows."""

import re
import shutil
from pathlib import Path

import click
import pytest

from tests.support.command_line import run
from tests.support.walkthrough import DOCS, Reader, pattern_for, sections_of, steps_of


async def test_the_tutorial_from_the_first_node_to_the_end(tmp_path):
    sections = sections_of("tutorial.md")
    del sections["Install"]  # The next test runs it.
    async with Reader(tmp_path) as reader:
        await reader.follow("".join(sections.values()))
        assert reader.busy_terminals == []


@pytest.mark.pure
@pytest.mark.system  # On Debian, `python3 -m venv` needs the package python3-venv.
async def test_the_install_step(tmp_path):
    """Nothing is downloaded or compiled: pip borrows the dependencies of this environment."""
    clone = tmp_path / "clone"
    generated = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
    shutil.copytree(DOCS.parent, clone, ignore=generated)
    offline = {
        "HOME": str(tmp_path),
        "CC": str(tmp_path / "no-compiler"),
        "PYTHONPATH": str(Path(click.__file__).parents[1]),
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_IGNORE_INSTALLED": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this variable backwards: 0 means no isolation.
    }
    *commands, shown = steps_of(sections_of("tutorial.md")["Install"])
    script = "".join(step.text for step in commands) + "command -v meshmq >&2"
    ended = await run("-ec", script, program=["bash"], cwd=clone, environment=offline)
    assert re.fullmatch(pattern_for(shown.text), ended.text)
    assert ended.stderr.endswith(f"{tmp_path}/meshmq-tutorial/venv/bin/meshmq\n")


@pytest.mark.parametrize(
    ("printed", "matches"),
    [
        ("log\nAccepted 0123456789abcdef-7-0, for   1 queue. 1m2s\n", True),
        ("Accepted 0123456789abcdef-7-0, for 2 queue. 3s\n", False),
        ("Accepted nothing, for 1 queue. 3s\n", False),
        ("Accepted 0123456789abcdef-7-0, for 1 queue. 3s\nWarning.\n", False),
        ("", False),
    ],
)
def test_only_ids_times_spacing_and_what_is_left_out_may_differ(printed, matches):
    shown = "...\nAccepted f52d8f88da8e5693-9-0, for 1 queue. 4s\n"
    assert bool(re.fullmatch(pattern_for(shown), printed)) == matches


async def test_a_line_whose_end_comes_late_does_not_spoil_the_next_block(tmp_path):
    script = "printf Listening.; until [ -e go ]; do sleep 0.01; done; echo; echo Got it.; read"
    blocks = [
        f"In terminal 3:\n```sh\n{script}\n```\n```text\nListening.\n```",
        "In terminal 2:\n```sh\ntouch go\n```",
        "In terminal 3:\n```text\nGot it.\n```\nPress Enter in terminal 3.",
    ]
    async with Reader(tmp_path) as reader:
        await reader.follow("\n".join(blocks))
