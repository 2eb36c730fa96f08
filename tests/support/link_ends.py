"""One end of a connection between nodes, with a real ConnectionManager and no node around it."""

from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_mesh.handshake import Hello
from meshmq_mesh.keyring import Keyring, keys_of
from meshmq_mesh.network import Plane


class LinkEnd:
    """Like a node, sends one frame to a peer that comes up, and forgets a peer that goes down."""

    def __init__(self, name: str, site: str) -> None:
        hello = Hello(False, False, site, name, name, "127.0.0.1:1", 1, b"")
        self.manager = ConnectionManager(
            hello, "127.0.0.1", Keyring(keys_of("secret"), keys_of("secret"))
        )
        self.manager.start(self)
        self.plane = Plane.SITE
        self.heard, self.accepted, self.downs = [], [], 0

    def accept(self):
        self.accepted.append(self.manager.accept())
        return self.accepted[-1]

    def peer_up(self, peer):
        self.manager.send(peer.id, self.plane, b"greeting")
        self.manager.flush()

    def peer_down(self, peer):
        self.heard.clear()
        self.downs += 1

    def peer_frame(self, peer, plane, payload):
        self.heard.append(bytes(payload))

    def peer_drained(self):
        pass

    def address_reached(self, address, node):
        pass
