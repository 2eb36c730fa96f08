"""Management of the mesh: other sites, links, and the policy. Methods raise MeshMQError."""

import msgspec

from meshmq import topics
from meshmq.errors import MeshMQError, invalid
from meshmq.units import format_time
from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_mesh.policy import Policy
from meshmq_mesh.router import Router
from meshmq_node.admin.services import checks, pattern_checks, policy_warnings
from meshmq_node.admin.services.link_secrets import LinkRequest
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.paging import WHOLE_LIST, Page
from meshmq_node.delivery.fan_out import FanOut
from meshmq_node.federation.paths import why_held_up
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine import commands, problems
from meshmq_node.statemachine.settings import LinkSettings
from meshmq_node.statemachine.sites.remote_sites import RemoteSite
from meshmq_node.transport import waiting

_MOVING_S_MAX = 5.0


class MeshManagement:
    def __init__(
        self,
        management: Management,
        gateway: Gateway,
        connection_manager: ConnectionManager,
        router: Router,
        fan_out: FanOut,
    ) -> None:
        self._management = management
        self._gateway = gateway
        self._status = management.status
        self._reader = management.reader
        self._router = router
        self._fan_out = fan_out
        self._connection_manager = connection_manager

    async def mesh(self, tenant: str | None = None) -> Document:
        """Describe the other sites, and this node's own links and counters since it started.

        Links and counters cover all tenants, so a caller who is limited to one `tenant` is shown
        neither, and sees only that tenant's outboxes.
        """
        is_stale = not await self._management.try_catch_up()
        status, counters = self._status, self._router.counters
        shown = {
            "site": status.me.site,
            "node": status.me.name,
            "stale": is_stale,
            "sites": [self._describe_site(name, tenant) for name in status.known_sites()],
        }
        if tenant is not None:
            return shown | {"links": [], "counters": {}}
        return shown | {
            "links": self._connection_manager.describe_links(),
            "counters": {
                "direct_sent_to_sites": counters["direct_sent"],
                "direct_dropped_between_nodes": counters["direct_dropped"],
                "direct_dropped_for_subscribers": self._fan_out.dropped,
                "direct_refused": self._gateway.access.direct_refused,
                "promotions_shed": self._gateway.publishers.promotions_shed,
                "unreadable_frames": counters["unreadable_frames"],
            },
        }

    async def forget(self, site: str) -> Document:
        topics.check_name(site, "site")
        await self._management.catch_up()
        if site not in self._status.state.sites:
            raise MeshMQError(problems.site_not_found(site))
        if self._status.state.version == 1:
            raise MeshMQError(
                self._gateway.upgrade_unfinished("way to keep a forgotten site's messages")
            )
        count = await self._management.commit(commands.ForgetSite(site, keeps_messages=True))

        def remaining() -> int:
            outboxes = self._status.state.sites[site].outboxes.values()
            spans = (s for box in outboxes for s in box.backlog.held.within(0, box.forgotten_end))
            return sum(end - start for start, end in spans)

        await waiting.until(lambda: not remaining(), _MOVING_S_MAX)
        return {
            "name": site,
            "dead_lettered_messages": count,
            "still_moving": remaining(),
            "discarded_messages": 0,
        }

    async def resume(self) -> Document:
        was_isolated = await self._management.commit(commands.Resume())
        return {"name": self._status.me.site, "was_isolated": was_isolated}

    async def policy(self) -> Document:
        await self._management.catch_up()
        return self._describe_policy()

    async def put_policy(self, policy: Policy, *, is_confirmed: bool) -> Document:
        checks.policy(policy)
        await self._management.catch_up()
        # This comes first, so that the operator is not asked to confirm a policy that is invalid.
        pattern_checks.check(policy, self._status.state.remote_sites.policy)
        warnings = policy_warnings.warnings_for(
            self._status.state, self._status.known_sites(), policy
        )
        policy_warnings.require_confirmation(warnings, is_confirmed=is_confirmed)
        await self._management.commit(policy_warnings.command_for(self._status.state, policy))
        # Wait even if nothing changed, so that a repeated request shows which sites still lack the
        # import list.
        pending = await self._management.wait_for_sites(self._status.state.interest_version)
        return self._describe_policy() | {"pending_sites": pending, "warnings": warnings}

    async def links(self, page: Page = WHOLE_LIST) -> Document:
        await self._management.catch_up()
        return page.render("links", self._status.state.links, self._describe_link)

    async def link(self, name: str) -> Document:
        topics.check_name(name, "link")
        await self._management.catch_up()
        return self._describe_link(name)

    async def put_link(self, name: str, request: LinkRequest) -> Document:
        settings, keys = checks.link(name, request.settings), request.keys()
        if not settings.addresses:
            await self._management.catch_up()
            if not (self._status.state.link_keys.get(name) if keys is None else keys):
                message = f"A link takes from 1 to {LinkSettings.ADDRESSES_MAX} addresses."
                remedy = 'List its nodes, as in {"addresses": ["us1", "us2"]}, or give it a secret.'
                raise invalid("setting", message, remedy)
        await self._management.commit(commands.PutLink(name, settings, keys))
        return self._describe_link(name)

    async def delete_link(self, name: str) -> Document:
        topics.check_name(name, "link")
        await self._management.commit(commands.PutLink(name, None))
        return {"name": name}

    def _describe_policy(self) -> Document:
        document: Document = msgspec.to_builtins(self._status.state.remote_sites.policy)
        return document

    def _describe_link(self, name: str) -> Document:
        if (settings := self._status.state.links.get(name)) is None:
            raise MeshMQError(problems.link_not_found(name))
        dialled = self._connection_manager.describe_links()
        connections = [each for each in dialled if each["address"] in settings.addresses]
        return {
            "name": name,
            "addresses": list(settings.addresses),
            "local": settings.local,
            "has_secret": name in self._status.state.link_keys,
            "has_old_secret": len(self._status.state.link_keys.get(name, ())) > 1,
            "connections": connections,
        }

    def _describe_site(self, name: str, tenant: str | None) -> Document:
        status, routes = self._status, self._status.routes
        site, route = status.state.sites.get(name) or RemoteSite(name), routes.sites.get(name)
        if route is not None and route.incarnation != site.incarnation:
            # A site counts as reachable only once its present incarnation is recorded here, so that
            # a caller who waits for `reachable` can rely on its subscriptions.
            route = None
        is_up = route is not None and routes.is_led(name)
        outboxes = [box for owner, box in site.outboxes.items() if tenant in (None, owner)]
        policy = status.state.remote_sites.policy
        reasons = (why_held_up(name, box, policy, routes, self._reader) for box in outboxes)
        heads = [
            box.backlog.positions(box.backlog.lowest, box.backlog.lowest + 1)
            for box in outboxes
            if box.backlog.count
        ]
        oldest = min((head[0] for head in heads), default=None)
        oldest_id, oldest_ms = self._reader.identify(oldest) if oldest is not None else (None, None)
        return {
            "name": name,
            "reachable": is_up,
            "retiring": site.is_retiring,
            "hops": route.hops if route else None,
            "next_hop": route.path[0] if route else None,
            "path": list(route.path) if route else None,
            "problem": next(filter(None, reasons), None) if is_up else self._why_unreachable(name),
            "outbox_depth": sum(box.backlog.count for box in outboxes),
            "outbox_bytes": sum(box.backlog.bytes for box in outboxes),
            "outboxes": [
                {
                    "tenant": owner,
                    "depth": box.backlog.count,
                    "oldest_age_ms": max(
                        status.clock.wall_ms - box.backlog.arrival_ms(box.backlog.lowest), 0
                    ),
                }
                for owner, box in sorted(site.outboxes.items())
                if box.backlog.count and tenant in (None, owner)
            ],
            "oldest_waiting": oldest_ms
            and {
                "id": oldest_id,
                "time": format_time(oldest_ms),
                "age_ms": max(status.clock.wall_ms - oldest_ms, 0),
            },
            "forwarded": sum(box.lowest for box in outboxes) - (0 if tenant else site.discarded),
            "subscriptions": site.count_subscriptions(tenant),
            "missed": 0 if tenant else site.missed,
            "unselected": 0 if tenant else site.unselected,
        }

    def _why_unreachable(self, name: str) -> str:
        routes = self._status.routes
        if claimed := routes.contested & {name, self._status.me.site}:
            return f"Two running sites are named {min(claimed)!r}. Stop one of them."
        if name in routes.sites and not routes.is_led(name):
            return "It has no leader, so it stores nothing. Only direct messages reach it."
        if name in routes.sites:
            return "It has just been found, and its subscriptions are not yet committed here."
        if name in routes.representatives:
            return "Every path to it leads through a site that is not allowed to relay."
        return "No chain of links reaches it."
