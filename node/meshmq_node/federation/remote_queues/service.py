"""`RemoteQueues`: both ends of remote queues, since a site may have some and be home to others."""

from meshmq import wire
from meshmq_mesh.frames import SiteToSite
from meshmq_mesh.router import Router
from meshmq_node.cluster.batching import Batcher
from meshmq_node.cluster.message_reader import MessageReader
from meshmq_node.cluster.node_status import NodeStatus
from meshmq_node.delivery.consumers import Consumers
from meshmq_node.federation.remote_queues import frames
from meshmq_node.federation.remote_queues.fences import FenceTimer
from meshmq_node.federation.remote_queues.home import Home
from meshmq_node.federation.remote_queues.inquiries import Inquiries
from meshmq_node.federation.remote_queues.remote import Remote


class RemoteQueues:
    def __init__(
        self,
        status: NodeStatus,
        router: Router,
        batcher: Batcher,
        reader: MessageReader,
        consumers: Consumers,
    ) -> None:
        self.remote = Remote(status, router, reader, consumers)
        self.home = Home(status, router, batcher, consumers)
        self.inquiries = Inquiries(status, router)
        self._fence_timer = FenceTimer(status, batcher)
        consumers.bind_remote = self.remote.bind

    def receive(self, frame: SiteToSite) -> None:
        """Raises InvalidInput."""
        site = frame.origin.site
        match content := wire.decode(frames.decoder, frame.payload):
            case frames.ToHome():
                self.home.receive(site, content)
            case frames.FromHome():
                self.remote.receive(site, content)
            case frames.Question():
                self.home.receive_question(site, content)
            case frames.Answer():
                self.inquiries.receive(site, content)

    def step(self) -> bool:
        """Call before `Consumers.pump`. Returns whether more could be sent at once."""
        self._fence_timer.step()
        self.inquiries.step()
        self.home.step()
        return self.remote.step()

    def flush(self) -> None:
        """Call after `Consumers.pump`, to send in few frames all that the step has posted."""
        self.home.flush()
        self.remote.flush()
