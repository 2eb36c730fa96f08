"""An intermediate authority is trusted for what it has issued, and for nothing else."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from meshmq import InvalidInput, tls
from meshmq_node.base.settings import Settings
from meshmq_node.statemachine.rules.parts import Receiver
from meshmq_node.transport.tls import contexts
from tests.support.admin import call, start_site
from tests.support.receivers import dialled, serving
from tests.support.rest import publish
from tests.support.waiting import eventually


@pytest.fixture
def made(tmp_path):
    """Like many private ones, these lack the extensions that Python 3.13 wants by default."""

    def make(name, issuer=None, is_authority=True):
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        certificate = (
            x509.CertificateBuilder(
                issuer.subject if issuer else subject, subject, key.public_key()
            )
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(1))
            .not_valid_after(now + timedelta(1))
            .add_extension(x509.BasicConstraints(is_authority, None), False)
            .add_extension(
                x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
            )
            .sign(issuer.key if issuer else key, hashes.SHA256())
        )
        form = serialization.Encoding.PEM
        pem = certificate.public_bytes(form).decode()
        secret = key.private_bytes(
            form, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (path := tmp_path / f"{name}.crt").write_text(pem)
        identity = tmp_path / f"{name}.pem"
        identity.write_text(pem + (issuer.pem if issuer else "") + secret.decode())
        return SimpleNamespace(subject=subject, key=key, pem=pem, path=path, identity=identity)

    root = make("root")
    ours, theirs = make("ours", root), make("theirs", root)
    leaves = {"own": ours, "cousin": theirs, "uncle": root}
    return SimpleNamespace(
        root=root, ours=ours, **{name: make(name, by, False) for name, by in leaves.items()}
    )


def serving_as(leaf):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(leaf.identity)
    return context


def agree(dialling, listening, host="127.0.0.1"):
    return contexts.self_check(contexts.Contexts(None, listening, dialling), host) is None


async def test_a_receivers_ca_may_be_the_root_or_the_intermediate(made):
    async def is_reached(leaf, ca):
        async with (
            serving(serving_as(leaf)) as server,
            dialled(Receiver(url=server.url, ca=ca)) as ask,
        ):
            reply = await ask()
        assert reply.status == 200 or "certificate that is not trusted" in reply.problem
        return reply.status == 200

    assert await is_reached(made.own, made.root.pem)
    assert await is_reached(made.own, f"\ufeff# Autorité\r\n{made.ours.pem}")
    assert not await is_reached(made.cousin, made.ours.pem)
    assert not await is_reached(made.uncle, made.ours.pem)
    assert not await is_reached(made.own, None)


def test_a_client_trusts_an_intermediate_and_still_checks_the_name(made):
    context = tls.client_context(tls.Files(str(made.ours.path)))
    assert agree(context, serving_as(made.own))
    assert not agree(context, serving_as(made.own), "127.0.0.2")
    assert not agree(context, serving_as(made.cousin))
    assert tls.trusting(None).verify_flags == context.verify_flags
    with pytest.raises(InvalidInput, match="no valid certificate"):
        tls.trusting("")


def node_with(leaf, ca):
    return contexts.load(Settings(tls_cert=leaf.identity, tls_ca=ca, tls_client_ca=ca))


def test_a_node_trusts_only_what_its_intermediate_has_issued(made):
    node = node_with(made.own, made.ours.path)
    for leaf in (made.own, made.cousin, made.uncle):
        other = node_with(leaf, made.root.path)
        assert agree(node.dialling, other.listening) == (leaf is made.own)
        assert agree(other.dialling, node.listening) == (leaf is made.own)
        assert agree(other.dialling, node.clients) == (leaf is made.own)


def test_a_certificate_that_has_strayed_among_the_authorities_lets_no_node_in(made, tmp_path):
    (mixed := tmp_path / "mixed.crt").write_text(made.ours.pem + made.cousin.pem)
    node, cousin = node_with(made.own, mixed), node_with(made.cousin, made.root.path)
    assert not agree(cousin.dialling, node.listening)
    assert not agree(node.dialling, cousin.listening)


async def test_a_node_trusts_the_systems_authorities_though_it_starts_without_them(made, mesh):
    site = await start_site(mesh, 1, environment={"SSL_CERT_FILE": str(made.root.path)})
    async with serving(serving_as(made.own)) as server:
        await call(site, "PUT", "receivers/shop", {"url": server.url})
        await call(site, "PUT", "rules/post", {"subscriptions": ["a"], "receiver": "shop"})
        await publish(site.nodes[0], "/TOPIC/a", b"{}")
        await eventually(lambda: server.taken)
