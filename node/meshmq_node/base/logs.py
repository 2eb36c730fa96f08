"""Logs go to standard error: readable on a terminal, and as lines of JSON anywhere else."""

import json
import logging
import os
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from meshmq_node.base.terminal import printable

_COLOURS = {"debug": 2, "info": 32, "warning": 33, "error": 31, "critical": 31}


def configure(level: str, *, as_json: bool = False) -> None:
    """Send structlog's events, and those of libraries that use `logging`, to one stream."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
    ]
    is_readable = not as_json and os.isatty(2)
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=[*shared, structlog.stdlib.add_logger_name],
        processors=[
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            structlog.processors.format_exc_info,
            _as_text if is_readable else _as_json,
        ],
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter)
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=number, force=True)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # A failure to write the log must not cause more logging.
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(number),
        logger_factory=lambda *_: logging.getLogger("node"),
        cache_logger_on_first_use=True,
    )


def _as_json(logger: Any, method: str, event: EventDict) -> str:
    leading = {key: event.pop(key) for key in ("timestamp", "level", "event")}
    return json.dumps(leading | dict(event), default=str)


def _as_text(logger: Any, method: str, event: EventDict) -> str:
    """Render an event for a terminal. structlog's own renderer would not escape control codes."""
    level, traceback = event.pop("level"), event.pop("exception", "")
    words = [
        _paint(event.pop("timestamp")[:19].replace("T", " ") + "Z", 2),
        _paint(f"{level:<7}", _COLOURS.get(level, 0)),
        _paint(printable(str(event.pop("event"))), 1),
        *(f"{_paint(key, 36)}={_word(value)}" for key, value in event.items()),
    ]
    indented = [f"    {printable(line)}" for line in traceback.split("\n") if line]
    return "\n".join([" ".join(words), *indented])


def _word(value: object) -> str:
    text = str(value)
    return printable(repr(text) if not text or " " in text else text)


def _paint(text: str, style: int) -> str:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if is_plain else f"\x1b[{style}m{text}\x1b[0m"
