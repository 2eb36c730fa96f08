"""Simulated TCP connections between hosts. A cut connection stalls, and is closed only later."""

from itertools import combinations

from meshmq_mesh.network import Peer, Plane

SUPERVISE_S = 0.25
SILENCE_S = 3.0
QUIET_S = 1.0


class End:
    """One host's end of a connection."""

    def __init__(self, host, now):
        self.host = host
        self.life = host.life
        self.node = host.core.me.id
        self.other = None
        self.is_open = True
        self.opened_at = self.heard_at = now
        self.is_quiet = False
        self.stalled = []  # Frames for this end that a cut holds up.
        self.arrives_at = {False: now, True: now}  # When the last frame arrives, by urgency.


class Port:
    """The network interface through which one node's core sends."""

    def __init__(self, network):
        self.ends = {}
        self._network = network

    def send(self, peer, plane, payload, *, urgent=False):
        if (end := self.ends.get(peer)) is not None:
            self._network.carry(end.other, plane, payload, urgent)

    def is_congested(self, peer):
        return peer not in self.ends

    is_jammed = is_congested

    def count(self, peer, what, amount):
        pass

    def refuse(self, peer, problem):
        self._network.refuse(self.ends[peer], problem)


class Network:
    def __init__(self, events, hosts):
        self.cuts = []  # (from, to). A pair may be in it more than once.
        self.slow = []  # Hosts whose frames take long.
        self.reordering = 0
        self.has_lost_a_site = False
        self.on_crossing = None  # Called with each frame that enters another site.
        self._events = events
        self._hosts = hosts
        self._ports = {}
        self._connections = {}
        self._tick()

    def plug_in(self, host):
        self._ports[host] = Port(self)
        return self._ports[host]

    def unplug(self, host, *, closes_sockets):
        for end in self._ports.pop(host).ends.values():
            end.is_open = False
            if closes_sockets and (host, end.other.host) not in self.cuts:
                self._events.at(
                    max(end.other.arrives_at[False], self._events.now), self._close, end.other
                )

    def reset(self, one, other):
        for end in self._connections.get((one, other)) or self._connections.get((other, one), ()):
            self._close(end)

    def refuse(self, end, problem):
        """A link to a new generation is refused while the old one seems alive, and is redialled."""
        assert self.has_lost_a_site, f"a link was refused: {problem}"
        self._events.note("links refused after a rescue", end.host, end.other.host)
        self._events.after(0, self.reset, end.host, end.other.host)

    def clear_ends(self, host):
        """Return a running host's ends of the connections that now carry frames both ways."""
        return [
            end
            for end in self._ports[host].ends.values()
            if end.other.is_open
            and end.other.host.is_up
            and (host, end.other.host) not in self.cuts
            and (end.other.host, host) not in self.cuts
        ]

    def carry(self, end, plane, payload, urgent):
        source, events = end.other.host, self._events
        if end.stalled or (self.cuts and (source, end.host) in self.cuts):
            end.stalled.append((plane, payload, urgent))
            return
        if self.on_crossing is not None and source.site is not end.host.site:
            self.on_crossing(end.host.site, payload)
        delay = 0.0002 if source.site is end.host.site else 0.004
        if source.distance_s != end.host.distance_s:
            delay = max(source.distance_s, end.host.distance_s)
        if self.slow and (source in self.slow or end.host in self.slow):
            delay = 0.06
        time = events.now + source.step_s + delay * (1 + 2 * events.random.random())
        # Nothing can overtake a link's first frame, which is its handshake.
        may_swap = plane is not Plane.SITE and events.now > end.opened_at
        if self.reordering and may_swap and events.random.random() < 0.3:
            events.counts["frames reordered"] += 1
            time = max(time, end.arrives_at[urgent]) + events.random.uniform(0, 0.2)
        else:
            time = end.arrives_at[urgent] = max(time, end.arrives_at[urgent])
        events.at(time, end.host.now, end.life, self._arrive, end, plane, payload)

    def _arrive(self, end, plane, payload):
        if end.is_open:
            end.host.wake(needs_full_step=False)
            end.host.core.peer_frames.receive(end.other.node, plane, payload)

    def _close(self, end):
        end.host.now(end.life, self._close_within, end)

    def _close_within(self, end):
        if end.is_open:
            end.is_open = False
            del self._ports[end.host].ends[end.other.node]
            end.host.feed(end.host.core.peer_down, end.other.node)

    def _tick(self):
        self.supervise()
        self._events.after(SUPERVISE_S, self._tick)

    def supervise(self):
        """Do what the connection manager does: close silent connections, and dial."""
        for pair in combinations(self._hosts, 2):
            ends = self._connections.get(pair, ())
            for end in ends:
                self._listen(end)
            if not (ends and all(end.is_open for end in ends)) and self._can_meet(*pair):
                for end in ends:
                    self._close(end)
                self._connect(pair)

    def _listen(self, end):
        source, now = end.other.host, self._events.now
        is_clear = (source, end.host) not in self.cuts
        if is_clear and end.stalled:
            stalled, end.stalled = end.stalled, []
            for frame in stalled:
                self.carry(end, *frame)
        if end.host.is_paused or (is_clear and end.other.is_open and source.is_up):
            end.heard_at = now
        elif end.is_open and now - end.heard_at > SILENCE_S:
            self._close(end)
        is_quiet = now - end.heard_at > QUIET_S
        if end.is_open and end.host.is_up and source.site is not end.host.site:
            if is_quiet != end.is_quiet:
                end.host.feed(end.host.core.link_state.set_suspect, end.other.node, is_quiet)
            end.is_quiet = is_quiet

    def _can_meet(self, one, other):
        if (
            not (one.is_up and other.is_up)
            or one.is_busy
            or other.is_busy
            or (one, other) in self.cuts
            or (other, one) in self.cuts
        ):
            return False
        if one.site is not other.site:
            return other in one.links or one in other.links
        return (
            other.address in one.core.membership_manager.addresses()
            or one.address in other.core.membership_manager.addresses()
        )

    def _connect(self, pair):
        one, other = ends = self._connections[pair] = [End(host, self._events.now) for host in pair]
        one.other, other.other = other, one
        for end in ends:
            self._ports[end.host].ends[end.other.node] = end
        for end in ends:
            host, far = end.host, end.other.host
            peer = Peer(
                end.other.node, far.name, far.site.name, far.address, far.site is not host.site
            )
            host.feed(host.core.peer_up, peer)
            host.core.membership_manager.founding.address_reached(far.address, peer.id)
