"""How two nodes prove a secret to each other."""

import os

import pytest

from meshmq import InvalidInput
from meshmq_mesh import handshake
from meshmq_mesh.handshake import Handshake, HandshakeFailed, Hello
from meshmq_mesh.keyring import Keyring, keys_of


def end(is_dialler, *, site="eu", is_link=False, secrets=("site secret", "link secret")):
    name = "dialler" if is_dialler else "listener"
    hello = Hello(is_link, False, site, name, name, "127.0.0.1:1", 1, os.urandom(16))
    return Handshake(hello, is_dialler, Keyring(*map(keys_of, secrets)))


def shake(dialler, listener) -> list[bytes]:
    said = dialler.start()
    for receiver in (listener, dialler, listener, dialler):
        said += receiver.receive(said[-1])
    return said


@pytest.mark.parametrize(("site", "is_link"), [("eu", False), ("us", True)])
def test_both_ends_prove_the_secret_without_sending_it(site, is_link):
    dialler, listener = end(True, site=site, is_link=is_link), end(False)
    assert b"secret" not in b"".join(shake(dialler, listener))
    assert dialler.is_done and listener.is_done
    assert listener.own.is_link is is_link


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"secrets": ("wrong", "link secret")}, "wrong-secret"),
        ({"secrets": ("", "")}, "wrong-secret"),
        ({"secrets": ("link secret", "link secret")}, "wrong-secret"),
        ({"secrets": ("site secret", "wrong"), "site": "us", "is_link": True}, "wrong-secret"),
        ({"secrets": ("wrong", "link secret"), "is_link": True}, "same-site"),
        ({"site": "us"}, "other-site"),
    ],
    ids=["wrong", "none", "link secret as peer", "wrong link", "link to own site", "foreign peer"],
)
def test_a_dialler_is_refused(options, code):
    dialler, listener = end(True, **options), end(False)
    with pytest.raises(HandshakeFailed) as caught:
        shake(dialler, listener)
    assert caught.value.code == code
    assert not (dialler.is_done or listener.is_done)


def test_a_listener_cannot_pass_by_echoing_the_proof():
    dialler = end(True)
    (proof,) = dialler.receive(end(False).receive(dialler.start()[0])[0])
    with pytest.raises(HandshakeFailed, match="secrets differ"):
        dialler.receive(proof)


def test_a_recorded_proof_does_not_work_again():
    hello, _, proof, _ = shake(end(True), end(False))
    listener = end(False)
    with pytest.raises(HandshakeFailed, match="out of order"):
        listener.receive(proof)
    listener.receive(hello)
    with pytest.raises(HandshakeFailed, match="secrets differ"):
        listener.receive(proof)


def test_a_newer_version_is_refused():
    reader = handshake.new_reader()
    reader.feed(b"MMQ-PEER" + (handshake.VERSION + 1).to_bytes(2, "big"))
    with pytest.raises(InvalidInput, match="Upgrade the older one"):
        reader.take()
