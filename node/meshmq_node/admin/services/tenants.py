"""Management of tenants. Methods raise MeshMQError."""

from msgspec.structs import asdict

from meshmq import topics
from meshmq.errors import MeshMQError
from meshmq_node.admin.services.management import Document, Management
from meshmq_node.admin.services.paging import WHOLE_LIST, Page
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.apply import tenant_deletion
from meshmq_node.statemachine.settings import TenantSettings
from meshmq_node.statemachine.tenant import Tenant
from meshmq_node.transport.oauth import tokens


class TenantManagement:
    def __init__(self, management: Management) -> None:
        self._management = management
        self._status = management.status

    async def tenants(self, page: Page = WHOLE_LIST, only: str | None = None) -> Document:
        await self._management.catch_up()
        tenants = self._status.state.tenants
        return page.render(
            "tenants",
            [each for each in tenants if only in (None, each)],
            lambda name: _describe_tenant(tenants[name]),
        )

    async def tenant(self, name: str) -> Document:
        topics.check_name(name, "tenant")
        await self._management.catch_up()
        return _describe_tenant(self._management.find_tenant(name))

    async def put_tenant(
        self, name: str, settings: TenantSettings, only: list[str] | None = None
    ) -> Document:
        """With `only`, the tenant must exist, and keeps its other settings."""
        topics.check_name(name, "tenant")
        if settings.oauth is not None:
            tokens.check_settings(settings.oauth)
        await self._management.commit(commands.PutTenant(name, settings, only))
        await self._management.wait_for_nodes()
        return _describe_tenant(self._management.find_tenant(name))

    async def delete_tenant(self, name: str, discard_max: int, *, dry_run: bool) -> Document:
        """Report what is deleted with the tenant. Refuse to destroy over `discard_max` messages."""
        topics.check_name(name, "tenant")
        await self._management.catch_up()
        tenant = self._management.find_tenant(name)
        if name == topics.DEFAULT_TENANT:
            raise MeshMQError(tenant_deletion.PROTECTED)
        messages = tenant_deletion.messages_of(self._status.state, tenant)
        document = {
            "name": name,
            "dry_run": dry_run,
            "queues": len(tenant.queues) - 1,
            "users": len(tenant.users),
            "mqtt_sessions": len(tenant.mqtt.sessions),
            "messages": messages,
            "deleted_messages": sum(messages.values()),
        }
        if not dry_run:
            deleted = await self._management.commit(commands.DeleteTenant(name, discard_max))
            document["deleted_messages"] = deleted
            await self._management.wait_for_nodes()
        return document


def _describe_tenant(tenant: Tenant) -> Document:
    return {
        "name": tenant.name,
        **asdict(tenant.settings),
        "bytes": tenant.queued_bytes + tenant.outbox_bytes,
        "queues": len(tenant.queues),
        "mqtt": {
            "sessions": len(tenant.mqtt.sessions),
            "connected": sum(bool(each.node) for each in tenant.mqtt.sessions.values()),
            "retained_messages": tenant.mqtt.retained.count,
            "retained_bytes": tenant.mqtt.retained.bytes,
            "counters": asdict(tenant.mqtt.counters),
        },
    }
