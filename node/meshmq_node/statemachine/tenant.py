"""A tenant: its queues, its storage limit, and where each topic goes."""

from collections.abc import MutableMapping
from zlib import crc32

from msgspec.structs import replace

from meshmq.automaton import Match, TopicAutomaton
from meshmq.envelope_bytes import any_addressed, by_topic
from meshmq.errors import Problem
from meshmq.topics import (
    DEAD_MESSAGE_QUEUE,
    EXCHANGE_PREFIX,
    QUEUE_PREFIX,
    SubscriptionTree,
    pattern_of,
)
from meshmq_node.statemachine import problems, work
from meshmq_node.statemachine.access.users import Profile, User
from meshmq_node.statemachine.exchanges.candidates import Properties
from meshmq_node.statemachine.exchanges.routes import BoundRoutes
from meshmq_node.statemachine.exchanges.table import ExchangeTable
from meshmq_node.statemachine.mqtt import retained
from meshmq_node.statemachine.mqtt.session_table import SessionTable
from meshmq_node.statemachine.queues import waiting_limits
from meshmq_node.statemachine.queues.delivery_attributes import NO_ATTRIBUTES, DeliveryAttributes
from meshmq_node.statemachine.queues.kinds import QueueKind
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.queues.replay import ReplayLog
from meshmq_node.statemachine.route import ROUTE_SIZE, MatchCost, Route, tracks_keys, with_queues
from meshmq_node.statemachine.rules.problems import kept_for_rule
from meshmq_node.statemachine.rules.rule_table import RuleTable
from meshmq_node.statemachine.semp_notes import SempNotes
from meshmq_node.statemachine.settings import DEAD_QUEUE_SETTINGS, TenantSettings
from meshmq_node.statemachine.sites import mqtt_groups, remote_queues
from meshmq_node.statemachine.sites.forwarding_flags import Addressed, ForwardingFlags, flags_for
from meshmq_node.statemachine.sites.mqtt_groups import Prospect
from meshmq_node.statemachine.sites.remote_sites import RemoteSites
from meshmq_node.statemachine.sites.withdrawn_subscriptions import WithdrawnSubscriptions
from meshmq_node.statemachine.value_writer import ValueWriter

Subscriber = tuple[str, str]  # A queue's site ("" for this one), and its name.
Subscribed = tuple[Subscriber, str]  # A subscriber, and its subscription that matched.

# This many visits to the subscription tree are already included in the cost of any message.
_VISITS_FREE = 50


class _MatchGroup:
    """The routes of all topics that match the same patterns.

    Such topics reach the same local queues. Their routes differ only in the remote sites, and in
    whether the replay log takes them.
    """

    def __init__(self, match: Match, weight: int, limited_sites: list[str], picks: int) -> None:
        self.match = match
        self.weight = weight  # The memory of one route, counted in references.
        self.limited_sites = limited_sites  # The sites for which an export or import list decides.
        self.picks = picks  # At most this many sites share an MQTT group.
        self.routes: dict[object, Route] = {}


class Tenant:
    def __init__(self, name: str, settings: TenantSettings, remote_sites: RemoteSites) -> None:
        self.name = name
        self.settings = settings
        # The entry that created the tenant, which tells it from earlier tenants of the same name.
        self.first_index = 0
        self.dead_queue = Queue(name, DEAD_MESSAGE_QUEUE, 0)
        self.dead_queue.settings = DEAD_QUEUE_SETTINGS
        # A dry run substitutes its own mappings for the queues, the users and the profiles.
        self.queues: MutableMapping[str, Queue] = {DEAD_MESSAGE_QUEUE: self.dead_queue}
        self.replay_log: ReplayLog | None = None
        # By queue id. Sort before iterating, because a restore changes the order.
        self.replaying: dict[int, Queue] = {}
        self.users: MutableMapping[str, User] = {}
        self.profiles: MutableMapping[str, Profile] = {}
        # Once the tenant has had a user, even an open node checks users' names.
        self.is_guarded = False
        self.last_queue_id = 0
        # The highest epoch of any deleted queue, so that a queue which is created again never
        # repeats one.
        self.retired_epoch = 0
        # These two flags are not replicated. While they are false, a node skips some look-ups.
        self.has_had_selectors = self.has_had_last_values = False
        self.value_writers: dict[str, ValueWriter] = {}  # By node.
        self.subscription_count = 0
        self.subscription_levels = 0
        # A message counts once for each queue and outbox that holds it.
        self.queued_bytes = 0
        self.outbox_bytes = 0
        self.missed = 0  # Messages missed by all its queues and outboxes, including deleted ones.
        self.outboxes_missed: dict[str, int] = {}  # By site.
        self.withdrawn = WithdrawnSubscriptions()
        self.exchanges = ExchangeTable()
        self.has_exchanges = False  # At site version 1, their topics are ordinary ones.
        self.mqtt = SessionTable()
        self.rule_table = RuleTable()
        self.semp_notes = SempNotes()
        # The remote sites that want retained messages, by pattern.
        self._retained_interest: SubscriptionTree[str] = SubscriptionTree()
        self._remote_sites = remote_sites
        self._tree: SubscriptionTree[Subscribed] = SubscriptionTree()
        self._match_groups = TopicAutomaton(self._tree, self._find_group)
        self._routes_by_name: dict[str, Route] = {}
        self._bound_routes = BoundRoutes()

    def subscribe(self, subscriber: Subscriber, subscription: str) -> None:
        if subscriber[1] == retained.INTEREST:
            self._retained_interest.add(subscription, subscriber[0])
            return
        self._tree.add(pattern_of(subscription.removeprefix("!")), (subscriber, subscription))
        self.forget_routes()

    def unsubscribe(self, subscriber: Subscriber, subscription: str) -> None:
        if subscriber[1] == retained.INTEREST:
            self._retained_interest.remove(subscription, subscriber[0])
            return
        self._tree.remove(pattern_of(subscription.removeprefix("!")), (subscriber, subscription))
        self.forget_routes()

    def forget_routes(self) -> None:
        self._match_groups.clear()
        self._routes_by_name = {}
        self._bound_routes.clear()

    def matches(self, topic: str) -> dict[Subscriber, tuple[list[str], list[str]]]:
        """Return each queue that subscribes to a topic, with the patterns for it and against."""
        return _for_and_against(self._tree.match(topic))

    def barrier(self, site: str, topic: str) -> str | None:
        """Name the export or import list that forbids sending a topic to a site, if one does."""
        if not site:
            return None
        if not self._remote_sites.policy.may_export(topic, site):
            return "export-list"
        return None if self._remote_sites.sites[site].imports.allows(topic) else "import-list"

    def retained_route(self, topic: str, properties: Properties | None = None) -> Route:
        """Return a retained message's route, which includes sites that want only to retain it."""
        route = self.route(topic, properties)
        if not (route.sites or self._retained_interest):
            return route
        retaining_sites = (
            site
            for site in sorted(self._retained_interest.match(topic))
            if not self.barrier(site, topic)
        )
        flags = dict(zip(route.sites, route.flags, strict=True))
        if others := [site for site in retaining_sites if site not in flags]:
            # These sites are not on the route, so their MQTT groups get the message at another
            # site.
            groups = sorted(each for each in self.matches(topic) if mqtt_groups.is_group(each[1]))
            for site in others:
                flags[site] = ForwardingFlags(
                    tuple(name for at, name in groups if at == site), True
                )
        marked = tuple(replace(each, is_retained=True) for each in flags.values())
        return route._replace(sites=tuple(flags), flags=marked)

    def route(self, topic: str, properties: Properties | None = None) -> Route:
        """Topics that match the same patterns share a route, so a new topic costs little.

        A message's properties matter only if the route without them `needs_headers`.
        """
        is_logged = self.replay_log is not None and self.replay_log.takes(topic)
        if topic.startswith(QUEUE_PREFIX):
            return self._route_by_name(topic.removeprefix(QUEUE_PREFIX), is_logged)
        group = self._match_groups.look_up(topic)
        key: object = is_logged
        if group.limited_sites or group.picks:
            # The checksum picks a group's site, as it does in `pick_sites`.
            picks = [crc32(topic.encode()) % count for count in range(2, group.picks + 1)]
            barriers = [self.barrier(site, topic) for site in group.limited_sites]
            key = is_logged, *barriers, *picks
        if (route := group.routes.get(key)) is None:
            route = group.routes[key] = self._build_route(topic, is_logged, group)
            self._match_groups.size += group.weight
        if topic.startswith(EXCHANGE_PREFIX):
            if not self.has_exchanges:
                return route
        elif not self.exchanges.topic_exchange.bindings:
            return route
        return self._bound_routes.extend(route, self.exchanges, self.queues, topic, properties)

    def durable_among(self, envelopes: list[bytes]) -> list[bytes]:
        """Return the messages that some queue or site wants."""
        durable: list[bytes] = []
        if not (self._tree.count or self.exchanges.binding_count or any_addressed(envelopes)):
            return durable
        for route, start, end in by_topic(envelopes, self.route):
            if route.is_durable:
                durable += envelopes[start:end]
        return durable

    def _route_by_name(self, name: str, is_logged: bool) -> Route:
        if (route := self._routes_by_name.get(name)) is not None:
            return route
        if name not in self.queues:
            return Route(problem=problems.queue_not_found(name))
        queue = self.queues[name]
        if not queue.kind.is_addressable:
            return Route(problem=_not_addressable(queue))
        if (home := queue.settings.home) is not None:
            return self._route_home(queue, home)
        route = Route((queue,), is_logged=is_logged, tracks_keys=tracks_keys(queue))
        self._routes_by_name[name] = route
        return route

    def _route_home(self, queue: Queue, home: str) -> Route:
        """The route is not kept, because nothing clears the routes when a site is forgotten."""
        site = self._remote_sites.sites.get(home)
        here, there = QUEUE_PREFIX + queue.name, QUEUE_PREFIX + queue.name_at_home
        if site is None or not site.is_known:
            return Route(problem=remote_queues.home_forgotten(queue.name, home))
        if queue.settings.publishing_paused:
            return Route(problem=problems.queue_paused(queue.name))
        if not self._remote_sites.policy.may_export(here, home):
            return Route(problem=remote_queues.barred(here, home, "This site's export list"))
        if not site.imports.allows(there):
            return Route(problem=remote_queues.barred(there, home, "The home's import list"))
        return Route(sites=(home,), flags=(flags_for_home(queue),))

    def _find_group(self, match: Match) -> _MatchGroup:
        subscribers = [subscriber for subscriber, _ in self._tree.targets(match.patterns)]
        sites = sorted({site for site, _ in subscribers if site})
        has_groups = any(site and mqtt_groups.is_group(name) for site, name in subscribers)
        policy, known = self._remote_sites.policy, self._remote_sites.sites
        limited = [
            site
            for site in sites
            if policy.export_list(site) is not None or not known[site].imports.allows_all
        ]
        weight = len(subscribers) + ROUTE_SIZE
        return _MatchGroup(match, weight, limited, len(sites) if has_groups else 0)

    def _build_route(self, topic: str, is_logged: bool, group: _MatchGroup) -> Route:
        barred = {site: why for site in group.limited_sites if (why := self.barrier(site, topic))}
        matches = _for_and_against(self._tree.targets(group.match.patterns))
        # Sorted, because a tree rebuilt from a snapshot has another order than one that grew.
        wanted = sorted(each for each, (_, against) in matches.items() if not against)
        allowed = [each for each in wanted if each[0] not in barred]
        picks = mqtt_groups.pick_sites(topic, allowed, self._prospect)
        queues = tuple(self.queues[name] for site, name in wanted if not (site or picks.get(name)))
        flags = flags_for(allowed, picks)
        route = Route(
            sites=tuple(flags),
            flags=tuple(flags.values()),
            is_logged=is_logged,
            match_cost=MatchCost(max(group.match.visits - _VISITS_FREE, 0) * work.VISIT_NS),
            barred=tuple({site: barred[site] for site, _ in wanted if site in barred}.items()),
            passed_over=tuple(
                self.queues[name] for site, name in wanted if not site and picks.get(name)
            ),
        )
        return with_queues(route, queues)

    def _prospect(self, site: str, group: str) -> Prospect:
        if (out_of_reach := self._remote_sites.out_of_reach) is None:
            return Prospect.WAIT_ELSEWHERE if site else Prospect.WAIT_HERE
        if not site:
            return Prospect.WAIT_HERE if group in self.mqtt.abandoned else Prospect.MEMBER_HERE
        if site in out_of_reach:
            return Prospect.OUT_OF_REACH
        if mqtt_groups.away_mark(self.name, group) in self._remote_sites.sites[site].interest:
            return Prospect.WAIT_ELSEWHERE
        return Prospect.MEMBER_ELSEWHERE

    def refusal(
        self,
        route: Route,
        sizes: list[int],
        attributes: DeliveryAttributes = NO_ATTRIBUTES,
        now_ms: int = 0,
    ) -> Problem | None:
        """Say why messages of these sizes cannot go to every place on their route."""
        count, size, largest = len(sizes), 0, 0
        for each in sizes:
            size, largest = size + each, max(largest, each)
        body_bytes = size - sum(attributes.framing_bytes)
        is_alone = len(route.queues) == 1 and not route.sites
        for queue in route.queues:
            more, more_bytes = count, size
            waiting, waiting_bytes = count, body_bytes
            may_replace = count == 1 and queue.settings.last_value != "none"
            if may_replace and (replaced := queue.replaced_by(attributes, now_ms)) is not None:
                more, more_bytes = 0, size - queue.backlog.sizes(replaced, replaced + 1)[0]
                freed, freed_bytes = waiting_limits.share_of(queue, replaced)
                waiting, waiting_bytes = count - freed, body_bytes - freed_bytes
            if problem := queue_refusal(queue, more, more_bytes, largest):
                return problem
            if problem := waiting_limits.refusal(queue, waiting, waiting_bytes, is_alone=is_alone):
                return problem
            # Only an operator's move has a remote queue on its route.
            if (home := queue.settings.home) is not None:
                return self.refusal(self._route_home(queue, home), sizes)
        for site in route.sites:
            if problem := self.outbox_refusal(site, count, size):
                return problem
        needed = size * (len(route.queues) + len(route.sites))
        return self.storage_refusal(needed, route.queues, size) or route.problem

    def outbox_refusal(self, site: str, count: int, size: int) -> Problem | None:
        if self._remote_sites.sites[site].is_retiring:
            return problems.site_retiring(site)
        policy = self._remote_sites.policy
        outbox = self._remote_sites.sites[site].outboxes.get(self.name)
        depth, held = (outbox.backlog.count, outbox.backlog.bytes) if outbox else (0, 0)
        if policy.outbox_max_messages is not None and depth + count > policy.outbox_max_messages:
            return problems.outbox_full(site, "outbox_max_messages", policy.outbox_max_messages)
        if policy.outbox_max_bytes is not None and held + size > policy.outbox_max_bytes:
            return problems.outbox_full(site, "outbox_max_bytes", policy.outbox_max_bytes)
        return None

    def storage_refusal(self, needed: int, queues: tuple[Queue, ...], size: int) -> Problem | None:
        """Say why the tenant cannot hold `needed` more bytes, of which each queue gets `size`."""
        limit = self.settings.max_bytes
        if needed > 0 and limit is not None:
            excess = self.queued_bytes + self.outbox_bytes + needed - limit
            if excess > 0 and excess > self._abandoned_bytes(queues, size) - limit // 2:
                return problems.tenant_full(self.name, limit)
        return None

    def _abandoned_bytes(self, queues: tuple[Queue, ...], size: int) -> int:
        """Return how many bytes the abandoned MQTT sessions among these would hold with `size`.

        Past half of the tenant's limit, those sessions end at once, which frees their room.
        """
        abandoned = self.mqtt.abandoned
        return sum(each.backlog.bytes + size for each in queues if each.name in abandoned)

    def has_import_room(self, size: int) -> bool:
        """Return whether messages from another site fit.

        Outboxes are not counted, or two full sites would each wait for the other for ever.
        """
        limit = self.settings.max_bytes
        return limit is None or self.queued_bytes + size <= limit


def flags_for_home(remote: Queue) -> Addressed:
    return Addressed(name=remote.name, home_queue=remote.name_at_home)


def _for_and_against(matched: list[Subscribed]) -> dict[Subscriber, tuple[list[str], list[str]]]:
    found: dict[Subscriber, tuple[list[str], list[str]]] = {}
    for subscriber, subscription in matched:
        found.setdefault(subscriber, ([], []))[subscription.startswith("!")].append(subscription)
    return {subscriber: lists for subscriber, lists in found.items() if lists[0]}


def _not_addressable(queue: Queue) -> Problem:
    if queue.kind.is_mqtt:
        return problems.kept_for_mqtt(queue.name)
    if queue.kind is QueueKind.RULE:
        return kept_for_rule(queue.name)
    if queue.kind is QueueKind.PENDING_DEAD_LETTERS:
        return problems.queue_protected(queue.name, "published to")
    return problems.not_for_endpoints("published to by name")


def queue_refusal(queue: Queue, more: int, more_bytes: int, largest: int) -> Problem | None:
    """Say why a queue cannot grow by so much, for messages of which this is the largest."""
    settings, backlog = queue.settings, queue.backlog
    if settings.publishing_paused:
        return problems.queue_paused(queue.name)
    count, size = backlog.count + more, backlog.bytes + more_bytes
    if settings.overflow == "drop-oldest":
        count, size = 1, largest
    if settings.max_messages is not None and count > settings.max_messages:
        return problems.queue_full(queue.name, "max_messages", settings.max_messages)
    if settings.max_bytes is not None and size > settings.max_bytes:
        return problems.queue_full(queue.name, "max_bytes", settings.max_bytes)
    return None
