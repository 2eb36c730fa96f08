"""`meshmq export` and `meshmq apply`, which move a site's definitions to and from a file."""

import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import click

from meshmq.errors import MeshMQError, invalid, quoted
from meshmq_node.admin.definitions import file_errors, file_formats, layout
from meshmq_node.admin.definitions.file_errors import FileSyntaxError, KeyPath, LocatedProblem
from meshmq_node.admin.services.request_bodies import BYTES_MAX
from meshmq_node.base import secret_files
from meshmq_node.cli.common import prompts
from meshmq_node.tools import output, target
from meshmq_node.tools.api_client import Api, Document

_PATH = "/api/v1/definitions"
_ANSWER_S_MAX = 600.0  # Each password is hashed, slowly on purpose.
_FORMAT_BY_SUFFIX = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"}
_SIGNS = {"create": "+", "change": "~", "delete": "-"}
_ITEMS_SHOWN_WHOLE = 3

_format_option = click.option(
    "--format",
    "form",
    type=click.Choice(file_formats.FORMATS),
    help="The syntax, if the file's name does not say.",
)


@click.command(
    epilog=output.examples(
        "meshmq export site.yaml",
        "meshmq export --url http://eu1:8080/acme --format toml",
    )
)
@click.argument("file", default="-")
@_format_option
@target.http_url_option
@output.json_option
def export(file: str, form: str | None, url: str, as_json: bool) -> None:
    """Write the site's definitions, or those of the URL's tenant, to FILE or standard output.

    Secrets, messages and whatever is marked local are left out. The default syntax is YAML.
    """
    form = form or _form_of(file) or ("json" if as_json else "yaml")
    document = Api(url).get(_PATH)
    if file == "-" and as_json and form == "json":
        output.say_json(document)
    elif file == "-" and sys.stdout.isatty():
        for line in file_formats.write(document, form).rstrip("\n").split("\n"):
            output.say(line)
    else:
        _write(file, file_formats.write(document, form).encode())
    if file != "-":
        output.say_change({"file": file}, f"Wrote the definitions to {file}.", as_json)


def _write(file: str, content: bytes) -> None:
    """Replace a file atomically, since `apply --prune` would delete what a partial file lacks."""
    path = Path(os.path.realpath(file))
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if file == "-":
            with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
                stream.write(content)
        elif os.path.exists(file) and not os.path.isfile(file):
            Path(file).write_bytes(content)
        else:
            try:
                draft.write_bytes(content)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise output.unwritable(error.strerror, "Check the path, and its disk's room.") from None


@click.command(
    epilog=output.examples(
        "meshmq apply site.yaml --dry-run",
        "meshmq apply site.yaml --prune",
        "meshmq export --url eu1 | meshmq apply - --url us1",
    )
)
@click.argument("file")
@click.option("--dry-run", is_flag=True, help="Only show what would change.")
@click.option("--prune", is_flag=True, help="Also delete what FILE lacks, unless it is local.")
@_format_option
@prompts.yes_option
@target.http_url_option
@output.json_option
def apply(
    file: str, dry_run: bool, prune: bool, form: str | None, yes: bool, url: str, as_json: bool
) -> None:
    """Make the site match FILE, which is YAML, JSON or TOML: all of its changes, or none.

    A secret in it may be {file: PATH} or {env: NAME}. FILE may be - for standard input.
    """
    api, name = Api(url, _ANSWER_S_MAX), "Standard input" if file == "-" else file
    source = _read(file, name, form)

    def send(*, dry_run: bool, discard: int = 0, basis: str | None = None) -> Document:
        query = {"format": "json", "dry_run": dry_run, "prune": prune, "discard": discard}
        query |= {"confirm": True, "basis": basis} if basis else {}
        return api.request("POST", f"{_PATH}?{urlencode(query).lower()}", source.document)

    try:
        _resolve_secrets(source, Path(file).parent)
        discard, basis, warnings = 2**62 if yes else 0, None, []
        while True:
            try:
                answer = send(dry_run=dry_run, discard=discard, basis=basis)
                break
            except MeshMQError as error:
                if error.code not in ("messages-would-be-lost", "consent-needed"):
                    raise
            plan = send(dry_run=True)
            basis = plan.get("basis")
            if yes:
                warnings = plan.get("warnings", [])
            else:
                _ask(plan)
                # The node refuses to destroy more than this, so later arrivals cause a new prompt.
                discard = plan["deleted_messages"]
        if not basis:
            warnings = answer.get("warnings", [])
    except MeshMQError as error:
        if isinstance(problem := error.problem, LocatedProblem):
            raise MeshMQError(
                file_errors.in_file(name, source.line_of(problem.key), problem)
            ) from None
        raise
    for line in () if as_json else _diff(answer):
        output.say(line)
    for warning in warnings:
        output.note(f"Warning: {warning}")
    output.say_change(answer, _summary(answer), as_json)


def _read(file: str, name: str, form: str | None) -> file_formats.Source:
    try:
        with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
            source = file_formats.read(stream.read(BYTES_MAX + 1), form or _form_of(file))
    except OSError as error:
        message = f"{name} cannot be read: {error.strerror}."
        raise invalid("definitions", message, "Correct the path, or its permissions.") from None
    except FileSyntaxError as error:
        raise MeshMQError(file_errors.in_file(name, error.line, error.problem)) from None
    if source.guessed_line:
        output.note(f"{name}, line {source.guessed_line}: not UTF-8, so read as Windows-1252.")
    return source


def _form_of(file: str) -> str | None:
    return _FORMAT_BY_SUFFIX.get(Path(file).suffix.lower())


def _resolve_secrets(source: file_formats.Source, folder: Path) -> None:
    """Read the secrets that a file refers to. A node never does, as that would expose its files."""
    if source.guessed_line:
        layout.refuse_guessed_secrets(source.document)
    for holder, last, key in layout.secrets_in(source.document):
        holder[last] = _resolved(holder[last], key, folder)


def _resolved(value: Any, key: KeyPath, folder: Path) -> object:
    if not layout.is_reference(value):
        if isinstance(value, dict):  # Such as headers, of which each may be a secret.
            return {name: _resolved(each, (*key, name), folder) for name, each in value.items()}
        return value
    ((source, where),) = value.items()
    if not isinstance(where, str) or "\0" in where:
        raise file_errors.invalid_at(
            key, f"Its {source} must be a name.", "Write {file: PATH} or {env: NAME}."
        )
    try:
        if source == "file":
            return secret_files.read(folder / os.path.expanduser(where))
        if secret := os.environ.get(where, "").rstrip("\r\n"):
            return secret
    except ValueError as error:
        raise file_errors.invalid_at(key, str(error)) from None
    raise file_errors.invalid_at(
        key, f"The variable {quoted(where)} is empty, or not set.", "Set it."
    )


def _ask(plan: Document) -> None:
    for line in _diff(plan) if os.isatty(0) else ():
        output.note(line)
    if warnings := plan.get("warnings"):
        prompts.confirm_warnings(" ".join(warnings))
    if count := plan["deleted_messages"]:
        prompts.confirm(f"This would destroy {output.counted(count, 'message')}", "Go ahead?")


def _diff(answer: Document) -> list[str]:
    lines = []
    for change in answer["changes"]:
        words = [_SIGNS[change["action"]], change["kind"]]
        words += [quoted(change["name"])] if change["name"] else []
        if change["tenant"] not in (None, "default") and change["kind"] != "tenant":
            words.append(f"of tenant {quoted(change['tenant'])}")
        if change["deleted_messages"]:
            words.append(f"with {output.counted(change['deleted_messages'], 'message')}")
        lines.append(" ".join(words))
        lines += (f"    {key}: {_values(each)}" for key, each in change["settings"].items())
    return lines


def _values(change: Document) -> str:
    old, new = change.get("from"), change["to"]
    if isinstance(old, list) and isinstance(new, list) and len(old + new) > 2 * _ITEMS_SHOWN_WHOLE:
        before, after = dict.fromkeys(map(_shown, old)), dict.fromkeys(map(_shown, new))
        gone = [f"-{each}" for each in before if each not in after]
        return " ".join(gone + [f"+{each}" for each in after if each not in before]) or "reordered"
    return f"{_shown(old)} -> {_shown(new)}" if "from" in change else _shown(new)


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _summary(answer: Document) -> str:
    if not answer["changes"]:
        return "Nothing to change."
    summary = output.counted(len(answer["changes"]), "change")
    if answer["deleted_messages"]:
        summary += f", destroying {output.counted(answer['deleted_messages'], 'message')}"
    return (
        f"Would make {summary}. Nothing was changed." if answer["dry_run"] else f"Made {summary}."
    )
