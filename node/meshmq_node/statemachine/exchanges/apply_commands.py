"""Applies the commands that define exchanges and bindings. Each returns whether it changed any."""

from msgspec.structs import replace

from meshmq.errors import Problem
from meshmq.topics import level_count
from meshmq_node.base.exchange_topics import RESERVED_PREFIX, TOPIC_EXCHANGE
from meshmq_node.statemachine import problems as common
from meshmq_node.statemachine import work
from meshmq_node.statemachine.declared.problems import queue_locked
from meshmq_node.statemachine.effects import InterestChanged
from meshmq_node.statemachine.exchanges import commands, problems
from meshmq_node.statemachine.exchanges.patterns import MATCH_ARGUMENT, MATCH_MODES, Matcher
from meshmq_node.statemachine.exchanges.settings import (
    BINDINGS_PER_TENANT_MAX,
    BUILT_IN,
    EXCHANGES_PER_TENANT_MAX,
    TESTED_BINDINGS_PER_TENANT_MAX,
    ExchangeBinding,
    ExchangeSettings,
)
from meshmq_node.statemachine.exchanges.table import Exchange, interest_of
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.settings import SUBSCRIPTION_LEVELS_MAX
from meshmq_node.statemachine.state import State
from meshmq_node.statemachine.tenant import Tenant

# A client cannot know of the other settings, so its declaration leaves them alone.
_DECLARED = "type", "durable", "auto_delete", "internal", "alternate"


def run(state: State, command: commands.Base) -> Problem | bool:
    if (tenant := state.tenants.get(command.tenant)) is None:
        return common.tenant_not_found(command.tenant)
    match command:
        case commands.PutExchange():
            return _put(state, tenant, command)
        case commands.DeleteExchange():
            return _delete(state, tenant, command)
        case commands.AddBinding():
            return _bind(state, tenant, command)
        case commands.RemoveBinding():
            return _unbind(state, tenant, command)
    raise TypeError(type(command).__name__)


def _put(state: State, tenant: Tenant, command: commands.PutExchange) -> Problem | bool:
    table, name, new = tenant.exchanges, command.name, command.settings
    if (exchange := table.by_name.get(name)) is None:
        if name.startswith(RESERVED_PREFIX):
            return problems.protected(name, "created")
        if len(table.by_name) - len(BUILT_IN) >= EXCHANGES_PER_TENANT_MAX:
            return common.too_many("exchanges in a tenant", EXCHANGES_PER_TENANT_MAX)
        table.put(name, new)
        state.record_created(tenant.name, "exchange", name)
        return True
    if command.is_declaration:
        return difference(name, exchange.settings, new) or False
    return new != exchange.settings and _change(state, tenant, exchange, new)


def difference(name: str, present: ExchangeSettings, declared: ExchangeSettings) -> Problem | None:
    for setting in _DECLARED:
        if (held := getattr(present, setting)) != (asked := getattr(declared, setting)):
            return problems.declared_otherwise(name, setting, held, asked)
    return None


def _change(
    state: State, tenant: Tenant, exchange: Exchange, new: ExchangeSettings
) -> Problem | bool:
    name, old = exchange.name, exchange.settings
    if name == TOPIC_EXCHANGE:
        return problems.protected(name, "changed")
    if name in BUILT_IN and replace(new, mesh=old.mesh, local=old.local) != old:
        return problems.protected(name, "changed, except for `mesh`")
    if new.type != old.type and exchange.bindings:
        return problems.in_use(name, "change its type")
    state.work.add(work.QUEUE_NS + len(exchange.bindings) * work.SUBSCRIPTION_NS)
    before = interest_of(tenant.name, exchange)
    tenant.exchanges.put(name, new)
    tenant.forget_routes()
    state.record_changed(tenant.name, "exchange", name)
    state.change_interest(before, interest_of(tenant.name, exchange))
    if not new.mesh:
        _note_withdrawn(state, tenant, before)
    return True


def _delete(state: State, tenant: Tenant, command: commands.DeleteExchange) -> Problem | bool:
    if command.name.startswith(RESERVED_PREFIX) or not command.name:
        return problems.protected(command.name, "deleted")
    if (exchange := tenant.exchanges.by_name.get(command.name)) is None:
        return problems.not_found(command.name)
    if command.if_unused and exchange.bindings:
        return problems.in_use(command.name, "be deleted as unused")
    _remove(state, tenant, list(exchange.bindings), [exchange.name])
    return True


def _bind(state: State, tenant: Tenant, command: commands.AddBinding) -> Problem | bool:
    table, binding = tenant.exchanges, command.binding
    if problem := _refuse_ends(tenant, binding, command.connection):
        return problem
    exchange = table.by_name[binding.source]
    if binding in exchange.bindings:
        return False
    mode = dict(binding.arguments).get(MATCH_ARGUMENT, MATCH_MODES[0])
    if exchange.settings.type == "headers" and mode not in MATCH_MODES:
        return problems.bad_match(mode, MATCH_MODES)
    matcher = Matcher(binding, exchange.settings.type)
    if problem := _excess(tenant, matcher):
        return problem
    state.work.add(2 * work.SUBSCRIPTION_NS)
    state.change_interest([], interest_of(tenant.name, exchange, table.add(matcher)))
    return True


def _unbind(state: State, tenant: Tenant, command: commands.RemoveBinding) -> Problem | bool:
    binding = command.binding
    source = tenant.exchanges.by_name.get(binding.source)
    is_there = source is not None and binding in source.bindings
    # An exclusive queue guards only the bindings that it has.
    if problem := _refuse_ends(tenant, binding, command.connection if is_there else None):
        return problem
    if not is_there:
        return False
    _remove(state, tenant, [binding], [])
    return True


def _refuse_ends(
    tenant: Tenant, binding: ExchangeBinding, connection: bytes | None
) -> Problem | None:
    exchanges = tenant.exchanges.by_name
    if binding.source not in exchanges:
        return problems.not_found(binding.source)
    if binding.to_exchange:
        return None if binding.destination in exchanges else problems.not_found(binding.destination)
    if (queue := tenant.queues.get(binding.destination)) is None:
        return common.queue_not_found(binding.destination)
    if queue.kind is not QueueKind.ORDINARY or queue.settings.home is not None:
        return problems.not_bindable(queue.name)
    if connection is not None and queue.is_locked_against(connection):
        return queue_locked(queue.name)
    return None


def _excess(tenant: Tenant, matcher: Matcher) -> Problem | None:
    table, limit = tenant.exchanges, tenant.settings.max_subscriptions
    if limit is not None and tenant.subscription_count + table.binding_count >= limit:
        things = "subscriptions and bindings by this tenant's max_subscriptions"
        return common.too_many(things, limit)
    if table.binding_count >= BINDINGS_PER_TENANT_MAX:
        return common.too_many("bindings in a tenant", BINDINGS_PER_TENANT_MAX)
    if matcher.is_tested and table.tested_count >= TESTED_BINDINGS_PER_TENANT_MAX:
        things = "bindings in a tenant that have arguments, or a # inside their keys"
        return common.too_many(things, TESTED_BINDINGS_PER_TENANT_MAX)
    if table.levels + level_count(matcher.patterns) > SUBSCRIPTION_LEVELS_MAX:
        return common.too_many("levels in a tenant's bindings", SUBSCRIPTION_LEVELS_MAX)
    return None


def unbind_queue(state: State, tenant: Tenant, name: str) -> None:
    """Call when a queue is deleted."""
    if bindings := tenant.exchanges.bindings_to(name):
        _remove(state, tenant, bindings, [])


def delete_all(state: State, tenant: Tenant) -> None:
    """Call when a tenant is deleted, so that other sites stop sending to its exchanges."""
    exchanges = tenant.exchanges.by_name.values()
    _remove(state, tenant, [binding for each in exchanges for binding in each.bindings], [])


def _remove(
    state: State, tenant: Tenant, bindings: list[ExchangeBinding], deleted: list[str]
) -> None:
    """Remove bindings and exchanges, and then the auto-delete exchanges that are left unused."""
    table, doomed = tenant.exchanges, dict.fromkeys(deleted)
    waiting = [*bindings, *(each for name in deleted for each in table.bindings_to(name, True))]
    lost: list[tuple[str, str, str]] = []
    unused: list[tuple[str, str, str]] = []
    for binding in waiting:
        exchange = table.by_name[binding.source]
        if (matcher := exchange.bindings.get(binding)) is None:
            continue  # It led from one deleted exchange to another.
        state.work.add(2 * work.SUBSCRIPTION_NS)
        lost += interest_of(tenant.name, exchange, matcher.patterns)
        unused += interest_of(tenant.name, exchange, table.remove(matcher))
        if exchange.settings.auto_delete and not exchange.bindings:
            doomed[exchange.name] = None
            waiting += table.bindings_to(exchange.name, True)
    for name in doomed:
        table.delete(name)
        state.record_deleted(tenant.name, "exchange", name)
    # Sorted, because a restore changes the order of bindings.
    state.change_interest(sorted(unused), [])
    if lost and not unused and state.sites:
        # Other bindings have the same patterns, but may not take what is on its way for these. A
        # new version tells such messages from later ones, which nobody here was waiting for.
        state.interest_version += 1
        state.effects.append(InterestChanged(state.interest_version, [], []))
    _note_withdrawn(state, tenant, sorted(lost))


def _note_withdrawn(state: State, tenant: Tenant, interest: list[tuple[str, str, str]]) -> None:
    for _, _, pattern in interest if state.sites else ():
        tenant.withdrawn.add(pattern, state.interest_version, state.now_ms)
