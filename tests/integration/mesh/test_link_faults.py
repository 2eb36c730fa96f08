"""Links to something broken, over real sockets in one process."""

import asyncio
import contextlib
import socket
import zlib

import pytest

from meshmq import wire
from meshmq.addresses import Address
from meshmq.framing import LENGTH, frame
from meshmq_mesh import dialler, frames, handshake
from meshmq_mesh.channel import FRAME_BYTES_MAX
from meshmq_mesh.keyring import Keyring, keys_of
from meshmq_mesh.network import Plane
from tests.support.link_ends import LinkEnd
from tests.support.waiting import eventually

COMPRESSED = bytes([0x80 | Plane.MESH])


class Far(LinkEnd):
    """A remote end that sends the same bytes on each connection."""

    def __init__(self, site: str, junk: bytes = b"") -> None:
        super().__init__(f"{site}1", site)
        self._junk = junk

    def peer_up(self, peer):
        self.manager._neighbours[peer.id].data[0]._transport.write(self._junk)

    def peer_quiet(self, peer, is_quiet):
        pass

    def peer_frame(self, peer, plane, payload):
        wire.decode(frames.decoder, payload)


class Newer(asyncio.Protocol):
    def connection_made(self, transport):
        transport.write(b"MMQ-PEER" + (handshake.VERSION + 1).to_bytes(2, "big"))


async def shows_and_backs_off(bad: Address, state: str, words: str, monkeypatch) -> None:
    near, good, pauses = Far("near"), Far("good"), []

    class Watched:
        """Stands in for asyncio in the dialler, and records how long each dial pauses."""

        def __getattr__(self, name):
            return getattr(asyncio, name)

        async def sleep(self, seconds):
            if asyncio.current_task() is near.manager.dials[bad, True].tasks[0]:
                pauses.append(seconds)
                seconds = 0
            await asyncio.sleep(seconds)

    async with listening(good.accept) as address:
        near.manager.dial({address, bad}, is_link=True)
        monkeypatch.setattr(dialler, "asyncio", Watched())

        def is_shown() -> bool:
            links = {link["address"]: link for link in near.manager.describe_links()}
            assert (links[str(address)]["state"], links[str(bad)]["state"]) == ("up", state)
            return words in (links[str(bad)]["problem"] or "")

        try:
            await eventually(lambda: max(pauses, default=0) > 0.25)
            await eventually(is_shown)
            assert good.downs == 0
        finally:
            near.manager.close()
            good.manager.close()


@contextlib.asynccontextmanager
async def listening(factory):
    server = await asyncio.get_running_loop().create_server(factory, "127.0.0.1", 0)
    with contextlib.closing(server):
        yield Address(*server.sockets[0].getsockname())


@pytest.mark.parametrize(
    ("junk", "words"),
    [
        (frame(bytes([Plane.MESH]) + b"\xc1"), "malformed"),
        (frame(b"\x7f"), "may not carry"),
        (LENGTH.pack(FRAME_BYTES_MAX + 1), "over the limit"),
        (frame(COMPRESSED + b"junk"), "compressed frame is malformed"),
        (frame(COMPRESSED + zlib.compress(bytes(2**21))), "expands past"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_frame_shows_on_its_own_link_and_the_dial_backs_off(junk, words, monkeypatch):
    far = Far("far", junk)
    with contextlib.closing(far.manager):
        async with listening(far.accept) as bad:
            await shows_and_backs_off(bad, "refused", words, monkeypatch)


async def test_a_wrong_secret_shows_on_its_own_link_and_the_dial_backs_off(monkeypatch):
    far = Far("far")
    far.manager.rekey(Keyring(keys_of("other"), keys_of("other")))
    with contextlib.closing(far.manager):
        async with listening(far.accept) as bad:
            await shows_and_backs_off(bad, "refused", "secrets differ", monkeypatch)


async def test_an_unknown_version_shows_on_its_own_link_and_the_dial_backs_off(monkeypatch):
    async with listening(Newer) as bad:
        await shows_and_backs_off(bad, "refused", "speaks version", monkeypatch)


async def test_an_unresolvable_name_shows_on_its_own_link_and_the_dial_backs_off(monkeypatch):
    def fail(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)  # So that no query leaves the machine.
    await shows_and_backs_off(Address("nowhere.invalid", 5551), "down", "not known", monkeypatch)
