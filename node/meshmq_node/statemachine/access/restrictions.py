"""Enforces what only SEMP can set: a client profile's switches, and rules by address or share name.

SEMP keeps these in its notes, under the keys below. Version 1 stored some of the same attributes
without enforcing them, so the attributes' own names cannot be the keys.
"""

from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import quote, unquote

from meshmq import topics
from meshmq.errors import Problem, quoted
from meshmq_node.statemachine.access.patterns import Patterns
from meshmq_node.statemachine.queues.kinds import QueueKind, kind_of
from meshmq_node.statemachine.semp_notes import Attributes, SempNotes

DENIED = "_denied"  # In a client profile: a list of the abilities below.
ADDRESSES = "_addresses"  # In an ACL profile: whether it allows by default, and its exceptions.
SHARE_NAMES = "_shareNames"  # In an ACL profile: patterns, as in its other lists.

SEND = "publish persistent messages"
RECEIVE = "consume from queues"
CREATE_TEMPORARY = "make temporary queues"
CREATE_DURABLE = "make topic endpoints"
PUBLISH_UNMATCHED = "publish persistent messages that no queue takes"
SHARE = "use shared subscriptions"
TRANSACT = "use transactions"


class Restrictions:
    """The restrictions on one user."""

    def __init__(self, client_profile: Attributes, acl_profile: Attributes, user: str) -> None:
        self._denied = frozenset(client_profile.get(DENIED, ()))
        self._allows_other_addresses, networks = acl_profile.get(ADDRESSES, (True, ()))
        self._networks = [ip_network(each, strict=False) for each in networks]
        names = acl_profile.get(SHARE_NAMES)
        self._share_names = None if names is None else Patterns(tuple(names), user)

    def refuse(self, ability: str) -> Problem | None:
        if ability not in self._denied:
            return None
        return _denied(ability, "An administrator can allow it in its SEMP client profile.")

    def refuse_address(self, source: str) -> Problem | None:
        """Check a client's address. Work done in a user's name, such as a rule, has no address."""
        if not source or (self._allows_other_addresses and not self._networks):
            return None
        if self._admits(source):
            return None
        remedy = "An administrator can allow it in its SEMP ACL profile's clientConnectExceptions."
        return Problem("login-failed", f"This user may not connect from {source}.", remedy)

    def _admits(self, source: str) -> bool:
        try:
            address = ip_address(source)
        except ValueError:
            return False
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return bool(self._allows_other_addresses != any(address in each for each in self._networks))

    def refuse_share(self, subscription: str) -> Problem | None:
        if not (share := topics.share_of(subscription)):
            return None
        return self._refuse_share_name(share.split("/")[1])

    def _refuse_share_name(self, name: str) -> Problem | None:
        # MQTT's share names arrive percent-encoded, and other protocols' as they were written.
        if self._share_names and not all(map(self._share_names.allows, {name, unquote(name)})):
            remedy = "An administrator can allow it in its SEMP ACL profile."
            return _denied(f"use the share name {quoted(name)}", remedy)
        return self.refuse(SHARE)

    def refuse_binding(self, name: str, *, is_new: bool) -> Problem | None:
        """Check whether the user may bind to a queue.

        MQTT's own queues hold only what the user may subscribe to, so they do not need RECEIVE.
        """
        kind = kind_of(name)
        if kind is QueueKind.MQTT_GROUP:
            # The queue's name starts with the share's, unless that is so long that it was cut.
            share, slash, _ = kind.short_name(name).partition("%2F")
            return (
                self._refuse_share_name(quote(unquote(share), safe=""))
                if slash
                else self.refuse(SHARE)
            )
        if kind.is_mqtt:
            return None
        creation = CREATE_DURABLE if kind is QueueKind.TOPIC_ENDPOINT else CREATE_TEMPORARY
        return self.refuse(RECEIVE) or (self.refuse(creation) if is_new else None)


NONE = Restrictions({}, {}, "")


def of_user(notes: SempNotes, account: str, profile: str | None, user: str) -> Restrictions:
    name = notes.of("user").get(account, {}).get("clientProfileName", "default")
    client_profile = notes.of("client-profile").get(name, {})
    acl_profile = notes.of("profile").get(profile or "", {})
    is_restricted = DENIED in client_profile or acl_profile.keys() & {ADDRESSES, SHARE_NAMES}
    return Restrictions(client_profile, acl_profile, user) if is_restricted else NONE


def _denied(action: str, remedy: str) -> Problem:
    message = f"This user may not {action}. Nothing was stored or changed."
    return Problem("not-authorized", message, remedy)
