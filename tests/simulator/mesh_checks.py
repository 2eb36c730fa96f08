"""What must hold of routes, subscriptions and traces once a mesh has healed."""

from collections import deque

from meshmq import wire
from meshmq.envelope import topic_of
from meshmq.topics import OUTBOX_PREFIX, RULE_PREFIX
from meshmq_mesh import frames
from meshmq_node.federation import forwarding_frames
from meshmq_node.statemachine.exchanges.table import interest_of
from meshmq_node.statemachine.history.search import parse_id
from meshmq_node.statemachine.state import exported
from tests.simulator.events import Violation


def linked_pairs(sites):
    pairs = {
        (host.site, far.site) for site in sites for host in site.live_hosts for far in host.links
    }
    return pairs | {pair[::-1] for pair in pairs}


def distances(sites, pairs, start, may_relay=lambda site: True):
    """Return the fewest hops to each site, computed from the configured links alone."""
    found, waiting = {start: 0}, deque([start])
    while waiting:
        site = waiting.popleft()
        for other in sites if site is start or may_relay(site) else ():
            if (site, other) in pairs and other not in found:
                found[other] = found[site] + 1
                waiting.append(other)
    return found


def fresh_routes(sites):
    """Return the hops between each two sites, and the next hops that would be right."""
    pairs, routes = linked_pairs(sites), {}
    for site in sites:
        for target in sites:
            barred = {site.barred_relay, target.barred_relay}
            back = distances(sites, pairs, target, lambda each, barred=barred: each not in barred)
            if target is not site and site in back:
                nearer = [each for each, hops in back.items() if hops == back[site] - 1]
                usable = [each for each in nearer if each is target or each not in barred]
                routes[site, target] = back[site], {e.name for e in usable if (site, e) in pairs}
    return routes


def rare_orders_have_routes(sites):
    """Whether rare orders can avoid the site that they are kept from. If not, they never arrive."""
    origin = sites[0]
    barred = {origin.keeps_rare_from, origin.barred_relay}
    reached = distances(sites, linked_pairs(sites), origin, lambda each: each not in barred)
    return origin.keeps_rare_from is None or len(reached) == len(sites)


def _durable_interest(state):
    items = {item for queue in state.queues() for item in exported(queue)}
    for name, tenant in state.tenants.items():
        items.update(*(interest_of(name, each) for each in tenant.exchanges.by_name.values()))
    return items


def stale_table(sites):
    """Name a table that differs from one computed afresh, or return None."""
    routes, hosts = fresh_routes(sites), [host for site in sites for host in site.live_hosts]
    direct = {
        host.core.me.id: {
            (tenant, subscription)
            for tenant, held in host.core.subscribers.tenants.items()
            for subscription in held.counts
        }
        for host in hosts
    }
    durable = {site: _durable_interest(site.leader.core.state) for site in sites}
    for host in hosts:
        link_state, others = host.core.link_state, [site for site in sites if site is not host.site]
        if {link_state.own.node, *link_state.routes.reachable} != direct.keys():
            return f"{host} has the wrong set of reachable nodes"
        held = {node: set(each.subscriptions) for node, each in link_state.interest.sets.items()}
        if any(held.get(node, set()) != wanted for node, wanted in direct.items()):
            return f"{host} has the wrong direct subscriptions"
        for site in others:
            hops, next_hops = routes[host.site, site]
            route, known = (
                link_state.routes.sites.get(site.name),
                host.core.state.sites.get(site.name),
            )
            if route is None or route.hops != hops or route.path[0] not in next_hops:
                return f"{host} has {route} to {site.name}, which is {hops} hops away"
            if known is None or set(known.interest) != durable[site]:
                return f"{host} has the wrong durable subscriptions of {site.name}"
    return None


def check_crossing(sites, target, payload):
    """Raise if a frame on its way into a site is one that the site may not relay."""
    frame = wire.decode(frames.decoder, payload)
    if isinstance(frame, frames.SiteToSite):
        ends = {frame.site}
    elif isinstance(frame, frames.Direct):
        ends = {*frame.sites, *(site for site, _, _ in frame.picks)}
    else:
        return  # Other frames describe nodes and subscriptions, and carry no message.
    origin = next(site for site in sites if site.name == frame.origin.site)
    if origin.barred_relay is target and ends != {target.name}:
        raise Violation(f"policy: {target.name} was given {origin.name}'s traffic for {ends}")
    if origin.keeps_rare_from is target and b"orders/rare" in map(topic_of, _messages_in(frame)):
        raise Violation(f"policy: a rare order of {origin.name} entered {target.name}, for {ends}")


def _messages_in(frame):
    if isinstance(frame, frames.Direct):
        return frame.envelopes
    is_forwarding = frame.subject is frames.Subject.FORWARDING
    content = wire.decode(forwarding_frames.decoder, frame.payload) if is_forwarding else None
    return [packed for _, run in getattr(content, "runs", ()) for packed in run]


def check_trace(world, host, name, message_id):
    """Every queue that took the message must say that it was acknowledged, and no other."""
    tracer, sites = host.core.tracer, world.sites
    inquiry = tracer.open("default", parse_id(message_id))

    def unanswered():
        host.feed(tracer.ask, inquiry)
        return None if len(inquiry.findings) == len(sites) else "a trace is unanswered"

    world.events.run_until(unanswered, 5)
    tracer.close(inquiry)
    fates = [(site, fate) for site, found in inquiry.findings.items() for fate in found.fates]
    # No client consumes an outbox or a rule's queue, so of those only the state can be checked.
    own = OUTBOX_PREFIX, RULE_PREFIX
    places = sorted(f"{site}/{f.queue}" for site, f in fates if not f.queue.startswith(own))
    expected = sorted(str(queue) for queue in world.queues if name in queue.stored)
    if places != expected or {fate.state for _, fate in fates} - {"acknowledged", "filtered"}:
        raise Violation(f"trace: {message_id} went to {expected}, and its trace says {fates}")
