"""Reads the files of `meshmq apply`, with their secrets, and joins them into one document."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from meshmq.errors import MeshMQError, Problem, invalid, quoted
from meshmq_node.admin.definitions import file_errors, file_formats, layout
from meshmq_node.admin.definitions.file_errors import FileSyntaxError, KeyPath, LocatedProblem
from meshmq_node.admin.definitions.layout import SITE, TENANTS
from meshmq_node.admin.services.request_bodies import BYTES_MAX
from meshmq_node.base import secret_files
from meshmq_node.tools import output

_FORMAT_BY_SUFFIX = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"}


class File(NamedTuple):
    name: str
    source: file_formats.Source

    def locate(self, key: KeyPath, problem: Problem) -> Problem:
        return file_errors.in_file(self.name, self.source.line_of(key), problem)


class Joined:
    """Several files as one document, for a URL with this tenant. Raises MeshMQError.

    A site must be given all of them at once, or pruning by one would delete what another names.
    """

    def __init__(self, files: list[File], own_tenant: str) -> None:
        self.document: dict[str, Any] = {}
        self._files = files
        # For each section and object of the document: the first file with it, and its key there.
        self._origins: dict[KeyPath, tuple[File, KeyPath]] = {}
        if has_tenants := any(TENANTS in file.source.document for file in files):
            self.document[TENANTS] = {}
        for file in files:
            for tenant, part in layout.parts(file.source.document, own_tenant).items():
                above = (TENANTS, tenant) if has_tenants and tenant != SITE else ()
                self._add_part(file, tenant, part, above)
        if (size := len(json.dumps(self.document))) > BYTES_MAX:
            message = (
                f"The definitions take {size:,} bytes as JSON, and the limit is {BYTES_MAX:,}. "
                "Nothing was changed."
            )
            raise invalid("definitions", message, "Apply them in parts, with no --prune.")

    def _add_part(self, file: File, tenant: str, part: layout.Part, above: KeyPath) -> None:
        sections = self.document
        if above:
            sections = self.document[TENANTS].setdefault(tenant, {})
            self._origins.setdefault(above, (file, part.key))
        for kind in layout.kinds_of(tenant):
            holder = sections
            if kind.key in part.sections and not kind.is_single:
                # An empty section is kept too, since it may ask for pruning.
                holder = sections.setdefault(kind.key, {})
                self._origins.setdefault((*above, kind.key), (file, (*part.key, kind.key)))
            for entry in layout.entries(tenant, part, kind):
                key = *above, *entry.key[len(part.key) :]
                if kind.is_list:  # Several files may add to one list.
                    items = holder.setdefault(entry.name, [])
                    self._origins[*key[:-1], str(len(items))] = file, entry.key
                    items.append(entry.settings)
                    continue
                first, first_key = self._origins.setdefault(key, (file, entry.key))
                if holder.setdefault(key[-1], entry.settings) != entry.settings:
                    place = file_errors.place_of(first.name, first.source.line_of(first_key))
                    message = f"It is also in {place}, with other settings."
                    error = file_errors.invalid_at(entry.key, message, "Keep it in one file.")
                    raise MeshMQError(file.locate(entry.key, error.problem))

    def locate(self, problem: Problem) -> Problem:
        """Add the file and the line to a site's refusal, if that names a key of the document."""
        if not isinstance(problem, LocatedProblem):
            return problem
        for depth in range(len(problem.key), 0, -1):
            if (origin := self._origins.get(problem.key[:depth])) is not None:
                file, key = origin
                return file.locate((*key, *problem.key[depth:]), problem)
        return file_errors.in_file(", ".join(file.name for file in self._files), None, problem)


def form_of(path: str) -> str | None:
    return _FORMAT_BY_SUFFIX.get(Path(path).suffix.lower())


def read(path: str, form: str | None) -> File:
    """Read a file or, for "-", standard input. Raises MeshMQError."""
    name = "Standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as stream:
            source = file_formats.read(stream.read(BYTES_MAX + 1), form or form_of(path))
    except OSError as error:
        message = f"{name} cannot be read: {error.strerror}."
        raise invalid("definitions", message, "Correct the path, or its permissions.") from None
    except FileSyntaxError as error:
        raise MeshMQError(file_errors.in_file(name, error.line, error.problem)) from None
    if source.guessed_line:
        output.note(f"{name}, line {source.guessed_line}: not UTF-8, so read as Windows-1252.")
    file = File(name, source)
    try:
        _resolve_secrets(source, Path(path).parent)
    except MeshMQError as error:
        if isinstance(problem := error.problem, LocatedProblem):
            raise MeshMQError(file.locate(problem.key, problem)) from None
        raise
    return file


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
