"""A real node relays the frames of a later release, and keeps its links."""

import contextlib

from msgspec.msgpack import decode, encode

from meshmq_mesh.frames import Advert, SiteToSite, Subject
from meshmq_mesh.keyring import Keyring, keys_of
from meshmq_mesh.network import Plane
from tests.support.admin import call, start_site
from tests.support.later_frames import (
    GREETING,
    LATER,
    NEW_KIND,
    ORIGIN,
    longer,
    new_kind,
    site_to_site,
)
from tests.support.link_ends import LinkEnd
from tests.support.waiting import eventually


class Site(LinkEnd):
    """One node of another release, which says just enough to be given a route."""

    def __init__(self, site: str, *versions) -> None:
        super().__init__(f"{site}1", site)
        self.manager.rekey(Keyring(keys_of(""), keys_of("")))
        self._site, self._versions, self._peer = site, versions, ""

    def peer_up(self, peer):
        site, node, life, self._peer = self._site, f"{self._site}1", f"{self._site}-life", peer.id
        self.send(encode([GREETING, {site: life}, *self._versions]))
        self.send(encode(Advert(node, (1, 1), node, site, life, (peer.id,), leads=1)))

    def peer_quiet(self, peer, is_quiet):
        pass

    def send(self, payload: bytes) -> None:
        self.manager.send(self._peer, Plane.MESH, payload)
        self.manager.flush()


async def test_a_real_node_relays_between_later_sites_and_keeps_its_links(mesh):
    (relay,) = (await start_site(mesh, 1)).nodes
    a, c, old, distant = Site("a", (1, 3)), Site("c", (2, 3)), Site("old"), Site("x", (3, 4))

    async def links():
        return {link["site"]: link for link in (await call(relay, "GET", "mesh"))["links"]}

    async def has_routes():
        found = (await call(relay, "GET", "mesh"))["sites"]
        return {each["name"] for each in found} == {"a", "c", "old"}

    async def refusal():
        link = (await links()).get("x")
        return link and link["state"] == "refused" and link

    with contextlib.ExitStack() as stack:
        for site in (a, c, old, distant):
            stack.callback(site.manager.close)
        for site in (a, c, old):
            site.manager.dial({relay.peer_address}, is_link=True)
        await eventually(has_routes)
        last = SiteToSite(ORIGIN, "old", "", Subject.TRACING, False, b"last")
        for site in ("eu", "old", "c"):
            a.send(site_to_site(site=site))
            a.send(new_kind(site=site))
        a.send(encode([NEW_KIND]))
        a.send(longer(last))
        await eventually(lambda: a.downs or any(b"last" in each for each in old.heard))
        assert a.downs == 0
        await eventually(lambda: {site_to_site(hops=1), new_kind(hops=1)} <= set(c.heard))
        (passed,) = (each for each in map(decode, old.heard) if each[1] == decode(encode(ORIGIN)))
        assert passed[6:] == [b"last", 1, *LATER]
        versions = {site: link["version"] for site, link in (await links()).items()}
        assert (versions, c.downs, old.downs) == ({"a": 2, "c": 2, "old": 1}, 0, 0)
        distant.manager.dial({relay.peer_address}, is_link=True)
        refused = await eventually(refusal)
        assert "runs versions 3 to 4, and this one 1 to 2" in refused["problem"]
        assert refused["version"] is None
