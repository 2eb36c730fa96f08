"""The secrets that a node proves and accepts."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from meshmq.addresses import Address

Keys = tuple[bytes, ...]  # More than one while a secret is being replaced.

KEYS_MAX = 4


def keys_of(*secrets: str) -> Keys:
    """Hash secrets into keys, so that a site that stores a key reveals no reused password."""
    encoded = (secret.encode(errors="surrogateescape") for secret in dict.fromkeys(secrets))
    return tuple(hashlib.sha256(b"MeshMQ key " + each).digest() for each in encoded)


@dataclass(frozen=True, slots=True, repr=False)
class Keyring:
    peers: Keys
    links: Keys  # For links to sites that have no entry in `by_site`.
    by_site: Mapping[str, Keys] = field(default_factory=dict)
    # The site that must answer at each address.
    site_at: Mapping[Address, str] = field(default_factory=dict)

    def keys_for(self, site: str, *, is_link: bool) -> Keys:
        return self.by_site.get(site, self.links) if is_link else self.peers
