"""The rows of `KINDS` for rules, receivers, topic templates and declared events."""

from typing import Any

from meshmq_node.admin.services import rule_checks, rule_secrets
from meshmq_node.admin.services.rules import with_secrets_and_owner
from meshmq_node.statemachine.commands import Command
from meshmq_node.statemachine.rules import commands
from meshmq_node.statemachine.rules.parts import SHAPES, Kind, Part

_HEADERS = "headers", "secret_headers"
_SECRETS = {
    "receiver": ("auth.password", "auth.token", "auth.client_secret", "signing_secret", *_HEADERS),
    "rule": _HEADERS,
}


def row(kind: Kind) -> dict[str, Any]:
    """Return the fields of this kind's row in the table in kinds.py."""

    def put(tenant: str, name: str, part: Part | None) -> Command:
        if part is None:
            return commands.DeletePart(tenant, kind, name)
        return commands.PutPart(tenant, name, part)

    return {
        "key": f"{kind.replace('-', '_')}s",
        "noun": kind.replace("-", " "),
        "shape": SHAPES[kind],
        "read": lambda tenant: tenant.rule_table.parts[kind],
        "put": put,
        "check": rule_checks.check,
        "secrets": _SECRETS.get(kind, ()),
        "switches": ("enabled",) if kind == "rule" else (),
        "hide": rule_secrets.hide,
        "adopt": with_secrets_and_owner,
    }
