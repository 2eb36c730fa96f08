"""The options and the display of queue settings, derived from their declarations."""

from typing import Any

import click

from meshmq_node.cli.common import quantities
from meshmq_node.cli.common.shared_options import Decorator, stacked
from meshmq_node.statemachine.declarations import Declaration
from meshmq_node.statemachine.settings import LOCAL_SETTINGS, QUEUE_SETTINGS, REMOTE_GROUP
from meshmq_node.tools.api_client import Document

# Subscriptions and pauses have commands of their own, and their own rows in `show`.
_PLAIN = {
    each.name: each
    for each in QUEUE_SETTINGS
    if each.name != "subscriptions" and not each.setting.is_pause
}


def _option(declared: Declaration) -> Decorator:
    name = declared.name
    flag = name.removesuffix("_ms").replace("_", "-")
    details: dict[str, Any] = {"help": _help(declared), "default": None}
    match declared.kind:
        case "flag":
            return click.option(f"--{flag}/--no-{flag}", name, **details)
        case "choice":
            none = (quantities.UNLIMITED,) if declared.is_nullable else ()
            details["type"] = click.Choice([*declared.choices, *none])
        case "count":
            minimum, _ = declared.number_range
            details["type"] = quantities.count_from(minimum, may_be_none=declared.is_nullable)
        case "size":
            details["type"] = quantities.SIZE if declared.is_nullable else quantities.FINITE_SIZE
        case "duration":
            details["type"] = (
                quantities.DURATION if declared.is_nullable else quantities.FINITE_DURATION
            )
        case "text":
            details["metavar"] = declared.setting.metavar
        case "list":
            details |= {"metavar": declared.setting.metavar, "multiple": True, "callback": _listed}
            flag = flag.removesuffix("s")
    return click.option(f"--{flag}", name, **details)


def _listed(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [each for each in values if each != quantities.UNLIMITED] if values else None


def _help(declared: Declaration) -> str:
    setting = declared.setting
    sentences = [declared.description(f"'{quantities.UNLIMITED}'")]
    if setting.example:
        sentences.append(f"For example: {setting.example}.")
    if declared.kind == "list":
        sentences.append("Repeat it to give the whole list.")
    if declared.kind == "list" or (declared.is_nullable and not setting.if_none):
        sentences.append(f"'{quantities.UNLIMITED}' clears it.")
    if declared.kind == "size" and declared.default is not None:
        default = quantities.shown_size(declared.default)
    else:
        default = _shown(declared, declared.default)
    sentences.append(f"[new queue: {default}]")
    return " ".join(sentences)


def _shown(declared: Declaration, value: Any) -> str:
    if declared.kind == "flag":
        return "yes" if value else "no"
    if declared.kind == "list":
        return ", ".join(value) or quantities.UNLIMITED
    if declared.kind == "duration":
        return quantities.shown_duration(value)
    if value == "":  # The default exchange has this name.
        return '""'
    return quantities.shown(value) if declared.value_type is int else value or quantities.UNLIMITED


options = stacked(*map(_option, _PLAIN.values()))
endpoint_options = stacked(
    *(_option(each) for each in _PLAIN.values() if each.setting.group != REMOTE_GROUP)
)


def given(flags: dict[str, Any]) -> Document:
    """Return the settings that were given, as the API takes them.

    The word "none" means null only to a setting that may be null. To `--last-value` or to an
    endpoint's `--subscribe`, it is a value like any other.
    """
    return {
        name: value if name in _PLAIN and _PLAIN[name].is_nullable else flags[name]
        for name, value in quantities.settings(flags).items()
    }


def rows(queue: Document) -> list[tuple[str, str]]:
    """Return a name and a value for each setting that `show` prints."""
    return [
        (name.removesuffix("_ms"), _shown(declared, queue[name]))
        for name, declared in _PLAIN.items()
        if name in queue  # A node of an earlier release does not know the later settings.
        and not (declared.setting.is_hidden_at_default and _is_default(declared, queue[name]))
        and (name in LOCAL_SETTINGS or not queue.get("home"))
    ]


def _is_default(declared: Declaration, value: object) -> bool:
    return bool(value == (list(declared.default) if declared.kind == "list" else declared.default))
