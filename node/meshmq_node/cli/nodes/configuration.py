"""Merges and checks a node's settings. A flag overrides a variable, which overrides the file."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from meshmq import tls
from meshmq.addresses import is_loopback
from meshmq.errors import invalid, nearest, quoted
from meshmq_node.base import pasted_text, secret_files
from meshmq_node.base.proxies import read_proxy
from meshmq_node.base.settings import Settings
from meshmq_node.cli.common import value_parsers
from meshmq_node.cli.nodes import config_file
from meshmq_node.cli.nodes.node_options import FILE_BY_SECRET, OPTIONS, Option

_OPTION_BY_SPELLING = {spelling: option for option in OPTIONS for spelling in option.spellings}

# For a service or container named meshmq, Kubernetes and Docker set MESHMQ_PORT=tcp://...,
# and Docker also MESHMQ_NAME=/web/meshmq.
_INJECTED = re.compile(r"MESHMQ_(\w*PORT=(tcp|udp|sctp)://.*|NAME=/.+/.+)")


@dataclass(frozen=True, slots=True)
class Configuration:
    settings: Settings
    log_level: str
    misspelt: dict[str, str]  # Unknown variables, each with the known one that it resembles.


@dataclass(frozen=True, slots=True)
class _Given:
    source: str  # The flag, variable or key, worded as the start of an error's sentence.
    texts: Sequence[str]
    folder: Path = Path()  # What a relative path is relative to.


def load(flags: Mapping[str, Sequence[str]], environment: Mapping[str, str]) -> Configuration:
    """`flags` has each flag's values by its key. Raises InvalidInput."""
    variables = {
        name: text
        for name, text in environment.items()
        if name.startswith("MESHMQ_") and text.strip() and not _INJECTED.fullmatch(f"{name}={text}")
    }
    paths = flags.get("config") or [variables.get("MESHMQ_CONFIG", "").strip()]
    in_variables = {
        option: _Given(name, [variables[name]])
        for spelling, option in reversed(_OPTION_BY_SPELLING.items())
        if (name := _variable(spelling)) in variables
    }
    in_flags = {
        each: _Given(f"--{each.key}", flags[each.key]) for each in OPTIONS if flags.get(each.key)
    }
    given = _merged(_from_file(Path(paths[-1])) if paths[-1] else {}, in_variables, in_flags)
    fields = {option.field: _read(option, each, option.read) for option, each in given.items()}
    _check_ports(fields, {option.field: each.source for option, each in given.items()})
    if "advertise" in fields:
        option = _OPTION_BY_SPELLING["advertise"]
        read = partial(
            value_parsers.address, default_port=fields.get("peer_port", Settings().peer_port)
        )
        fields["advertise"] = _read(option, given[option], read)
    _read_secret_files(fields, given)
    log_level = fields.pop("log_level", "info")
    settings = Settings(**fields)
    if settings.standby and not settings.peers:
        message = "A standby joins a running site, so --standby needs --peer."
        raise invalid("setting", message, "Add --peer for each of the site's primary nodes.")
    _check_credentials(settings)
    _check_tls(settings)
    if settings.jwks_ca is not None:
        tls.client_context(tls.Files(str(settings.jwks_ca)))
    return Configuration(settings, log_level, _misspelt(variables))


def _merged(*ranks: dict[Option, _Given]) -> dict[Option, _Given]:
    """Later sources override earlier ones. A secret and its file count as a single setting."""
    merged: dict[Option, _Given] = {}
    for rank in ranks:
        for secret, file in FILE_BY_SECRET.items():
            if secret in rank and file in rank:
                message = f"{rank[secret].source} is set, and so is its file."
                raise invalid("setting", message, "Keep one of them.")
            if secret in rank or file in rank:
                merged = {key: each for key, each in merged.items() if key not in (secret, file)}
        merged |= rank
    return merged


def _read_secret_files(fields: dict[str, Any], given: Mapping[Option, _Given]) -> None:
    files = fields["secret_files"] = {}
    option = _OPTION_BY_SPELLING["link-secret-for"]
    try:
        if option in given:
            pairs = ((site, given[option].folder / path) for site, path in fields[option.field])
            fields[option.field] = tuple(pairs)
            fields["secrets_by_site"] = secret_files.read_by_site(fields[option.field])
        for secret, option in FILE_BY_SECRET.items():
            if option in given:
                path = files[secret.field] = fields.pop(option.field)
                is_old = secret.key.startswith("old-")
                fields[secret.field] = secret_files.read(path, is_optional=is_old)
    except ValueError as error:
        raise invalid("setting", f"{given[option].source} cannot be used.", str(error)) from None


def _variable(key: str) -> str:
    return f"MESHMQ_{key.upper().replace('-', '_')}"


def _from_file(path: Path) -> dict[Option, _Given]:
    given: dict[Option, _Given] = {}
    for key, value in config_file.read(path).items():
        source = f"The key {quoted(key)} in {path}"
        option = _OPTION_BY_SPELLING.get(key.replace("_", "-"))
        if isinstance(value, dict):
            remedy = "Remove its heading: every setting is a key at the top of the file."
            raise invalid("setting", f"{source} is a table.", remedy)
        if option is None:
            known = nearest(key.replace("_", "-"), _OPTION_BY_SPELLING)
            known = known.replace("-", "_") if "_" in key else known
            raise invalid("setting", f"{source} is unknown.", f"Did you mean {known!r}?")
        if option in given:
            raise invalid("setting", f"{source} repeats an earlier key.", "Keep one of them.")
        given[option] = _Given(source, _texts_of(option, value, source), path.parent)
    return given


def _texts_of(option: Option, value: object, source: str) -> list[str]:
    if option.is_switch and isinstance(value, bool):
        return [str(value)]
    if option.is_list and isinstance(value, list):
        # A list of links may hold a list for each site.
        groups = [each if isinstance(each, list) else [each] for each in value]
        items = [item for group in groups for item in group]
    else:
        items = [value]
    takes_numbers = not (option.is_secret or option.is_list)
    if not all(type(item) in ((str, int, float) if takes_numbers else (str,)) for item in items):
        shape = "text in quotes, or a list of such" if option.is_list else "text in quotes"
        remedy = f"Write {'one number, or ' if takes_numbers else ''}{shape}."
        raise invalid("setting", f"{source} has the wrong kind of value.", remedy)
    return list(map(str, items))


def _read(option: Option, given: _Given, read: Callable[[str], object]) -> Any:
    def checked(text: str) -> object:
        try:
            return read(text if option.is_secret else text.strip())
        except ValueError as error:
            has_password = option.is_secret or option.read is read_proxy
            shown = "used" if has_password else quoted(text)
            remedy = f"{pasted_text.remedy_for(text)} {error}".strip()
            raise invalid("setting", f"{given.source} cannot be {shown}.", remedy) from None

    if option.is_list:
        parts = [part.strip() for text in given.texts for part in text.split(",")]
        return tuple(dict.fromkeys(checked(part) for part in parts if part))
    value = checked(given.texts[-1])
    return given.folder / value if isinstance(value, Path) else value


def _check_ports(fields: Mapping[str, Any], sources: Mapping[str, str]) -> None:
    defaults = Settings()
    ports = {each.field: getattr(defaults, each.field) for each in OPTIONS if "port" in each.key}
    ports |= {field: value for field, value in fields.items() if field.endswith("port")}
    users: dict[int, str] = {}
    for field, port in ports.items():
        source = sources.get(field, f"The default of --{field.replace('_', '-')}")
        if port in users:
            message = f"{users[port]} and {source.replace('The ', 'the ', 1)} are both {port}."
            raise invalid("setting", message, "Give each its own port.")
        users[port] = source


def _check_credentials(settings: Settings) -> None:
    needed = {"MESHMQ_SECRET": settings.secret, "MESHMQ_ADMIN_PASSWORD": settings.admin_password}
    missing = [name for name, value in needed.items() if not value.strip()]
    if missing and not is_loopback(settings.host):
        raise invalid(
            "setting",
            f"Other machines can reach {settings.host}, so the node needs credentials.",
            f"Set {' and '.join(missing)}, or listen on --host 127.0.0.1.",
        )


def _check_tls(settings: Settings) -> None:
    certificate = settings.tls_peer_cert or settings.tls_cert
    for flag, is_set, needed, has_it in (
        ("--tls-key", settings.tls_key, "--tls-cert", settings.tls_cert),
        ("--tls-client-ca", settings.tls_client_ca, "--tls-cert", settings.tls_cert),
        ("--tls-peer-key", settings.tls_peer_key, "--tls-peer-cert", settings.tls_peer_cert),
        ("--tls-peer-cert", settings.tls_peer_cert, "--tls-ca", settings.tls_ca),
        ("--tls-ca", settings.tls_ca, "--tls-cert", certificate),
    ):
        if is_set and not has_it:
            remedy = "Set that too. `meshmq certs` makes the files."
            raise invalid("setting", f"{flag} has no effect without {needed}.", remedy)
    # This check only reports the fault early. Each connection's real address is checked as well.
    others = [each for each in (*settings.peers, *settings.links) if each != settings.address]
    far = [each for each in others if not is_loopback(each.host)]
    is_settled = settings.tls_ca or settings.allow_plain_links or is_loopback(settings.host)
    if far and not is_settled:
        raise invalid(
            "setting",
            f"The connection to {far[0]} would cross the network without TLS.",
            "Set --tls-cert, --tls-key and --tls-ca (see `meshmq certs`), "
            "or on a network that you trust, --allow-plain-links.",
        )


def _misspelt(variables: Mapping[str, str]) -> dict[str, str]:
    """Only near misses count, since other programs may share the prefix."""
    known = [*_OPTION_BY_SPELLING, "config", "url", "client-cert", "client-key"]
    return {
        name: _variable(close)
        for name in sorted(variables.keys() - map(_variable, known))
        if (close := nearest(name[7:].replace("_", "-"), known, 0.8))
    }
