"""Commands about other sites: their interest, the links to them, and this site's policy."""

from meshmq.errors import Problem
from meshmq_node.statemachine import problems, settings, work
from meshmq_node.statemachine.commands import (
    ForgetSite,
    Interest,
    InterestHeld,
    OutOfReach,
    PutLink,
    PutPolicy,
    SiteInterest,
)
from meshmq_node.statemachine.history.message_history import Event
from meshmq_node.statemachine.mqtt import retained
from meshmq_node.statemachine.state import State

_POLICY_CHANGED = Problem(
    "overtaken", "The policy was changed meanwhile. Nothing else was changed.", "Try again."
)


def record_interest(state: State, command: SiteInterest, index: int) -> None:
    site = state.site(command.site)
    incarnation = site.incarnation
    _reroute(state, site.name, *site.receive(command, index))
    if site.incarnation != incarnation:
        state.record_created("", "site", site.name)


def _reroute(state: State, site: str, added: list[Interest], removed: list[Interest]) -> None:
    owed = state.sites[site].owed
    for name, queue, subscription in removed:
        state.work.add(work.SUBSCRIPTION_NS)
        if queue == retained.INTEREST and name in owed:
            owed[name].pop(subscription, None)
        if name in state.tenants:
            state.tenants[name].unsubscribe((site, queue), subscription)
    for name, queue, subscription in added:
        state.work.add(work.SUBSCRIPTION_NS)
        if name in state.tenants:
            state.tenants[name].subscribe((site, queue), subscription)
            if queue == retained.INTEREST and state.tenants[name].mqtt.retained.records:
                owed.setdefault(name, {})[subscription] = ""
    if not all(name for name, _, _ in added + removed):
        state.forget_routes()  # Its import list has changed.


def record_held(state: State, command: InterestHeld) -> None:
    site = state.sites.get(command.site)
    if site is not None and site.incarnation == command.incarnation:
        site.holds_version = command.version


def record_reach(state: State, command: OutOfReach) -> None:
    is_first = state.remote_sites.out_of_reach is None
    state.remote_sites.out_of_reach = command.sites
    state.forget_routes()
    if is_first:
        state.change_interest([], state.away_marks())


def put_policy(state: State, command: PutPolicy) -> Problem | None:
    before, old = state.remote_sites.policy, state.remote_sites.import_interest()
    if (seen := command.replaces) is not None and seen != before:
        return _POLICY_CHANGED
    if before != command.policy:
        state.record_changed("", "policy", "")
    state.remote_sites.policy = command.policy
    state.change_interest(old, state.remote_sites.import_interest())
    state.forget_routes()
    for site in state.sites.values():
        if before.export_list(site.name) != command.policy.export_list(site.name):
            state.review_outboxes(site)
    return None


def resume(state: State) -> bool:
    """Returns whether the site was isolated."""
    was_isolated, state.is_isolated = state.is_isolated, False
    state.rule_changes += was_isolated
    return was_isolated


def put_link(state: State, command: PutLink) -> Problem | None:
    if command.settings is None:
        state.record_deleted("", "link", command.name)
        state.link_keys.pop(command.name, None)
        return (
            None if state.links.pop(command.name, None) else problems.link_not_found(command.name)
        )
    if command.name not in state.links:
        if len(state.links) >= settings.LINKS_MAX:
            return problems.too_many("links", settings.LINKS_MAX)
        state.record_created("", "link", command.name)
    elif state.links[command.name] != command.settings or command.keys is not None:
        state.record_changed("", "link", command.name)
    state.links[command.name] = command.settings
    if command.keys:
        state.link_keys[command.name] = command.keys
    elif command.keys is not None:
        state.link_keys.pop(command.name, None)
    return None


def forget_site(state: State, command: ForgetSite, index: int) -> Problem | int:
    """Returns how many messages its outboxes held."""
    site = state.sites.get(command.site)
    if site is None or not site.is_known:
        return problems.site_not_found(command.site)
    removed, site.interest, site.pieces = list(site.interest), {}, []
    site.incarnation, site.interest_index = "", index
    site.interest_version = site.holds_version = 0
    site.read_import_list()
    _reroute(state, site.name, [], removed)
    count = sum(outbox.backlog.count for outbox in site.outboxes.values())
    if command.keeps_messages:
        # The leader dead-letters the messages, some in each entry.
        for outbox in site.outboxes.values():
            outbox.forgotten_end = outbox.backlog.end
        return count
    site.discarded += count
    for tenant, outbox in site.outboxes.items():
        if not outbox.backlog.count:
            continue  # Its tenant may have been deleted.
        state.history.record(Event.REMOVED, outbox.place, outbox.lowest, outbox.backlog.end)
        state.tenants[tenant].outbox_bytes -= outbox.discard()
    return count
