"""Puts together all that a node shows its clients: the protocols, and the HTTP routes."""

from collections.abc import Callable
from functools import partial

from aiohttp.web import Application

from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_node.admin import semp
from meshmq_node.admin.api import (
    client_routes,
    definition_routes,
    dependents,
    http_routes,
    overview,
    queue_routes,
    rule_routes,
    site_routes,
    traffic,
    user_routes,
)
from meshmq_node.admin.api.calls import Tunnel
from meshmq_node.admin.console import files, session
from meshmq_node.admin.services.mesh import MeshManagement
from meshmq_node.admin.services.service import Management
from meshmq_node.admin.services.users import UserManagement
from meshmq_node.base.settings import Settings
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.protocols import rest
from meshmq_node.protocols.amqp import handler as amqp
from meshmq_node.protocols.mqtt import handler as mqtt
from meshmq_node.protocols.native import handler as native
from meshmq_node.transport import websockets
from meshmq_node.transport.http import auth, web
from meshmq_node.transport.http.cookies import Cookies
from meshmq_node.transport.sockets import HandlerFactory, Sockets


class Faces:
    def __init__(
        self,
        sockets: Sockets,
        connection_manager: ConnectionManager,
        settings: Callable[[], Settings],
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
        self.app: Application = web.application(auth.logins(gateway, cookies))
        offers = [
            websockets.WebSocketRoute("/mqtt", ("mqtt", "mqttv3.1"), self.starts["--mqtt-port"]),
            websockets.WebSocketRoute("/amqp", amqp.SUBPROTOCOLS, self.starts["--amqp-port"]),
        ]
        self.app.middlewares.insert(0, websockets.upgrades(sockets, offers))
        self.app.middlewares.insert(0, auth.origin_check(gateway, settings().host))
        mesh_management = MeshManagement(management, gateway, connection_manager)
        routes = [
            *tunnelled,
            *definition_routes.routes(management, gateway),
            *client_routes.routes(management, gateway),
            *of_users,
            *dependents.routes(management),
            *overview.routes(management, gateway.core),
            *traffic.routes(gateway, connection_manager),
            *site_routes.routes(management, mesh_management, gateway),
        ]
        http_routes.install(self.app, routes, gateway.core)
        rest.install(self.app, gateway)
        files.install(self.app)
        session.install(self.app, gateway, cookies)
        semp.install(self.app, management, users, gateway)


def _starts(gateway: Gateway, tunnel: Tunnel, timeout_s: float) -> dict[str, HandlerFactory]:
    """By the flag that names each one's port."""
    return {
        "--port": partial(
            native.NativeHandler, gateway, heartbeat_timeout_s=timeout_s, manage=tunnel
        ),
        "--mqtt-port": partial(mqtt.MqttHandler, gateway),
        "--amqp-port": partial(amqp.AmqpHandler, gateway, heartbeat_timeout_s=timeout_s),
    }
