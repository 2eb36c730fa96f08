"""Secrets from files, the settings of TLS, and `meshmq certs`."""

import json
import os
import ssl

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization

from meshmq import InvalidInput, tls
from meshmq_node.base.settings import Settings
from meshmq_node.cli.nodes.configuration import load
from meshmq_node.cli.nodes.node_options import FILE_BY_SECRET
from meshmq_node.cli.program import program
from meshmq_node.transport.tls import contexts
from meshmq_node.transport.tls.authority import Authority

CREDENTIALS = {"MESHMQ_SECRET": "s", "MESHMQ_ADMIN_PASSWORD": "p"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["", "\n", " \r\n", "\n\n"])
def test_every_secret_comes_from_a_file_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "file").write_bytes(f"pä ss{ending}".encode(encoding))
    variables = {f"MESHMQ_{each.field.upper()}_FILE": "file" for each in FILE_BY_SECRET}
    loaded = load({}, variables)
    assert {getattr(loaded.settings, each.field) for each in FILE_BY_SECRET} == {"pä ss"}
    assert not loaded.misspelt and "pä ss" not in repr(loaded)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_secret_in_another_encoding_is_not_guessed_at(tmp_path, encoding):
    for secret in ("31337ä", "31337ä" if encoding == "cp1252" else "31337"):
        (tmp_path / "file").write_bytes(secret.encode(encoding))
        with pytest.raises(InvalidInput, match="not text in UTF-8") as raised:
            load({}, {"MESHMQ_SECRET_FILE": "file"})
        assert "31337" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot be read"), (b" \n", "empty"), (b"31337\1\xff", "not text"), (2**17, "64 KiB")],
)
def test_a_file_with_no_secret_stops_the_node(tmp_path, content, words):
    if content is not None:
        (tmp_path / "file").write_bytes(bytes(content))
    with pytest.raises(InvalidInput, match=f"MESHMQ_SECRET_FILE .*{words}") as raised:
        load({}, {"MESHMQ_SECRET_FILE": "file"})
    assert "31337" not in str(raised.value)


def test_a_secret_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:
        pipe.write("piped\n")
        pipe.close()
        assert load({"secret-file": [f"/dev/fd/{reading}"]}, {}).settings.secret == "piped"


def test_a_secret_and_its_file_are_one_setting(tmp_path):
    (folder := tmp_path / "etc").mkdir()
    (folder / "file").write_text("from the file")
    (folder / "node.toml").write_text(
        'secret-file = "file"\nlink-secret-for = ["us=file", "us=none"]\nallow-plain-links = true'
    )
    flags = {"config": ["etc/node.toml"]}
    settings = load(flags, {}).settings
    assert (settings.secret, settings.allow_plain_links) == ("from the file", True)
    assert settings.secrets_by_site == {"us": ("from the file",)}
    settings = load(flags, {"MESHMQ_SECRET": "x", "MESHMQ_ALLOW_PLAIN_LINKS": "no"}).settings
    assert (settings.secret, settings.secret_files, settings.allow_plain_links) == ("x", {}, False)
    with pytest.raises(InvalidInput, match="Keep one"):
        load({}, {"MESHMQ_SECRET": "x", "MESHMQ_SECRET_FILE": "etc/file"})


@pytest.mark.parametrize("kind", ["peer", "link"])
def test_off_loopback_other_nodes_need_tls_or_an_opt_in(kind):
    flags = {"host": ["192.0.2.1"], kind: ["192.0.2.2"]}
    with pytest.raises(InvalidInput, match="--allow-plain-links"):
        load(flags, CREDENTIALS)
    assert load(flags | {"allow-plain-links": ["true"]}, CREDENTIALS).settings.allow_plain_links
    assert load(flags | {"tls-cert": ["a"], "tls-ca": ["b"]}, CREDENTIALS).settings.tls_ca


@pytest.mark.parametrize("key", ["key", "ca", "client-ca", "peer-cert", "peer-key"])
def test_half_of_the_settings_is_refused_and_not_served_plain(key):
    with pytest.raises(InvalidInput, match="no effect without"):
        load({f"tls-{key}": ["file"]}, {})


def test_keys_and_authorities_are_read_as_people_keep_them(tmp_path):
    authority = Authority.create(tmp_path)
    certificate, key, _ = authority.issue("eu1", ["eu1"])
    locked = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"open"),
    )
    text = (certificate.read_bytes() + locked).replace(b"\n", b"\r\n")
    (both := tmp_path / "both.pem").write_bytes(b"\xef\xbb\xbf" + text)
    pem, ca = authority.path.read_text(), tmp_path / "saved"
    for content in (f"# Autorité\n{pem}".encode("utf-16"), ssl.PEM_cert_to_DER_cert(pem)):
        ca.write_bytes(content)
        loaded = contexts.load(Settings(tls_peer_cert=both, tls_ca=ca, tls_key_password="open"))
        assert loaded.clients is None and loaded.dialling and not contexts.self_check(loaded, "eu1")
    for settings, words in (
        (Settings(tls_cert=both), "password is missing or wrong"),
        (Settings(tls_cert=key, tls_key=certificate), "holds no certificate"),
        (Settings(tls_cert=certificate), "holds no private key"),
    ):
        with pytest.raises(InvalidInput, match=words):
            contexts.load(settings)


def certs(*words):
    return CliRunner().invoke(program, ["certs", *words])


def test_certs_makes_what_nodes_accept_and_overwrites_nothing_unasked(tmp_path):
    made = json.loads(certs("node", "eu1", "*.example.com,192.0.2.1", "--json").stdout)
    files = {f"tls-{key}": [made[key]] for key in ("cert", "key", "ca")}
    loaded = contexts.load(load(files, {}).settings)
    for context in (loaded.dialling, loaded.listening):
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # As Python 3.13's clients do.
    for host in ("eu1", "a.example.com", "192.0.2.1", "localhost", "127.0.0.1", "::1"):
        assert contexts.self_check(loaded, host) is None
    assert "mismatch" in contexts.self_check(loaded, "192.0.2.2")

    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "certs").iterdir()}

    before = contents()
    for words in ("authority", "node eu1", "client eu1", "node CA --replace", "node a a:5551"):
        assert certs(*words.split()).exit_code in (1, 2)
    assert contents() == before
    assert certs("node", "eu1", "--replace").exit_code == certs("client", "../é").exit_code == 0
    assert contexts.self_check(contexts.load(load(files, {}).settings), "192.0.2.1") is None
    after = contents()
    assert after["ca.key"] == before["ca.key"] and after["eu1.key"] != before["eu1.key"]
    assert [path.name for path in tmp_path.iterdir()] == ["certs"] and len(after) == 6
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("certs/*.key")} == {0o600}


def test_a_client_reads_renewed_files(tmp_path):
    authority = Authority.create(tmp_path)
    files = tls.Files(str(authority.path), *map(str, authority.issue("alice")[:2]))
    context = tls.client_context(files)
    assert tls.client_context(files) is context
    authority.issue("alice", replace=True)
    assert tls.client_context(files) is not context
