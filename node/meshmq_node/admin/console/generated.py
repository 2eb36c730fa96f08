"""Generates the console's one script that is not a file, from the settings declared in Python.

The console's forms import it, so that no label, default or hint is repeated in JavaScript.
static/js/parts/fields.js describes the keys of a field.
"""

import json
from itertools import zip_longest
from typing import Any

from meshmq_node.statemachine.declarations import Declaration
from meshmq_node.statemachine.rules.parts import DEAD_LETTER_STATUSES
from meshmq_node.statemachine.settings import LOCAL_SETTINGS, QUEUE_SETTING_GROUPS, QUEUE_SETTINGS

NAME = "generated/settings.js"

_FIELD_KINDS = {
    "flag": "check",
    "count": "number",
    "size": "size",
    "duration": "span",
    "list": "lines",
}


def script() -> str:
    constants = {
        "QUEUE_FIELDS": list(map(_field, sorted(QUEUE_SETTINGS, key=_place_in_form))),
        "LOCAL_SETTINGS": LOCAL_SETTINGS,
        "DEAD_LETTER_STATUSES": DEAD_LETTER_STATUSES,
    }
    return "".join(
        f"export const {name} = {json.dumps(value, indent=2)};\n"
        for name, value in constants.items()
    )


def _place_in_form(declared: Declaration) -> tuple[int, bool]:
    """Within a group, the check boxes come last, so that they line up."""
    return (None, *QUEUE_SETTING_GROUPS).index(declared.setting.group), declared.kind == "flag"


def _field(declared: Declaration) -> dict[str, Any]:
    setting = declared.setting
    placeholder = setting.example
    if declared.is_nullable:
        placeholder = f"None, or such as {setting.example}" if setting.example else "None"
    field = {
        "key": declared.name,
        "label": setting.label,
        "hint": declared.description("no value"),
        "kind": _FIELD_KINDS.get(declared.kind),
        "group": setting.group,
        "initial": declared.default,
        "required": not declared.is_nullable and declared.kind not in ("flag", "list"),
        "placeholder": placeholder or None,
        "options": _options(declared) if declared.choices else None,
        "codes": setting.error_codes,
    }
    return {key: value for key, value in field.items() if value is not None}


def _options(declared: Declaration) -> list[tuple[str, str]]:
    labelled = zip_longest(declared.choices, declared.setting.choice_labels)
    options = [(value, label or value) for value, label in labelled]
    return [("", "None"), *options] if declared.is_nullable else options
