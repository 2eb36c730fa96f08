"""Parses the values of a node's settings. Each parser raises ValueError, saying what to write."""

import ipaddress
import re
from pathlib import Path

from meshmq.addresses import Address, parse_address
from meshmq.envelope import BODY_BYTES_CEILING
from meshmq.errors import InvalidInput
from meshmq.topics import check_name
from meshmq.units import parse_size
from meshmq_mesh import handshake
from meshmq_node.base.memory import BUDGET_BYTES_MIN

LOG_LEVELS = ("debug", "info", "warning", "error")


def name(text: str) -> str:
    try:
        check_name(text, "node")
    except InvalidInput as error:
        raise ValueError(error.problem.remedy) from None
    return text


def host(text: str) -> str:
    try:
        found = parse_address(text, 1)
    except InvalidInput:
        raise ValueError("Give one IP address or host name, such as 127.0.0.1.") from None
    if found.host != text.strip("[]"):
        raise ValueError("Give the host alone, and the ports with --port and its like.")
    return found.host


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65_536:
        raise ValueError("Use a whole number from 1 to 65535.")
    return int(text)


def log_index(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("Use the number of the entry that the node named when it stopped.")
    return int(text)


def address(text: str, default_port: int = handshake.PORT) -> Address:
    try:
        found = parse_address(text, default_port)
    except InvalidInput as error:
        raise ValueError(error.problem.remedy) from None
    if _is_wildcard(found.host):
        raise ValueError("Give an address at which other nodes can reach the node.")
    return found


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def folder(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("Give the path of a folder.")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError("That home folder is unknown. Write the path in full.") from None


def file(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("Give the path of a file.")
    return folder(text)


def site_and_file(text: str) -> tuple[str, Path]:
    site, equals, path = text.partition("=")
    if not equals:
        raise ValueError("Write it as SITE=FILE, such as us=/run/secrets/us.")
    return name(site.strip()), file(path.strip())


def switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("Use true or false.")
    return text.lower() in ("true", "yes", "on", "1")


def body_size(text: str) -> int:
    if (count := parse_size(text)) > BODY_BYTES_CEILING:
        raise ValueError(f"Use at most 30MB, which is {BODY_BYTES_CEILING:,} bytes.")
    return count


def memory_budget(text: str) -> int:
    if (count := parse_size(text)) < BUDGET_BYTES_MIN:
        raise ValueError("Use at least 128MB. A number with no unit is in bytes.")
    return count


def heartbeat_timeout(text: str) -> float:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?s?", text)
    if not found or not 1 <= float(found[1]) <= 3600:
        raise ValueError("Use a number of seconds from 1 to 3600.")
    return float(found[1])


def log_level(text: str) -> str:
    if text.lower() not in LOG_LEVELS:
        raise ValueError(f"Use one of {', '.join(LOG_LEVELS)}.")
    return text.lower()


def secret(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("It must be text in UTF-8.") from None
    # A secret made with `echo`, or kept in a file with CRLF, has a line ending that nobody meant.
    return text.rstrip("\r\n")
