"""A real node, linked to a site that sends it nonsense."""

import contextlib

import msgspec

from meshmq import envelope
from meshmq.envelope import Stamp
from meshmq_mesh.frames import Advert, Greeting, Origin, SiteToSite, Subject
from meshmq_mesh.keyring import Keyring, keys_of
from meshmq_mesh.network import Plane
from meshmq_node.federation.forwarding_frames import Export, InterestPiece, Status
from meshmq_node.federation.tracing.tracer import Question
from tests.support.admin import call, depth, far_site_reaches, put_queue, start_site
from tests.support.link_ends import LinkEnd
from tests.support.load import drain
from tests.support.waiting import eventually

LIFE = "0123456789abcdef"
PACKED = envelope.pack(b"t", b"", b"")
LARGEST = 2**64 - 1


class Far(LinkEnd):
    """Sends just enough to be taken for a site, and then its frames, on each connection."""

    def __init__(self, payloads: list[tuple[Subject, bytes]]) -> None:
        super().__init__("far1", "far")
        self.manager.rekey(Keyring(keys_of(""), keys_of("")))
        self._payloads = payloads
        self._peer = ""

    def peer_up(self, peer):
        self._peer = peer.id
        self._send(Greeting({"far": LIFE}))
        self._send(Advert("far1", (1, 1), "far1", "far", LIFE, (peer.id,), leads=1))

    def peer_quiet(self, peer, is_quiet):
        pass

    def post(self) -> None:
        for subject, payload in self._payloads:
            self._send(SiteToSite(Origin("far", LIFE, None), "eu", "", subject, False, payload))

    def _send(self, frame) -> None:
        self.manager.send(self._peer, Plane.MESH, msgspec.msgpack.encode(frame))
        self.manager.flush()


def export(index=1, ordinal=0, time_ms=1, user="", packed=PACKED, stream=LIFE, number=0):
    stamp = Stamp(LIFE, index, ordinal, time_ms, user, "")
    return Export("default", stream, number, (0, number), [(stamp, [packed, packed])])


def piece(*items, version=1):
    return InterestPiece(0, version, list(items), [], 0, 1)


async def test_no_frame_can_stop_a_node_or_leave_an_entry_that_it_cannot_apply(mesh):
    eu = await start_site(mesh, 1)
    await put_queue(eu, "q", "t")
    forwarding = [
        *(export(index=index) for index in (-1, 0, 2**48, LARGEST)),
        *(export(ordinal=ordinal) for ordinal in (-1, 65_535, LARGEST)),
        *(export(time_ms=time_ms) for time_ms in (-1, LARGEST)),
        *(export(packed=packed) for packed in (b"", envelope.pack(b"\xff", b"", b""))),
        export(user="u" * 1_000_000),
        export(stream="s" * 1_000_000),
        export(number=LARGEST),
        piece(("default", "q", "a/" * 120 + "\0")),
        piece(("default", "q" * 1_000_000, "t")),
        piece(("", "", "!")),
        piece(version=LARGEST),
        Status(LARGEST, (LIFE, -1), [], True, (0, 0, 0)),
        Status(LARGEST, (LIFE, 2**62), [("default", LIFE, LARGEST)], True, (2**62,) * 3),
    ]
    encode = msgspec.msgpack.encode
    payloads = [
        *((Subject.FORWARDING, encode(each)) for each in forwarding),
        (Subject.FORWARDING, encode(piece(("default", "q", "TEXT"))).replace(b"TEXT", b"\xff" * 4)),
        *((subject, junk) for subject in Subject for junk in (b"", b"\x91" * 100_000)),
        (Subject.TRACING, encode(Question((-1, LARGEST), "", "", "", LARGEST))),
        (Subject.FORWARDING, encode(export(index=7))),
    ]
    far = Far(payloads)

    async def takes_the_good_one() -> bool:
        far.post()
        return await depth(eu, "q") > 0

    with contextlib.closing(far.manager):
        far.manager.dial({eu.nodes[0].peer_address}, is_link=True)
        # The site is known, but has sent no subscriptions yet.
        await far_site_reaches(eu, "far", reachable=False)
        await eventually(takes_the_good_one)
    await eu.nodes[0].kill()
    await mesh.start()
    assert (await call(eu, "GET", "routes/t"))["queues"][-1]["site"] == "eu"
    assert [each.id for each in await drain(eu.url, "q")] == [f"{LIFE}-7-0", f"{LIFE}-7-1"]
