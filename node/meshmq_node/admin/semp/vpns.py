"""SEMP's message VPNs, which are stored as tenants."""

from collections.abc import Collection, Mapping

from msgspec.structs import asdict

from meshmq import topics
from meshmq_node.admin.semp import errors, stored_only, unsupported
from meshmq_node.admin.semp.acl_profiles import AclProfiles
from meshmq_node.admin.semp.attributes import (
    MEGABYTE,
    MEGABYTES_MAX,
    Attribute,
    EffectiveValue,
    Translation,
    Values,
    megabytes,
    one_of,
)
from meshmq_node.admin.semp.clients import ClientProfiles, ClientUsernames
from meshmq_node.admin.semp.delivery_points import DeliveryPoints
from meshmq_node.admin.semp.kinds import VPN_NAME, Change, Kind, ObjectRef
from meshmq_node.admin.semp.queues import Queues, TopicEndpoints
from meshmq_node.admin.semp.replay_logs import ReplayLogs
from meshmq_node.gateway.security import permissions
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import tenant_deletion
from meshmq_node.statemachine.settings import TenantSettings

_SUBSCRIPTIONS_DEFAULT = 500_000
_CONNECTIONS_DEFAULT = 200_000  # The most that SEMP takes. It stands for no limit.
_SERVICES = "Amqp", "Mqtt", "RestIncoming", "Smf", "Web"  # The native protocol stands for SMF.
_PLAIN = *(f"service{each}PlainTextEnabled" for each in _SERVICES), "serviceMqttWebSocketEnabled"
_TLS = *(f"service{each}TlsEnabled" for each in _SERVICES), "serviceMqttTlsWebSocketEnabled"
_MESH_SWITCHES = "dmrEnabled", "exportSubscriptionsEnabled"
_CERTIFICATES, _TOKENS = "authenticationClientCertEnabled", "authenticationOauthEnabled"
_ATTRIBUTES = unsupported.VPN | {
    "enabled": Attribute(False),
    "maxMsgSpoolUsage": Attribute(0, maximum=MEGABYTES_MAX),
    "maxConnectionCount": Attribute(_CONNECTIONS_DEFAULT, minimum=1),
    "maxSubscriptionCount": Attribute(_SUBSCRIPTIONS_DEFAULT, minimum=1),
    "authenticationBasicType": one_of("internal", "ldap", "radius", "none"),
    **dict.fromkeys((*_PLAIN, *_TLS, *_MESH_SWITCHES, _CERTIFICATES, _TOKENS), Attribute(False)),
}


def _to_settings(values: Values) -> Values:
    connections, subscriptions = values["maxConnectionCount"], values["maxSubscriptionCount"]
    return {
        "clients_paused": not values["enabled"],
        "max_bytes": values["maxMsgSpoolUsage"] * MEGABYTE or TenantSettings().max_bytes,
        "max_connections": None if connections == _CONNECTIONS_DEFAULT else connections,
        "max_subscriptions": None if subscriptions == _SUBSCRIPTIONS_DEFAULT else subscriptions,
    }


def _from_settings(settings: Values) -> Values:
    return {
        "enabled": not settings["clients_paused"],
        "maxMsgSpoolUsage": megabytes(settings["max_bytes"]),
        "maxConnectionCount": settings["max_connections"] or _CONNECTIONS_DEFAULT,
        "maxSubscriptionCount": settings["max_subscriptions"] or _SUBSCRIPTIONS_DEFAULT,
    }


_TRANSLATION = Translation(_ATTRIBUTES, _to_settings, _from_settings)


def visible_tenants(ref: ObjectRef) -> list[str]:
    login, tenants = ref.login, ref.state.tenants
    return [name for name in tenants if login.is_operator or name == login.tenant]


class Vpns(Kind):
    collection = "msgVpns"
    keys = (VPN_NAME,)
    attributes = _ATTRIBUTES
    monitor_attributes = "state", "msgSpoolUsage"
    children = (
        AclProfiles(),
        ClientProfiles(),
        ClientUsernames(),
        DeliveryPoints(),
        Queues(),
        ReplayLogs(),
        TopicEndpoints(),
        *stored_only.KINDS,
        *unsupported.KINDS,
    )

    def names(self, parent: ObjectRef) -> Collection[str]:
        return visible_tenants(parent)

    async def read(self, ref: ObjectRef) -> Values | None:
        if (tenant := ref.state.tenants.get(ref.name)) is None:
            return None
        return _TRANSLATION.read(asdict(tenant.settings), tenant.semp_notes.of("tenant").get(""))

    def effective_values(self, ref: ObjectRef) -> Mapping[str, EffectiveValue]:
        state = ref.state
        listeners, tenant = ref.services.gateway.listeners, state.tenants.get(ref.name)
        of_ports = "Every VPN is served at the node's ports, which use TLS if it has a --tls-cert."
        of_mesh = "The site has links. To keep messages in, use its export list."
        is_linked = bool(state.links) or any(each.is_known for each in state.sites.values())
        has_oauth = tenant is not None and tenant.settings.oauth is not None
        return {
            **dict.fromkeys(_PLAIN, EffectiveValue(listeners.plain, of_ports, (True,))),
            **dict.fromkeys(_TLS, EffectiveValue(listeners.tls, of_ports, (True,))),
            **dict.fromkeys(_MESH_SWITCHES, EffectiveValue(is_linked, of_mesh, (True,))),
            _CERTIFICATES: EffectiveValue(
                listeners.client_certificates, "It follows the node's --tls-client-ca.", (True,)
            ),
            _TOKENS: EffectiveValue(
                has_oauth, "It follows the tenant's oauth, which /api/v1 sets.", (True,)
            ),
            # Some clients send "none" by default. It is accepted, but passwords are still checked.
            "authenticationBasicType": EffectiveValue(
                "internal", "There is no LDAP or RADIUS.", ("none",)
            ),
        }

    def monitor_values(self, ref: ObjectRef) -> Values:
        tenant = ref.tenant
        return {
            "state": "down" if tenant.settings.clients_paused else "up",
            "msgSpoolUsage": tenant.queued_bytes + tenant.outbox_bytes,
        }

    async def write(self, ref: ObjectRef, old: Values | None, new: Values) -> Change:
        permissions.check_operator(ref.login)
        topics.check_name(ref.name, "tenant")
        changes = _TRANSLATION.changes(old, new)
        only = None if old is None else list(changes)
        note = "tenant", "", _TRANSLATION.note(new)
        return Change([commands.PutTenant(ref.name, TenantSettings(**changes), only)], [note])

    async def remove(self, ref: ObjectRef, old: Values) -> Change:
        """Refuse while the VPN holds messages, because SEMP has no way to confirm their loss."""
        permissions.check_operator(ref.login)
        if count := sum(tenant_deletion.messages_of(ref.state, ref.tenant).values()):
            remedy = "Empty it first, or delete the tenant through /api/v1 and agree to the loss."
            raise errors.not_allowed(f"The VPN still holds messages: {count:,}.", remedy)
        return Change([commands.DeleteTenant(ref.name, 0)])
