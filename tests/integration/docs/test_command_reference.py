"""docs/commands.md is what the program's commands generate, wherever the generator runs."""

import re
import runpy
import shutil
import sys

import click

from meshmq_node.cli.program import program
from tests.support.command_line import run
from tests.support.walkthrough import DOCS

GENERATOR = DOCS / "generate_commands.py"


def test_the_page_is_up_to_date():
    generated = runpy.run_path(str(GENERATOR))["render"]()
    assert (DOCS / "commands.md").read_text("utf-8") == generated, (
        "docs/commands.md is stale. Renew it with `make docs`, and commit it."
    )


async def test_the_page_does_not_depend_on_the_terminal_the_variables_or_the_folder(tmp_path):
    unusual = {
        "COLUMNS": "40",
        "HOME": str(tmp_path),
        "LC_ALL": "C",
        "TZ": "Asia/Tokyo",
        "MESHMQ_URL": "meshmq://127.0.0.9",
        "MESHMQ_DATA": str(tmp_path),
    }
    copy = shutil.copy(GENERATOR, tmp_path)  # The generator writes the page beside itself.
    ended = await run(copy, program=[sys.executable], cwd=tmp_path, environment=unusual)
    assert ended.status == 0, ended.stderr
    generated = runpy.run_path(str(GENERATOR))["render"]()
    assert (tmp_path / "commands.md").read_bytes() == generated.encode()


def every_command(group, path):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield f"{path} {name}", command
        if isinstance(command, click.Group):
            yield from every_command(command, f"{path} {name}")


def test_each_command_has_a_section_with_all_of_its_options():
    page = runpy.run_path(str(GENERATOR))["render"]()
    sections = dict(re.findall(r"^###+ (meshmq [^\n]+)\n(.*?)(?=^##|\Z)", page, re.M | re.S))
    commands = dict(every_command(program, "meshmq"))
    assert list(sections) == list(commands)
    for path, command in commands.items():
        described = re.findall(r"^\| `[^`]+`|^\[Shared options\].*", sections[path], re.M)
        flags = {
            flag
            for option in command.params
            if isinstance(option, click.Option)
            for flag in (*option.opts, *option.secondary_opts)
        }
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(described))) == flags, path
