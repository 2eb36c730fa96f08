"""Writes docs/commands.md, the reference of the command line, from the program's own commands.

Run `make docs` after you change a command, an option or a help text. A test fails until you do.

The page is built from click's objects and not from the text of `--help`, because click wraps that
text to the terminal's width.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path, PurePath

import click

from meshmq_node.cli.program import COMMAND_GROUPS, program

PAGE = Path(__file__).with_name("commands.md")

_INTRODUCTION = """\
<!-- Written by generate_commands.py. To change it, edit the help texts and run `make docs`. -->

# Command reference

Every command of `meshmq`, with its arguments and options, as `--help` gives them.
[The command line](command-line.md) explains URLs, output, exit statuses and how to write values.
"""
_DEFAULT_IN_HELP = re.compile(r"\s*\[(?:default:?|new queue:) (.*?)\]")
# Words that Markdown would take for emphasis, a link or HTML, and names that read better as code.
_CODE_WORD = re.compile(
    r"""`[^`]*`
    | "[^"]*[$'][^"]*"            # A quoted example, such as "country = 'uk'".
    | '\{.*?\}'                   # A quoted JSON example.
    | \$\{\.\.\.\}
    | (?<![^\s(])--[a-z][a-z-]*
    | \bMESHMQ_\w+
    | (?<!\S)\S*(?:[*<>\[\]]|://|\?\w+=)\S*?(?=[.,]?(?:\s|$))
    """,
    re.VERBOSE,
)


def render() -> str:
    """Return the text of the page."""
    root = click.Context(program, info_name="meshmq")
    subjects = {
        subject: [_context_of(name, root) for name in commands]
        for subject, commands in COMMAND_GROUPS.items()
    }
    shared: dict[str, str] = {}
    sections = []
    for subject, commands in subjects.items():
        sections.append(f"## {subject}")
        for command in commands:
            sections.extend(_describe(command, shared))
    contents = [
        _row(subject, ", ".join(_link(command) for command in commands))
        for subject, commands in subjects.items()
    ]
    blocks = [
        _INTRODUCTION.rstrip(),
        _table(["Subject", "Commands"], contents),
        "## Shared options",
        "Every command takes `-h` or `--help`, and says below which of these it also takes.",
        _table(["Option", "Meaning", "Default", "Variable"], list(shared.values())),
        "`meshmq` itself takes:",
        _options_table(root, program.params),
        *sections,
    ]
    return "\n\n".join(blocks) + "\n"


def _context_of(name: str, parent: click.Context) -> click.Context:
    group = parent.command
    command = group.get_command(parent, name) if isinstance(group, click.Group) else None
    if command is None:
        raise LookupError(f"{parent.command_path} has no command {name!r}")
    return click.Context(command, parent, info_name=name)


def _describe(context: click.Context, shared: dict[str, str]) -> Iterator[str]:
    """Yield the blocks about a command and its subcommands, and add its shared options' rows."""
    command = context.command
    yield f"{'#' * (len(context.command_path.split()) + 1)} {context.command_path}"
    yield _code_block(" ".join([context.command_path, *command.collect_usage_pieces(context)]))
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        yield _wrapped(_markdown(paragraph))

    own, labels = [], []
    for parameter in command.params:
        if label := _shared_label(parameter):
            row = _row(label, *_option_cells(parameter, context)[1:])
            if shared.setdefault(label, row) != row:
                raise ValueError(f"{context.command_path} has its own kind of {label}")
            labels.append(label)
        elif isinstance(parameter, click.Option):
            own.append(parameter)
        elif default := _default_of(parameter):
            yield f"`{parameter.human_readable_name}` is `{default}` by default."
    if own:
        yield _options_table(context, own)
    if labels:
        yield f"[Shared options](#shared-options): {', '.join(labels)}."
    if command.epilog:
        examples = command.epilog.partition("Examples:\n")[2]
        yield _code_block(textwrap.dedent(examples), "sh")

    if isinstance(command, click.Group):
        subcommands = [_context_of(name, context) for name in command.list_commands(context)]
        yield f"Subcommands: {', '.join(map(_link, subcommands))}."
        for subcommand in subcommands:
            yield from _describe(subcommand, shared)


def _shared_label(parameter: click.Parameter) -> str:
    """Return the name of an option that most commands take, or "" for any other parameter."""
    if parameter.opts == ["--json"]:
        return "`--json`"
    if parameter.envvar == "MESHMQ_URL":
        protocol = "HTTP" if str(parameter.default).startswith("http") else "native"
        return f"`--url` ({protocol})"
    return ""


def _options_table(context: click.Context, options: list[click.Parameter]) -> str:
    """Leave out each column that is empty for all of these options."""
    headings = ["Option", "Meaning", "Default", "Variable"]
    rows = [_option_cells(option, context) for option in options]
    used = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    return _table(
        [headings[column] for column in used],
        [_row(*(row[column] for column in used)) for row in rows],
    )


def _option_cells(option: click.Parameter, context: click.Context) -> list[str]:
    """Return an option's flags, meaning, default and variable."""
    record = option.get_help_record(context)
    if record is None or not isinstance(option, click.Option):
        raise ValueError(f"{context.command_path} hides its option {option.name}")
    extra = option.get_help_extra(context)
    stated_default = _DEFAULT_IN_HELP.search(option.help or "")
    meaning = _markdown(_DEFAULT_IN_HELP.sub("", option.help or ""))
    if "range" in extra:
        meaning += f" Range: `{extra['range']}`."
    if option.required:
        meaning += " Required."
    variable = option.envvar
    if context.info_name == "serve":  # It reads its variables itself, so click knows of none.
        variable = f"MESHMQ_{str(option.name).upper()}"
    return [
        f"`{record[0]}`",
        meaning.strip(),
        _markdown(stated_default[1] if stated_default else _default_of(option)),
        f"`{variable}`" if variable and option.opts != ["--json"] else "",
    ]


def _default_of(parameter: click.Parameter) -> str:
    default = parameter.to_info_dict()["default"]
    if default is None or default is False or default == "":
        return ""
    return default.as_posix() if isinstance(default, PurePath) else str(default)


def _markdown(text: str) -> str:
    one_line = " ".join(text.replace("\b", "").split())
    return _CODE_WORD.sub(lambda word: f"`{word[0].strip('`')}`", one_line)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _link(context: click.Context) -> str:
    return f"[`{context.info_name}`](#{context.command_path.replace(' ', '-')})"


def _code_block(text: str, language: str = "") -> str:
    return f"```{language}\n{text}\n```"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _table(headings: list[str], rows: list[str]) -> str:
    return "\n".join([_row(*headings), "|---" * len(headings) + "|", *rows])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
