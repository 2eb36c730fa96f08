"""How flags, variables and the file become a node's settings."""

import codecs
from pathlib import Path

import pytest

from meshmq import InvalidInput
from meshmq.addresses import Address
from meshmq_node.base.settings import Settings
from meshmq_node.cli.nodes.configuration import OPTIONS, load
from tests.support.paths import ROOT

# For each key: what is written, and the setting that it must give.
SAMPLES = {
    "site": ("eu", "eu"),
    "name": ("eu1", "eu1"),
    "host": ("127.0.0.11", "127.0.0.11"),
    "data": ("/var/lib/meshmq", Path("/var/lib/meshmq")),
    "peer": ("a, b:7", (Address("a", 5551), Address("b", 7))),
    "link": ("[::1]:9,c", (Address("::1", 9), Address("c", 5551))),
    "advertise": ("eu1.example", Address("eu1.example", 5551)),
    "port": ("6000", 6000),
    "peer-port": ("6001", 6001),
    "http-port": ("6002", 6002),
    "max-body-bytes": ("20MB", 20_000_000),
    "memory-budget": ("1GiB", 2**30),
    "heartbeat-timeout": ("2.5", 2.5),
    "secret": ("s 1", "s 1"),
    "link-secret": ("s2", "s2"),
    "admin-password": ("pä", "pä"),
}


@pytest.fixture
def from_file(tmp_path):
    def read(content, flags=None, environment=None):
        path = tmp_path / "meshmq.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load({"config": [str(path)], **(flags or {})}, environment or {}).settings

    return read


def test_nothing_given_is_a_lone_node_on_loopback():
    loaded = load({}, {})
    assert (loaded.settings, loaded.log_level) == (Settings(), "info")
    assert loaded.settings.max_body_bytes == 10_000_000


@pytest.mark.parametrize("option", [o for o in OPTIONS if o.key in SAMPLES], ids=lambda o: o.key)
def test_every_setting_is_a_flag_a_variable_and_a_key(option, from_file):
    text, value = SAMPLES[option.key]
    wanted, underscored = Settings(**{option.field: value}), option.key.replace("-", "_")
    assert load({}, {f"MESHMQ_{underscored.upper()}": text}).settings == wanted
    assert from_file(f'{option.key} = "{text}"') == wanted
    assert from_file(f'{underscored} = "{text}"') == wanted
    assert option.is_secret or load({option.key: [text]}, {}).settings == wanted


def test_a_flag_beats_a_variable_which_beats_the_file(from_file):
    settings = from_file(
        'site = "file"\nname = "file"\nport = 1\npeers = ["file"]',
        {"site": ["flag"], "peer": ["one", "two"]},
        {"MESHMQ_SITE": "variable", "MESHMQ_NAME": "variable", "MESHMQ_PEERS": "variable"},
    )
    assert (settings.site, settings.name, settings.port) == ("flag", "variable", 1)
    assert [peer.host for peer in settings.peers] == ["one", "two"]


@pytest.mark.parametrize(
    "line", ['link = "a,b,c"', 'links = ["a,b", "c", "a"]', 'links = [["a", "b"], ["c"]]']
)
def test_a_list_may_be_written_in_several_ways(line, from_file):
    assert [link.host for link in from_file(line).links] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_the_file_may_come_from_windows(mark, encoding, from_file):
    content = mark + 'site = "eu"\r\n# São Paulo\r\nsecret = "é"\r\n'.encode(encoding)
    assert from_file(content) == Settings(site="eu", secret="é")


def test_a_variable_names_the_file_and_its_data_folder_is_beside_it(tmp_path):
    (tmp_path / "node.toml").write_text('data = "state"\nlog-level = "DEBUG"')
    loaded = load({}, {"MESHMQ_CONFIG": str(tmp_path / "node.toml")})
    assert (loaded.settings.data, loaded.log_level) == (tmp_path / "state", "debug")


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ("peer_prot = 1", ["'peer_prot'", "Did you mean 'peer_port'?"]),
        ("Htp-Port = 1", ["Did you mean 'http-port'?"]),
        ("[server]\nport = 1", ["'server'", "is a table"]),
        ("peer-port = 1\npeer_port = 2", ["'peer_port'", "repeats"]),
        ("port = true", ["'port'", "wrong kind"]),
        ("port = 70000", ["'port'", "'70000'", "1 to 65535"]),
        ("peers = [1]", ["'peers'", "in quotes"]),
        ("site = eu", ["is not TOML", "line 1"]),
        ('name = "a"\nsite =\xa0"eu"', ["no-break space in line 2"]),
        ('port = "5\xa0550"', ["'port'", "no-break space"]),
        ("site = \u201ceu\u201d", ["curly quotes in line 1"]),
        (b'site = "\xe9"', ["Save it as UTF-8"]),
    ],
)
def test_a_fault_in_the_file_is_named(content, parts, from_file):
    with pytest.raises(InvalidInput) as raised:
        from_file(content)
    assert all(part in str(raised.value) for part in ["meshmq.toml", *parts]), raised.value


@pytest.mark.parametrize(
    ("key", "text", "remedy"),
    [
        ("site", "e u", "letters, digits"),
        ("name", "-x", "letters, digits"),
        ("host", "127.0.0.1:5550", "--port"),
        ("host", "http://x", "host name"),
        ("port", "0", "1 to 65535"),
        ("mqtt-port", "x", "1 to 65535"),
        ("peer", "a:b", "HOST:PORT"),
        ("advertise", "0.0.0.0", "can reach"),
        ("max-body-bytes", "30000001", "at most 30MB"),
        ("memory-budget", "512", "at least 128MB"),
        ("max-body-bytes", "10.000", "such as 20MB"),
        ("heartbeat-timeout", "0.5", "1 to 3600"),
        ("heartbeat-timeout", "nan", "1 to 3600"),
        ("log-level", "loud", "debug, info"),
    ],
)
def test_a_bad_value_is_named_with_its_source_and_the_fix(key, text, remedy):
    variable = f"MESHMQ_{key.upper().replace('-', '_')}"
    for source, given in ((f"--{key}", ({key: [text]}, {})), (variable, ({}, {variable: text}))):
        with pytest.raises(InvalidInput) as raised:
            load(*given)
        assert raised.value.problem.message == f"{source} cannot be {text!r}."
        assert remedy in raised.value.problem.remedy


def test_a_port_cannot_serve_twice():
    with pytest.raises(InvalidInput, match="--port and the default of --http-port are both 8080"):
        load({"port": ["8080"]}, {})
    with pytest.raises(InvalidInput, match="MESHMQ_PEER_PORT and --amqp-port are both 7"):
        load({"amqp-port": ["7"]}, {"MESHMQ_PEER_PORT": "7"})


def test_the_advertised_port_is_by_default_this_nodes_peer_port():
    settings = load({"advertise": ["eu1"], "peer-port": ["7000"], "peer": ["eu2"]}, {}).settings
    assert (settings.address, settings.peers) == (("eu1", 7000), (("eu2", 5551),))


def test_empty_and_injected_variables_count_as_unset():
    injected = {
        "MESHMQ_PORT": "tcp://10.0.0.7:5550",
        "MESHMQ_HTTP_PORT": "tcp://10.0.0.8:8080",
        "MESHMQ_PORT_5550_TCP_ADDR": "10.0.0.7",
        "MESHMQ_SERVICE_HOST": "10.0.0.7",
        "MESHMQ_SERVICE_PORT": "5550",
        "MESHMQ_NAME": "/web/meshmq",
    }
    loaded = load({}, injected | {"MESHMQ_SITE": "", "MESHMQ_CONFIG": " "})
    assert (loaded.settings, loaded.misspelt) == (Settings(), {})


def test_a_misspelt_variable_is_pointed_out():
    assert load({}, {"MESHMQ_SECRT": "x"}).misspelt == {"MESHMQ_SECRT": "MESHMQ_SECRET"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "eu1.example"])
def test_an_address_beyond_loopback_needs_both_credentials(host):
    both = {"MESHMQ_SECRET": "s", "MESHMQ_ADMIN_PASSWORD": "p"}
    for missing in both:
        with pytest.raises(InvalidInput, match=f"Set {missing}, or"):
            load({"host": [host]}, both | {missing: ""})
    assert load({"host": [host]}, both).settings.host == host


@pytest.mark.parametrize("content", ["secret = 31337", "secret = x31337", "secert = '31337'"])
def test_no_error_repeats_a_secret(content, from_file):
    with pytest.raises(InvalidInput) as raised:
        from_file(content)
    assert "31337" not in str(raised.value)


def test_the_page_on_configuration_lists_every_setting():
    page = (ROOT / "docs" / "configuration.md").read_text("utf-8")
    assert [option.key for option in OPTIONS if f"{option.key}`" not in page] == []
