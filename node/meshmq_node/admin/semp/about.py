"""SEMP's `about` objects: the API's version, and the caller's access level."""

from collections.abc import Collection

from meshmq_node.admin.semp.attributes import Values, fixed
from meshmq_node.admin.semp.kinds import VPN_NAME, Kind, ObjectRef
from meshmq_node.admin.semp.vpns import visible_tenants
from meshmq_node.statemachine.access.users import ADMIN


class _ReadOnly(Kind):
    methods = ("GET",)

    async def read(self, ref: ObjectRef) -> Values | None:
        return {}


class _Api(_ReadOnly):
    collection = "api"
    # Terraform's provider refuses any other platform. The version is the one whose attributes are
    # served.
    attributes = fixed(platform="VMR", sempVersion="2.49")

    async def read(self, ref: ObjectRef) -> Values | None:
        return {name: each.default for name, each in self.attributes.items()}


class _UserVpns(_ReadOnly):
    collection = "msgVpns"
    keys = (VPN_NAME,)
    attributes = fixed(accessLevel="")

    def names(self, parent: ObjectRef) -> Collection[str]:
        return visible_tenants(parent)

    async def read(self, ref: ObjectRef) -> Values | None:
        if ref.name not in self.names(ref):
            return None
        login, access = ref.login, ref.services.gateway.access
        may_change = login.is_operator or access.rights(login).role == "admin"
        return {"accessLevel": "read-write" if may_change else "read-only"}


class _User(_ReadOnly):
    collection = "user"
    attributes = fixed(username="", globalAccessLevel="")
    children = (_UserVpns(),)

    async def read(self, ref: ObjectRef) -> Values | None:
        login = ref.login
        return {
            "username": login.user or (ADMIN if login.is_operator else login.account),
            "globalAccessLevel": "admin" if login.is_operator else "none",
        }


class About(_ReadOnly):
    collection = "about"
    children = _Api(), _User()
