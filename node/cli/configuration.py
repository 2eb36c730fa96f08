"""Merges a node's flags, variables and file, in that order of rank, into checked settings."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from meshmq.addresses import is_loopback
from meshmq.errors import invalid, nearest, quoted
from node.cli import config_file, values
from node.settings import Settings


@dataclass(frozen=True, slots=True)
class Option:
    key: str
    read: Callable[[str], object]
    metavar: str = ""
    help: str = ""
    is_list: bool = False
    is_secret: bool = False  # It has no flag, since any user can read a command line.

    @property
    def field(self) -> str:
        return self.key.replace("-", "_") + ("s" if self.is_list else "")

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.key, f"{self.key}s") if self.is_list else (self.key,)


OPTIONS = (
    Option("site", values.name, "NAME", "The site. [default: as stored, or 'default']"),
    Option("name", values.name, "NAME", "This node's name. [default: as stored, or random]"),
    Option("host", values.host, "HOST", "The address to listen on. [default: 127.0.0.1]"),
    Option("data", values.folder, "FOLDER", "Where data is kept. [default: ./meshmq-data]"),
    Option(
        "peer",
        values.address,
        "HOST[:PORT]",
        "A founding node of the site, this one included, or a running node to join. Repeat it. "
        "[default port: 5551]",
        is_list=True,
    ),
    Option(
        "link",
        values.address,
        "HOST[:PORT],...",
        "Nodes of one other site. Repeat it for more sites. [default port: 5551]",
        is_list=True,
    ),
    Option(
        "advertise",
        values.address,
        "HOST[:PORT]",
        "Where peers reach this node. [default: --host and --peer-port]",
    ),
    Option("port", values.port, "PORT", "For native clients. [default: 5550]"),
    Option("peer-port", values.port, "PORT", "For peers and links. [default: 5551]"),
    Option("http-port", values.port, "PORT", "For HTTP. [default: 8080]"),
    Option("mqtt-port", values.port, "PORT", "For MQTT 3.1.1 and 5. [default: 1883]"),
    Option("amqp-port", values.port, "PORT", "For AMQP 1.0. [default: 5672]"),
    Option(
        "max-body-bytes",
        values.body_size,
        "SIZE",
        "The largest body to accept, at most 30MB. [default: 10MB]",
    ),
    Option(
        "heartbeat-timeout",
        values.heartbeat_timeout,
        "SECONDS",
        "How long a client may be silent before its consumers are replaced, from 1 to 3600. "
        "[default: 10]",
    ),
    Option(
        "log-level", values.log_level, "LEVEL", "debug, info, warning or error. [default: info]"
    ),
    Option("secret", values.secret, is_secret=True),
    Option("link-secret", values.secret, is_secret=True),
    Option("admin-password", values.secret, is_secret=True),
)
_OPTION_BY_SPELLING = {spelling: option for option in OPTIONS for spelling in option.spellings}

# For a service or container named meshmq, Kubernetes and Docker set MESHMQ_PORT=tcp://...,
# and Docker also MESHMQ_NAME=/web/meshmq.
_INJECTED = re.compile(r"MESHMQ_(\w*PORT=(tcp|udp|sctp)://.*|NAME=/.+/.+)")


@dataclass(frozen=True, slots=True)
class Configuration:
    settings: Settings
    log_level: str
    misspelt: dict[str, str]  # Variables that mean nothing, each with the one that it resembles.


@dataclass(frozen=True, slots=True)
class _Given:
    source: str  # As the operator wrote it, to start a sentence about it.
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
    given = _from_file(Path(paths[-1])) if paths[-1] else {}
    for spelling, option in reversed(_OPTION_BY_SPELLING.items()):
        if (name := _variable(spelling)) in variables:
            given[option] = _Given(name, [variables[name]])
    given |= {
        each: _Given(f"--{each.key}", flags[each.key]) for each in OPTIONS if flags.get(each.key)
    }
    fields = {option.field: _read(option, each, option.read) for option, each in given.items()}
    _check_ports(fields, {option.field: each.source for option, each in given.items()})
    if "advertise" in fields:
        option = _OPTION_BY_SPELLING["advertise"]
        read = partial(values.address, default_port=fields.get("peer_port", Settings().peer_port))
        fields["advertise"] = _read(option, given[option], read)
    log_level = fields.pop("log_level", "info")
    settings = Settings(**fields)
    _check_lock(settings)
    return Configuration(settings, log_level, _misspelt(variables))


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
            shown = "used" if option.is_secret else quoted(text)
            raise invalid("setting", f"{given.source} cannot be {shown}.", str(error)) from None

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


def _check_lock(settings: Settings) -> None:
    needed = {"MESHMQ_SECRET": settings.secret, "MESHMQ_ADMIN_PASSWORD": settings.admin_password}
    missing = [name for name, value in needed.items() if not value.strip()]
    if missing and not is_loopback(settings.host):
        raise invalid(
            "setting",
            f"Other machines can reach {settings.host}, so the node needs credentials.",
            f"Set {' and '.join(missing)}, or listen on --host 127.0.0.1.",
        )


def _misspelt(variables: Mapping[str, str]) -> dict[str, str]:
    """Only near misses count, since other programs may share the prefix."""
    known = [*_OPTION_BY_SPELLING, "config", "url"]
    return {
        name: _variable(close[0])
        for name in sorted(variables.keys() - map(_variable, known))
        if (close := get_close_matches(name[7:].lower().replace("_", "-"), known, 1, 0.8))
    }
