"""Starting, showing and calling off this site's retirement. Methods raise MeshMQError."""

from collections.abc import Iterator
from heapq import nlargest

from meshmq.errors import MeshMQError, quoted
from meshmq.units import format_time
from meshmq_mesh.link_state import LinkStateDatabase
from meshmq_mesh.relay_dependence import dependent_pairs
from meshmq_node.admin.services import policy_warnings
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.federation.paths import why_held_up
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.queues.queue import Queue
from meshmq_node.statemachine.sites.remote_sites import RemoteSite
from meshmq_node.statemachine.sites.retirement import Retirement

_QUEUES_MAX = 100
_NAMED_MAX = 5


class RetirementManagement:
    def __init__(
        self, management: Management, gateway: Gateway, link_state: LinkStateDatabase
    ) -> None:
        self._management = management
        self._gateway = gateway
        self._link_state = link_state
        self._status = management.status

    async def show(self) -> Document:
        await self._management.catch_up()
        return self._describe()

    async def start(self, *, is_confirmed: bool) -> Document:
        await self._management.catch_up()
        if self._status.state.version == 1:
            raise MeshMQError(self._gateway.upgrade_unfinished("way to retire"))
        if self._status.state.retirement is None:
            policy_warnings.require_confirmation(self._warnings(), is_confirmed=is_confirmed)
        await self._management.commit(commands.SetRetiring(True))
        await self._management.wait_for_nodes()  # Each node refuses direct messages by itself.
        return self._describe()

    async def call_off(self) -> Document:
        await self._management.catch_up()
        was_retiring = self._status.state.retirement is not None
        if was_retiring:
            await self._management.commit(commands.SetRetiring(False))
        pending = await self._management.wait_for_sites(self._status.state.interest_version)
        name = self._status.me.site
        return {"name": name, "was_retiring": was_retiring, "pending_sites": pending}

    def _describe(self) -> Document:
        state, retirement = self._status.state, self._status.state.retirement
        # A forgotten site counts until its outboxes have become dead letters.
        holding = (name for name, site in state.sites.items() if site.outbox_depth)
        names = sorted({*self._status.known_sites(), *holding})
        sites = [self._describe_site(name, retirement) for name in names]
        is_finished = retirement is not None and retirement.is_drained
        queues = [each for each in state.queues() if _depth(each)]
        return {
            "name": self._status.me.site,
            "stage": "active" if retirement is None else retirement.stage,
            "finished": is_finished and not any(each["waiting_for"] for each in sites),
            "started_at": None if retirement is None else format_time(retirement.started_ms),
            "sites": sites,
            "queued_messages": sum(map(_depth, queues)),
            "queues_with_messages": len(queues),
            "queues": [
                {
                    "tenant": each.tenant,
                    "name": each.name,
                    "depth": _depth(each),
                    "consumers": len(each.consumers),
                }
                for each in nlargest(_QUEUES_MAX, queues, key=_depth)
            ],
            "warnings": self._warnings(),
        }

    def _describe_site(self, name: str, retirement: Retirement | None) -> Document:
        status = self._status
        site = status.state.sites.get(name) or RemoteSite(name)
        is_reachable = name in status.routes.sites and status.routes.is_led(name)
        adverts = self._link_state.adverts.values()
        reasons = () if retirement is None else self._waits(site, retirement, is_reachable)
        return {
            "name": name,
            "reachable": is_reachable,
            "outgoing": site.outbox_depth,
            "incoming": None if retirement is None else retirement.incoming.get(name),
            "dials_this_site": any(
                each.site == name and status.me.site in (each.dials or ()) for each in adverts
            ),
            "waiting_for": " ".join(reasons) or None,
        }

    def _waits(self, site: RemoteSite, retirement: Retirement, is_reachable: bool) -> Iterator[str]:
        """Say what the retirement still needs of a site. No sentence has a count that changes."""
        status, name, incoming = self._status, site.name, retirement.incoming.get(site.name)
        has_heard = site.holds_version >= status.state.interest_version
        if has_heard and incoming == 0 and not site.outbox_depth:
            return
        if name not in status.known_sites():
            yield f"The messages for site {quoted(name)} are becoming dead letters."
        elif not is_reachable:
            yield (
                f"Site {quoted(name)} is out of reach. Bring it back or, if it is gone for good, "
                f"run `meshmq mesh forget {name}` here."
            )
        elif site.outbox_depth:
            policy, reader = status.state.remote_sites.policy, self._management.reader
            boxes = site.outboxes.values()
            held_up = (why_held_up(name, box, policy, status.routes, reader) for box in boxes)
            yield f"Site {quoted(name)} has yet to take what waits here."
            yield next(filter(None, held_up), "It can while the tenant exists there and has room.")
        elif incoming:
            yield (
                f"Site {quoted(name)} has yet to send what it accepted for this site. "
                "It can while the tenant exists here and has room."
            )
        elif has_heard:
            yield (
                f"Site {quoted(name)} has yet to say what it holds for this site. "
                "It cannot if it runs release 0.1.0."
            )
        else:
            yield f"Site {quoted(name)} has yet to confirm that this site is {retirement.stage}."

    def _warnings(self) -> list[str]:
        known, found = self._status.known_sites(), []
        if pairs := [" and ".join(each) for each in dependent_pairs(self._link_state, known)]:
            found.append(
                f"Other sites depend on this one as a relay: {_listed(pairs)}. It relays until its "
                "nodes stop, so link them by another path before that."
            )
        listed = {
            site for each in self._status.state.queues() for site in each.settings.remote_sites
        }
        if users := [site for site in known if site in listed]:
            found.append(
                f"Other sites may use this one's queues as remote queues: {_listed(users)}. They "
                "can consume them until its nodes stop, but cannot publish to them."
            )
        return found


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMED_MAX
    return "; ".join(names[:_NAMED_MAX]) + (f"; and {more:,} more" if more > 0 else "")


def _depth(queue: Queue) -> int:
    return queue.backlog.count + sum(each.count for each in queue.departing)
