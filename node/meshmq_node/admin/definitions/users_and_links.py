"""Builds users, profiles and links from a file. Passwords and secrets are stored only as hashes."""

from msgspec.structs import asdict, replace

from meshmq.errors import invalid
from meshmq_mesh.keyring import Keys
from meshmq_node.admin.services import checks, users
from meshmq_node.admin.services.link_secrets import LinkRequest
from meshmq_node.admin.services.users import ProfileChanges, UserChanges
from meshmq_node.statemachine import commands
from meshmq_node.statemachine.access.users import Profile, User
from meshmq_node.statemachine.settings import LinkSettings
from meshmq_node.statemachine.state import State


class KeyedLink(LinkSettings, frozen=True):
    secret_hash: Keys = ()


def check_profile(name: str, changes: ProfileChanges) -> Profile:
    users.check_name(name, "profile")
    users.check_patterns(changes)
    return Profile(**users.given_fields(changes))


async def prepare_user(changes: UserChanges, old: User | None) -> User:
    hashes = await changes.hashes_for(old)
    return User(**changes.other_fields() | hashes._asdict())


def links(state: State) -> dict[str, KeyedLink]:
    return {
        name: KeyedLink(**asdict(settings), secret_hash=state.link_keys.get(name, ()))
        for name, settings in state.links.items()
    }


def check_link(name: str, request: LinkRequest) -> LinkRequest:
    request.keys()
    return replace(request, addresses=checks.link(name, request.settings).addresses)


async def prepare_link(request: LinkRequest, old: KeyedLink | None) -> KeyedLink:
    if (keys := request.keys()) is None:
        keys = old.secret_hash if old else ()
    if not (request.addresses or keys):
        remedy = "List the other site's nodes or, if it does the dialling, give the secret."
        raise invalid("setting", "The link has neither addresses nor a secret.", remedy)
    return KeyedLink(**asdict(request.settings), secret_hash=keys)


def put_link(_: str, name: str, link: KeyedLink | None) -> commands.PutLink:
    if link is None:
        return commands.PutLink(name, None)
    settings = asdict(link)
    keys = settings.pop("secret_hash")
    return commands.PutLink(name, LinkSettings(**settings), keys)
