"""What a replay, a relay or an unknown peer can do to a link: real sockets, in one process."""

import asyncio
import contextlib
import ssl

import pytest
from structlog.testing import capture_logs

from meshmq.addresses import Address
from meshmq_mesh import channel, handshake
from meshmq_mesh.keyring import Keyring, keys_of
from meshmq_mesh.network import Plane
from meshmq_mesh.tls_acceptor import TlsAcceptor
from meshmq_node.base.settings import Settings
from meshmq_node.transport.tls import contexts
from meshmq_node.transport.tls.authority import Authority
from tests.support.link_ends import LinkEnd
from tests.support.waiting import eventually

SECRET = "a secret that must not cross"


class Site(LinkEnd):
    def __init__(self, site, loaded=None, secret=SECRET):
        super().__init__(f"{site}1", site)
        self.plane, self.acceptor = Plane.MESH, TlsAcceptor("node")
        self.holds(secret)
        if loaded:
            self.acceptor.context, self.manager.acceptor.context = loaded.listening, loaded.dialling

    def holds(self, *secrets, **by_site):
        own = {site: keys_of(secret) for site, secret in by_site.items()}
        self.manager.rekey(Keyring(keys_of("peers"), keys_of(*secrets), own))

    def peer_quiet(self, peer, is_quiet):
        pass

    async def is_refused(self, words):
        def has_been():
            (link,) = self.manager.describe_links()
            assert link["state"] == "refused" and words in link["problem"], link
            return True

        await eventually(has_been)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def identity(tmp_path):
    trusted = Authority.create(tmp_path / "ours")

    def load(name, hosts=("127.0.0.1",), issuer=trusted, **options):
        certificate, key, _ = issuer.issue(name, hosts, **options)
        return contexts.load(Settings(tls_cert=certificate, tls_key=key, tls_ca=trusted.path))

    return load


async def listen(stack, end) -> Address:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(end.acceptor.guard(end.accept, None), "127.0.0.1", 0)
    stack.callback(server.close)
    stack.callback(end.manager.close)
    return Address(*server.sockets[0].getsockname())


def dial(stack, end, address):
    stack.callback(end.manager.close)
    end.manager.dial({address}, is_link=True)


async def tap(stack, target, ending=None) -> tuple[Address, list]:
    """A relay that keeps what each end of each connection said. It may end TLS, and start anew."""
    records = []

    async def pump(reader, writer, record):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                record += data
                writer.write(data)

    async def carry(reader, writer):
        records.append(said := (bytearray(), bytearray()))
        with contextlib.suppress(OSError, asyncio.CancelledError):
            far = await asyncio.open_connection(*target, ssl=ending and ending.dialling)
            await asyncio.gather(pump(reader, far[1], said[0]), pump(far[0], writer, said[1]))

    server = await asyncio.start_server(carry, "127.0.0.1", 0, ssl=ending and ending.listening)
    stack.callback(server.close)
    return Address(*server.sockets[0].getsockname()), records


@pytest.mark.parametrize("has_tls", [False, True])
async def test_a_recording_has_no_secret_and_cannot_be_replayed(stack, identity, has_tls):
    eu, us = (Site(name, identity(name) if has_tls else None) for name in ("eu", "us"))
    address = await listen(stack, us)
    tapped, records = await tap(stack, address)
    dial(stack, eu, tapped)
    await eventually(lambda: eu.heard and us.heard)
    recorded = b"".join(side for record in records for side in record)
    assert SECRET.encode() not in recorded and keys_of(SECRET)[0] not in recorded
    assert (b"greeting" in recorded) is not has_tls

    eu.manager.close()
    await eventually(lambda: us.downs)
    with capture_logs() as logged:
        reader, writer = await asyncio.open_connection(*address)
        writer.write(bytes(records[0][0]))
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            await reader.read()
        await eventually(lambda: logged)
    assert ("TLS failed" if has_tls else "secrets differ") in logged[0]["reason"]
    assert (us.heard, us.downs) == ([], 1)


async def test_a_recorded_listener_cannot_be_replayed(stack):
    eu, again, us = Site("eu"), Site("eu"), Site("us")
    tapped, records = await tap(stack, await listen(stack, us))
    dial(stack, eu, tapped)
    await eventually(lambda: eu.heard)

    class Replay(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(bytes(records[0][1]))

    server = await asyncio.get_running_loop().create_server(Replay, "127.0.0.1", 0)
    stack.callback(server.close)
    dial(stack, again, Address(*server.sockets[0].getsockname()))
    await again.is_refused("secrets differ")
    assert not again.heard


@pytest.mark.parametrize("kind", ["trusted", "shared"])
async def test_a_relay_with_a_valid_certificate_cannot_pass_the_proof_on(stack, identity, kind):
    shared = identity("shared")
    eu, us = Site("eu", shared), Site("us", shared)
    ending = shared if kind == "shared" else identity("relay")
    tapped, records = await tap(stack, await listen(stack, us), ending)
    dial(stack, eu, tapped)
    await eu.is_refused("must pass TLS through")
    # The relay did decrypt the traffic.
    assert records[0][0].startswith(handshake.new_reader().preamble)
    assert not (eu.heard or us.heard or us.downs)


async def test_a_relay_cannot_take_tls_off(stack, identity):
    eu, us, ending = Site("eu"), Site("us", identity("us")), identity("relay")
    only_onwards = contexts.Contexts(None, None, ending.dialling)
    dial(stack, eu, (await tap(stack, await listen(stack, us), only_onwards))[0])
    await eu.is_refused("secrets differ")
    assert not us.heard


@pytest.mark.parametrize(
    ("fault", "logged_reason", "shown"),
    [
        ("foreign", "authority that is not trusted", "does not trust our certificate"),
        ("expired", "certificate has expired", "our certificate has expired"),
        ("client", "is a client's", "is a client's"),
        ("none", "showed no certificate", "requires a certificate"),
        ("secret", "secrets differ", "secrets differ"),
    ],
)
async def test_a_dialler_is_refused_and_both_ends_say_why(
    stack, identity, tmp_path, fault, logged_reason, shown
):
    options = {
        "foreign": {"issuer": Authority.create(tmp_path / "theirs")},
        "expired": {"days": -1},
        "client": {"hosts": ()},
    }
    eu = Site("eu", identity("eu", **options.get(fault, {})))
    us = Site("us", identity("us"), "another" if fault == "secret" else SECRET)
    if fault == "none":
        eu.manager.acceptor.context = ssl.create_default_context(
            cafile=tmp_path / "ours" / "ca.crt"
        )
    with capture_logs() as logged:
        dial(stack, eu, await listen(stack, us))
        await eu.is_refused(shown)
        refusals = await eventually(lambda: [each for each in logged if "refused" in each["event"]])
    assert logged_reason in refusals[0]["reason"]
    assert not us.heard


@pytest.mark.parametrize("fault", ["not trusted", "expired", "mismatch", "TLS"])
async def test_a_listener_is_refused(stack, identity, tmp_path, fault):
    options = {
        "not trusted": {"issuer": Authority.create(tmp_path / "theirs")},
        "expired": {"days": -1},
        "mismatch": {"hosts": ["127.0.0.9"]},
    }
    eu, us = Site("eu", identity("eu")), Site("us")
    if fault in options:
        us.acceptor.context = (loaded := identity("us", **options[fault])).listening
        assert fault in contexts.self_check(loaded, "127.0.0.1")
    dial(stack, eu, await listen(stack, us))
    await eu.is_refused(fault)
    assert not any(each.handshake.other for each in us.accepted)


@pytest.mark.parametrize("allowing", ["", "eu", "us", "eu us", "neither, but with TLS"])
async def test_off_loopback_both_ends_must_allow_a_plain_link(
    stack, identity, monkeypatch, allowing
):
    monkeypatch.setattr(channel, "is_loopback", lambda host: False)
    eu, us = (Site(name, identity(name) if "TLS" in allowing else None) for name in ("eu", "us"))
    eu.manager.allows_plain, us.manager.allows_plain = (
        name in allowing.split() for name in ("eu", "us")
    )
    dial(stack, eu, await listen(stack, us))
    if allowing in ("", "eu", "us"):
        await eu.is_refused("--allow-plain-links")
        assert not us.heard
    else:
        await eventually(lambda: us.heard)


@pytest.mark.parametrize("first", [0, 1])
async def test_a_rotation_breaks_no_connection_and_a_withdrawn_secret_does(stack, first):
    eu, us = ends = Site("eu"), Site("us")
    dial(stack, eu, await listen(stack, us))
    await eventually(lambda: eu.heard and len(us.accepted) == 2)

    def all_share(count):
        channels = [each for end in ends for each in end.manager._channels]
        return [len(each.handshake.shared_keys()) for each in channels] == [count] * 4

    for end, secrets, count in (
        (first, ("new", SECRET), 1),
        (1 - first, ("new", SECRET), 2),
        (first, ("new",), 1),
        (1 - first, ("new",), 1),
    ):
        ends[end].holds(*secrets)
        await eventually(lambda count=count: all_share(count))
    assert [each.unproven_s for each in us.accepted] == [None, None]
    assert eu.downs == us.downs == 0
    ends[first].holds("newer")
    await eu.is_refused("secrets differ")


async def test_a_secret_for_one_site_admits_that_site_and_no_other_secret_does(stack):
    hub = Site("hub")
    hub.holds(SECRET, eu="for eu", us="for us")
    address = await listen(stack, hub)
    for site, secret in (("us", "for eu"), ("us", SECRET), ("asia", "for eu")):
        dial(stack, end := Site(site, secret=secret), address)
        await end.is_refused("secrets differ")
    for end in (Site("eu", secret="for eu"), Site("asia")):
        dial(stack, end, address)
        await eventually(lambda end=end: end.heard)
