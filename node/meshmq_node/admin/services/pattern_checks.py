"""Refuses new patterns that would not match what they seem to. Patterns already stored pass."""

from meshmq import topics
from meshmq_mesh.policy import Policy
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import Profile
from meshmq_node.statemachine.rules.commands import PutPart
from meshmq_node.statemachine.rules.parts import DeclaredEvent
from meshmq_node.statemachine.state import State

# These are the names of the settings that hold patterns, across all kinds of object.
_RIGHTS = "publish", "subscribe", "queues", "exchanges", "declare"
_LISTS = "subscriptions", "add_subscriptions", *_RIGHTS, "export", "imports"


def check_command(state: State, command: commands.Command) -> None:
    """Check the patterns that a command would store. Raises InvalidInput."""
    tenant = state.tenants.get(getattr(command, "tenant", ""))
    match command:
        case commands.Noted():
            for change in command.changes:
                check_command(state, change)
        case commands.PutPolicy():
            check(command.policy, state.remote_sites.policy)
        case commands.PutQueue():
            queue = state.find_queue(command.tenant, command.name)
            check(command.changes, queue and queue.settings)
        case commands.PutReplayLog():
            check(command.settings, tenant and tenant.replay_log and tenant.replay_log.settings)
        case commands.PutUser():
            check(command.user, tenant and tenant.users.get(command.name))
        case commands.PutProfile():
            check(command.profile, tenant and tenant.profiles.get(command.name))
        case PutPart():
            check(
                command.part,
                tenant and tenant.rule_table.parts[command.part.KIND].get(command.name),
            )


def check(new: object, old: object) -> None:
    """Check the patterns that an object's new settings add to its old ones. Raises InvalidInput."""
    stored = _patterns(old)
    if isinstance(old, Profile):  # SEMP turns grants into exceptions, and back.
        stored += tuple(each[1:] if each.startswith("!") else f"!{each}" for each in stored)
    topics.check_new_patterns(_patterns(new), stored)


def _patterns(settings: object) -> tuple[str, ...]:
    if isinstance(settings, DeclaredEvent):
        return (settings.topic,)
    lists = [getattr(settings, name, None) for name in _LISTS]
    lists += settings.export_to.values() if isinstance(settings, Policy) else ()
    return tuple(pattern for each in lists for pattern in each or ())
