"""Starts sites of local nodes, and links them through relays."""

import asyncio
import signal
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from meshmq.addresses import Address
from meshmq_node.base.settings import Settings
from meshmq_node.tools.local.polling import WAIT_S_MAX, wait_for
from meshmq_node.tools.local.ports import Ports
from meshmq_node.tools.local.process import LocalNode, url_of
from meshmq_node.tools.local.relay import Relay

if TYPE_CHECKING:
    from meshmq_node.transport.tls.authority import Authority


class LocalSite:
    """A site whose nodes are child processes. Create one with `LocalMesh.add_site`."""

    def __init__(
        self,
        mesh: "LocalMesh",
        name: str,
        host: str,
        flags: Sequence[str],
        environment: Mapping[str, str],
        tls: bool = False,
    ) -> None:
        self.name = name
        self.nodes: list[LocalNode] = []
        self.relays: dict[LocalSite, list[Relay]] = {}  # By the site at the other end.
        self._mesh = mesh
        self._host = host
        self._flags = flags
        self._tls = tls
        self._environment = environment
        self._links: list[str] = []

    @property
    def url(self) -> str:
        return url_of(self.nodes)

    @property
    def answering(self) -> list[LocalNode]:
        return [node for node in self.nodes if node.is_running and not node.is_frozen]

    def add_node(
        self, name: str | None = None, *, host: str | None = None, default_ports: bool = False
    ) -> LocalNode:
        """Return a node, not yet started, that will join the running ones."""
        name = name or f"{self.name}{len(self.nodes) + 1}"
        defaults, folder, host = Settings(), self._mesh.folder, host or self._host
        port, peer_port, http_port, mqtt_port, amqp_port = (
            self._mesh.ports.claim(host, getattr(defaults, each) if default_ports else None)
            for each in ("port", "peer_port", "http_port", "mqtt_port", "amqp_port")
        )
        node = LocalNode(
            site=self.name,
            name=name,
            host=host,
            port=port,
            peer_port=peer_port,
            http_port=http_port,
            mqtt_port=mqtt_port,
            amqp_port=amqp_port,
            data=folder / name,
            log_path=folder / f"{name}.log",
            peers=[str(other.peer_address) for other in self.answering or self.nodes],
            links=list(self._links),
            flags=list(self._flags),
            environment=dict(self._environment),
        )
        if self._tls:
            node.certificates = self._mesh.authority.folder
            self._mesh.authority.issue(name, [host, self._mesh.host], replace=True)
        self.nodes.append(node)
        return node

    def add_standby(self, nodes: int = 1, *, host: str | None = None) -> list[LocalNode]:
        """Return standby nodes, not yet started, which are named eu-s1, eu-s2 and so on.

        A site that is to dial them must be linked to this one afterwards.
        """
        prefix = f"{self.name}-s"
        primary = [node for node in self.nodes if not node.name.startswith(prefix)]
        added = []
        for _ in range(nodes):
            node = self.add_node(f"{prefix}{len(self.nodes) - len(primary) + 1}", host=host)
            node.stand_by_for(primary)
            node.command = list(primary[0].command)
            added.append(node)
        return added

    def link_to(self, other: "LocalSite") -> None:
        """Make this site's nodes dial the other site's through relays, from their next start."""
        relays = [
            Relay(Address(node.host, self._mesh.ports.claim(node.host)), node.peer_address)
            for node in other.nodes
        ]
        self.relays.setdefault(other, []).extend(relays)
        other.relays.setdefault(self, []).extend(relays)
        self._links.append(",".join(str(relay.address) for relay in relays))
        for node in self.nodes:
            node.links.append(self._links[-1])

    def cut_link(self, other: "LocalSite | None" = None) -> None:
        """Cut the link to one site or, by default, to all, whichever end dials."""
        for relay in self._relays_to(other):
            relay.cut()

    def heal_link(self, other: "LocalSite | None" = None) -> None:
        for relay in self._relays_to(other):
            relay.heal()

    async def leader(self, timeout: float = WAIT_S_MAX) -> LocalNode:
        """Wait until a node leads and can commit, and return it."""

        async def find_leader() -> LocalNode | None:
            for node in self.answering:
                site = await node.probe("/api/v1/site")
                if site and not site["stale"] and site["leader"] == node.name:
                    return node
            return None

        return await wait_for(find_leader, f"a leader of site {self.name}", timeout)

    async def linked(self, timeout: float = WAIT_S_MAX) -> None:
        """Wait until each running node can reach every running site whose link is not cut."""
        wanted = {
            other.name
            for other, relays in self.relays.items()
            if other.answering and not all(relay.is_cut for relay in relays)
        }

        async def reaches_all(node: LocalNode) -> bool:
            mesh = await node.probe("/api/v1/mesh") or {"sites": []}
            return wanted <= {site["name"] for site in mesh["sites"] if site["reachable"]}

        for node in self.answering if wanted else []:
            what = f"node {node.name} to reach {', '.join(sorted(wanted))}"
            await wait_for(partial(reaches_all, node), what, timeout)

    def _relays_to(self, other: "LocalSite | None") -> list[Relay]:
        return [
            relay for site in ([other] if other else self.relays) for relay in self.relays[site]
        ]


class LocalMesh:
    """A set of local sites.

    Leaving its `async with` block kills the nodes. Their data and logs stay in the folder.
    """

    def __init__(self, folder: Path | str, host: str = "127.0.0.1") -> None:
        self.folder = Path(folder).absolute()
        self.host = host
        self.sites: list[LocalSite] = []
        self.ports = Ports()

    @property
    def nodes(self) -> list[LocalNode]:
        return [node for site in self.sites for node in site.nodes]

    @cached_property
    def authority(self) -> "Authority":
        """The certificate authority of the sites with `tls`, which also trust it for clients."""
        from meshmq_node.transport.tls.authority import Authority  # Slow to import.

        folder = self.folder / "certs"
        return Authority(folder) if Authority.is_in(folder) else Authority.create(folder)

    async def __aenter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self

    async def __aexit__(self, *exception: object) -> None:
        # Signal every node before the first await, which a second cancellation could interrupt.
        for node in self.nodes:
            node.send_signal(signal.SIGKILL)
        try:
            relays = {
                relay for site in self.sites for each in site.relays.values() for relay in each
            }
            await asyncio.gather(
                *(relay.close() for relay in relays), *(node.kill() for node in self.nodes)
            )
        finally:
            self.ports.close()

    def add_site(
        self,
        name: str,
        nodes: int = 3,
        *,
        link_to: LocalSite | Sequence[LocalSite] | None = None,
        flags: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        host: str | None = None,
        default_ports: bool = False,
        tls: bool = False,
    ) -> LocalSite:
        """Add a site, not yet started, whose nodes are named after it: eu1, eu2, eu3.

        With `default_ports`, the first node uses each default port that is free.
        """
        site = LocalSite(self, name, host or self.host, flags, environment or {}, tls)
        for number in range(nodes):
            site.add_node(default_ports=default_ports and number == 0)
        for node in site.nodes:
            node.peers = [str(peer.peer_address) for peer in site.nodes]
        for other in [link_to] if isinstance(link_to, LocalSite) else link_to or []:
            site.link_to(other)
        self.sites.append(site)
        return site

    async def start(self, *, without: Sequence[LocalNode] = ()) -> None:
        """Start every node that is not running, and wait until all are ready and linked."""
        stopped = [node for node in self.nodes if not node.is_running and node not in without]
        for node in stopped:
            await node.start(wait=False)
        # Wait for all at once, so that the error names the node that failed, and not another node
        # that is waiting for it.
        waits = [asyncio.create_task(node.ready()) for node in stopped]
        try:
            await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()
        for site in self.sites:
            await site.linked()
