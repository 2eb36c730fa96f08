"""How a node's ports for clients are set up."""

from typing import NamedTuple


class Listeners(NamedTuple):
    plain: bool = True
    tls: bool = False
    client_certificates: bool = False
