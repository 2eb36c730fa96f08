"""Puts together all that a node shows its clients: the protocols, and the HTTP routes."""

from collections.abc import Callable
from functools import partial

from aiohttp.web import Application

from mesh.switchboard import Switchboard
from node import guard, web
from node.admin import (
    api,
    client_routes,
    definition_routes,
    dependents,
    overview,
    queue_routes,
    rule_routes,
    semp,
    site_routes,
    traffic,
    user_routes,
)
from node.admin.calls import Tunnel
from node.admin.mesh import MeshManagement
from node.admin.service import Management
from node.admin.users import UserManagement
from node.console import files, session
from node.gateway import Gateway
from node.protocols import rest, websockets
from node.protocols.amqp import conversation as amqp
from node.protocols.mqtt import conversation as mqtt
from node.protocols.native import conversation as native
from node.protocols.sockets import Sockets, Start
from node.security.cookies import Cookies
from node.settings import Settings


class Faces:
    def __init__(
        self, sockets: Sockets, switchboard: Switchboard, settings: Callable[[], Settings]
    ) -> None:
        """`settings` gives the present ones, since secrets are replaced while a node runs."""
        gateway = sockets.gateway
        management = Management(gateway)
        users = UserManagement(management, gateway)
        # The native client reaches these through its own connection as well.
        tunnelled = queue_routes.routes(management, gateway)
        tunnelled += rule_routes.routes(management, gateway)
        of_users = user_routes.routes(users)
        whoami = [each for each in of_users if each.path == "whoami"]
        tunnel = Tunnel(tunnelled + whoami, gateway.access)
        self.starts = _starts(gateway, tunnel, settings().heartbeat_timeout)

        cookies = Cookies(gateway.core, settings)
        self.app: Application = web.application(guard.logins(gateway, cookies))
        offers = [
            websockets.Offer("/mqtt", ("mqtt", "mqttv3.1"), self.starts["--mqtt-port"]),
            websockets.Offer("/amqp", amqp.SUBPROTOCOLS, self.starts["--amqp-port"]),
        ]
        self.app.middlewares.insert(0, websockets.upgrades(sockets, offers))
        self.app.middlewares.insert(0, guard.against_pages(gateway, settings().host))
        mesh_management = MeshManagement(management, gateway, switchboard)
        routes = [
            *tunnelled,
            *definition_routes.routes(management, gateway),
            *client_routes.routes(management, gateway),
            *of_users,
            *dependents.routes(management),
            *overview.routes(management, gateway.core),
            *traffic.routes(gateway, switchboard),
            *site_routes.routes(management, mesh_management, gateway),
        ]
        api.install(self.app, routes, gateway.core)
        rest.install(self.app, gateway)
        files.install(self.app)
        session.install(self.app, gateway, cookies)
        semp.install(self.app, management, users, gateway)


def _starts(gateway: Gateway, tunnel: Tunnel, timeout_s: float) -> dict[str, Start]:
    """By the flag that names each one's port."""
    return {
        "--port": partial(
            native.Conversation, gateway, heartbeat_timeout_s=timeout_s, manage=tunnel
        ),
        "--mqtt-port": partial(mqtt.Conversation, gateway),
        "--amqp-port": partial(amqp.Conversation, gateway, heartbeat_timeout_s=timeout_s),
    }
