"""Puts together all that a node shows its clients: the protocols, and the HTTP routes.

The management services never see the core. Each is handed here the few parts of it that it uses.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from aiohttp.web import Application

from meshmq_consensus.disk import FileDisk
from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_node.admin import semp
from meshmq_node.admin.api import (
    backup,
    client_routes,
    definition_routes,
    dependent_routes,
    exchange_routes,
    http_server,
    overview_routes,
    queue_routes,
    retirement_routes,
    rule_routes,
    salvage_routes,
    site_routes,
    standby_routes,
    traffic_routes,
    user_routes,
)
from meshmq_node.admin.api.calls import Download, Route, Tunnel
from meshmq_node.admin.console import files, session
from meshmq_node.admin.metrics import route as metrics
from meshmq_node.admin.services.clients import ClientManagement
from meshmq_node.admin.services.management import Management
from meshmq_node.admin.services.mesh import MeshManagement
from meshmq_node.admin.services.nodes import NodeManagement
from meshmq_node.admin.services.salvage import SalvageManagement
from meshmq_node.admin.services.standby import StandbyManagement
from meshmq_node.admin.services.tenants import TenantManagement
from meshmq_node.admin.services.tracing import TraceManagement
from meshmq_node.admin.services.users import UserManagement
from meshmq_node.base.counters import Durations
from meshmq_node.base.settings import Settings
from meshmq_node.core.node import Core
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.protocols import rest
from meshmq_node.protocols.native import handler as native
from meshmq_node.transport import websockets
from meshmq_node.transport.http import auth, web
from meshmq_node.transport.http.cookies import Cookies
from meshmq_node.transport.protocol_choice import ProtocolChoice
from meshmq_node.transport.protocol_handler import ClientSocket, ProtocolHandler
from meshmq_node.transport.sockets import HandlerFactory, Sockets
from meshmq_node.transport.throttles import Throttles

if TYPE_CHECKING:
    from meshmq_node.admin.metrics.collector import MetricsCollector

# Some clients of AMQP 0-9-1 send the second, which is the header of 0-9.
_AMQP091_HEADERS = b"AMQP\x00\x00\x09\x01", b"AMQP\x01\x01\x00\x09"


class Wiring:
    def __init__(
        self,
        core: Core,
        sockets: Sockets,
        connection_manager: ConnectionManager,
        settings: Callable[[], Settings],
    ) -> None:
        """`settings` gives the current settings, since secrets can change while a node runs."""
        gateway = sockets.gateway
        management = Management(gateway, core.status, core.propagation, core.jobs, core.reader)
        users = UserManagement(management, gateway)
        # The native client reaches these through its own connection as well.
        tunnelled = queue_routes.routes(management, gateway)
        tunnelled += exchange_routes.routes(management)
        tunnelled += rule_routes.routes(management, gateway, core.router)
        of_users = user_routes.routes(users)
        whoami = [each for each in of_users if each.path == "whoami"]
        tunnel = Tunnel(tunnelled + whoami, gateway.access)
        self.handler_factories = _handler_factories(gateway, tunnel, settings().heartbeat_timeout)

        cookies = Cookies(gateway, settings)
        self.app: Application = web.application(auth.login_check(gateway, cookies))
        offers = [
            websockets.WebSocketRoute(
                "/mqtt", ("mqtt", "mqttv3.1"), self.handler_factories["--mqtt-port"]
            ),
            websockets.WebSocketRoute(
                "/amqp", ("amqp", "AMQPWSB10"), self.handler_factories["--amqp-port"]
            ),
        ]
        self.app.middlewares.insert(0, websockets.upgrades(sockets, offers))
        self.app.middlewares.insert(0, auth.origin_check(gateway, settings().host))
        clients = ClientManagement(management, gateway, core.membership_manager, connection_manager)
        survey = traffic_routes.TrafficSurvey(gateway, core.status, core.router, connection_manager)
        core.peer_frames.on_clients_frame, core.on_traffic_frame = clients.receive, survey.receive
        routes = [
            *tunnelled,
            *definition_routes.routes(management, gateway, core.machine),
            *client_routes.routes(clients),
            *of_users,
            *dependent_routes.routes(management),
            *overview_routes.routes(management, core.link_state),
            *retirement_routes.routes(management, gateway, core.link_state),
            *traffic_routes.routes(survey),
            *salvage_routes.routes(SalvageManagement(management, gateway, core.batcher)),
            *_site_routes(core, gateway, management, connection_manager),
            *standby_routes.routes(
                StandbyManagement(gateway, core.status, core.membership_manager, core.standby)
            ),
        ]
        http_server.install(self.app, routes, core.status)
        rest.install(self.app, gateway)
        files.install(self.app)
        session.install(self.app, gateway, cookies)
        semp.install(self.app, management, users, gateway)


def install_metrics(
    app: Application,
    core: Core,
    gateway: Gateway,
    connection_manager: ConnectionManager,
    throttles: Throttles,
    disk: FileDisk,
    syncs: Durations,
) -> None:
    def add_node_metrics(collector: "MetricsCollector") -> None:
        # This loads the Prometheus library, which a node that is never scraped does without.
        from meshmq_node.admin.metrics import node_metrics, remote_queue_metrics, standby_metrics

        node_metrics.add_traffic(collector, gateway, core.fan_out, core.router, core.subscribers)
        node_metrics.add_load(collector, gateway, throttles)
        node_metrics.add_site(
            collector, core.status, core.replica, core.membership_manager, core.upgrade
        )
        remote_queue_metrics.add(collector, core.remote_queues, core.router)
        standby_metrics.add(collector, core.status, core.standby.view())
        node_metrics.add_commits(collector, core.batcher.waits)
        node_metrics.add_disk(collector, core.replica, disk)
        node_metrics.add_mesh(
            collector, core.status, core.router, connection_manager.describe_links()
        )
        node_metrics.add_syncs(collector, syncs)
        collector.add_process()

    metrics.install(app, gateway, core.status, add_node_metrics)


def _site_routes(
    core: Core, gateway: Gateway, management: Management, connection_manager: ConnectionManager
) -> list[Route]:
    return site_routes.routes(
        TenantManagement(management),
        NodeManagement(
            management, gateway, core.replica, core.membership_manager, core.upgrade, core.standby
        ),
        MeshManagement(management, gateway, connection_manager, core.router, core.fan_out),
        TraceManagement(management, gateway, core.tracer, core.router),
        Download(partial(backup.send, management, core.replica, core.report_damage)),
    )


def _handler_factories(
    gateway: Gateway, tunnel: Tunnel, timeout_s: float
) -> dict[str, HandlerFactory]:
    """Return each protocol's handler factory, by the option that names its port.

    MQTT and each version of AMQP take about 1 MB, so each is loaded when its first client connects.
    """

    def mqtt(socket: ClientSocket) -> ProtocolHandler:
        from meshmq_node.protocols.mqtt.handler import MqttHandler

        return MqttHandler(gateway, socket)

    def amqp(socket: ClientSocket) -> ProtocolHandler:
        from meshmq_node.protocols.amqp.handler import AmqpHandler

        return AmqpHandler(gateway, socket, timeout_s)

    def amqp091(socket: ClientSocket) -> ProtocolHandler:
        from meshmq_node.protocols.amqp091.handler import Amqp091Handler

        return Amqp091Handler(gateway, socket)

    return {
        "--port": partial(
            native.NativeHandler, gateway, heartbeat_timeout_s=timeout_s, manage=tunnel
        ),
        "--mqtt-port": mqtt,
        "--amqp-port": partial(ProtocolChoice, dict.fromkeys(_AMQP091_HEADERS, amqp091), amqp),
    }
