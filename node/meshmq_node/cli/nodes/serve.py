"""`meshmq serve`, which runs a node."""

import contextlib
import os
import sys
from collections.abc import Iterator

import click

from meshmq.errors import MeshMQError, Problem
from meshmq_node.cli.common.platforms import require_posix
from meshmq_node.cli.nodes import configuration, node_options
from meshmq_node.tools import output

_FLAGS = [
    click.Option([f"--{option.key}"], help=option.help, is_flag=True)
    if option.is_switch
    else click.Option([f"--{option.key}"], metavar=option.metavar, help=option.help, multiple=True)
    for option in node_options.OPTIONS
    if not option.is_secret
]
# Libraries load these if they can, and a node is no worse without them. They take 12 MB.
_UNUSED_PACKAGES = (
    "cryptography",  # For PySyncObj.
    *("rich", "greenlet"),  # For structlog.
    *("bz2", "lzma"),  # For shutil.
    "frozenlist._frozenlist",  # For aiohttp's few fixed lists. It brings in the C++ library.
)


@contextlib.contextmanager
def _without_packages(*packages: str) -> Iterator[None]:
    """Make these packages fail to import, which saves the memory that they would take."""
    absent = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


@contextlib.contextmanager
def _without_system_authorities() -> Iterator[None]:
    """Hide the system's certificate authorities, which saves 2 MB.

    aiohttp reads them twice as it is imported, for TLS contexts that a node never uses.
    """
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        yield
    finally:
        del os.environ["SSL_CERT_FILE"]
        if given is not None:
            os.environ["SSL_CERT_FILE"] = given


@click.command(
    params=[*_FLAGS],
    epilog=output.examples(
        "meshmq serve",
        "meshmq serve --site eu --name eu1 --host 127.0.0.11 --data eu1 \\",
        "    --peer 127.0.0.11 --peer 127.0.0.12 --peer 127.0.0.13 --link 127.0.0.21",
        "meshmq serve --config meshmq.toml",
    ),
)
@click.option("--config", metavar="FILE", multiple=True, help="A TOML file of settings.")
@output.json_option
def serve(as_json: bool, **flags: tuple[str, ...] | bool) -> None:
    """Run a node. With no flags, it is a site of one that keeps its data in ./meshmq-data.

    Every setting is also a variable (--peer-port is MESHMQ_PEER_PORT) and a key of the file. A flag
    beats a variable, which beats the file.

    Secrets have a flag only for their file. Peers prove MESHMQ_SECRET, links prove
    MESHMQ_LINK_SECRET (by default the same), and the operator logs in as admin with
    MESHMQ_ADMIN_PASSWORD. Unless --host is a loopback address, the secret and the password are
    required. Certificates and secrets are read again when their files change.
    """
    require_posix("A node")
    by_key = {
        name.replace("_", "-"): ("true",) if isinstance(given, bool) else given
        for name, given in flags.items()
        if given
    }
    loaded = configuration.load(by_key, os.environ)

    # `meshmq --help` imports this module, and should not wait for the whole broker.
    with _without_packages(*_UNUSED_PACKAGES), _without_system_authorities():
        import structlog

        from meshmq_node.base import logs
        from meshmq_node.server import server
    from meshmq_node.base.context import Halt
    from meshmq_node.cluster.membership import Removed

    logs.configure(loaded.log_level, as_json=as_json)
    log = structlog.get_logger()
    for name, nearest in loaded.misspelt.items():
        log.warning("ignoring an unknown variable", variable=name, nearest=nearest)
    try:
        server.serve(loaded.settings)
    except Removed as removed:
        log.warning("removed from the site", reason=str(removed))
    except Halt as halt:
        raise MeshMQError(Problem("halted", str(halt))) from None
