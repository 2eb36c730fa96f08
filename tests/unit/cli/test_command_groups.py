"""`meshmq --help` lists the commands under their subjects."""

import importlib
import pkgutil
import re

import click

import meshmq_node.cli
from meshmq_node.cli.program import COMMAND_GROUPS, COMMANDS, program


def test_help_lists_each_command_under_exactly_one_subject():
    page = program.get_help(click.Context(program, terminal_width=80))
    listed = {
        subject: re.findall(r"^  (\S+) +[A-Z]", rows, re.MULTILINE)
        for subject, rows in re.findall(r"^(\S.*):\n((?:  .+\n)+)", page, re.MULTILINE)
        if subject != "Options"
    }
    assert listed == {subject: list(commands) for subject, commands in COMMAND_GROUPS.items()}
    names = [name for names in listed.values() for name in names]
    assert sorted(names) == sorted(set(names)) == sorted(COMMANDS)
    assert "...\n" not in page.partition("Options:")[2], "a summary is cut short"


def test_no_command_of_the_package_is_missing_from_the_groups():
    reachable = {program}
    for name in COMMANDS:
        command = program.get_command(click.Context(program), name)
        assert command.name == name
        reachable |= {command, *getattr(command, "commands", {}).values()}
    for module in pkgutil.walk_packages(meshmq_node.cli.__path__, "meshmq_node.cli."):
        if not module.name.endswith(".__main__"):  # Importing that would run the program.
            for value in vars(importlib.import_module(module.name)).values():
                assert not isinstance(value, click.Command) or value in reachable, module.name
