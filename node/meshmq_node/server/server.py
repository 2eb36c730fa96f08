"""Runs a node as a process: opens its files and ports, builds its parts, and stops it cleanly."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import cast

import structlog
from aiohttp import web as aiohttp_web

from meshmq.addresses import Address, parse_address
from meshmq.errors import Problem
from meshmq.version import __version__, form
from meshmq_consensus.disk import FileDisk
from meshmq_consensus.log import Sizes
from meshmq_consensus.records import Damaged, StorageError
from meshmq_consensus.recovery import open_store
from meshmq_consensus.snapshot import Snapshot
from meshmq_consensus.store import Store
from meshmq_mesh import handshake
from meshmq_mesh.connection_manager import ConnectionManager
from meshmq_mesh.generations import Generation
from meshmq_node.base.context import Halt
from meshmq_node.base.memory import MemoryBudget
from meshmq_node.base.settings import Settings
from meshmq_node.cluster import data_folder, identity
from meshmq_node.cluster.founding import NodeAddresses
from meshmq_node.cluster.membership import Removed
from meshmq_node.cluster.recovery import failing_commands
from meshmq_node.cluster.recovery.offline import Progress, StoredLog
from meshmq_node.core.node import Core
from meshmq_node.gateway.gateway import Gateway
from meshmq_node.rules.supervisor import Supervisor
from meshmq_node.rules.webhook_client import WebhookClient
from meshmq_node.server.event_loop import EventLoop
from meshmq_node.server.garbage_collection import Collector
from meshmq_node.server.link_dialler import LinkDialler
from meshmq_node.server.wiring import Wiring, install_metrics
from meshmq_node.server.workers import ThreadWorker, TimedWorker
from meshmq_node.statemachine.apply.skipped_entries import EntryFailed
from meshmq_node.transport import ports, waiting
from meshmq_node.transport.http import limits
from meshmq_node.transport.http.connection import HttpConnection
from meshmq_node.transport.oauth.jwks import Egress
from meshmq_node.transport.oauth.tokens import TokenVerifier
from meshmq_node.transport.sockets import CONNECTIONS_MAX, Sockets
from meshmq_node.transport.throttles import Throttles
from meshmq_node.transport.tls.node_secrets import NodeSecrets

log = structlog.get_logger()

_HOUSEKEEPING_S = 0.1
_GARBAGE_REVIEW_S = 5.0
_DISK_STALL_S = 5.0
_HANDOVER_S_MAX = 3.0
_FENCED_PARTING_S = 0.5


def serve(settings: Settings) -> None:
    """Run a node until SIGTERM or SIGINT. Raises Halt, with one line for the operator."""
    # A disk thread needs the GIL between its system calls, so a short switch interval shortens
    # every sync.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # Modules never become garbage, so no collection need walk through them.
    with contextlib.ExitStack() as stack:
        try:
            disk = stack.enter_context(data_folder.hold(settings.data))
            ports.allow_many_connections()
            flags = {"--port": settings.port, "--peer-port": settings.peer_port}
            flags["--http-port"] = settings.http_port
            flags["--mqtt-port"] = settings.mqtt_port
            flags["--amqp-port"] = settings.amqp_port
            sockets = {
                flag: stack.enter_context(ports.listen(settings.host, flag, port))
                for flag, port in flags.items()
            }
            asyncio.run(_run(settings, disk, sockets))
        except Damaged as damage:
            raise Halt(
                f"{damage} Nothing was changed. Use `meshmq restore`; or, if the site has other "
                "nodes, start this one with an empty data folder and --peer, to copy their data."
            ) from None
        except StorageError as error:
            raise Halt(str(error)) from None
        except OSError as error:
            raise Halt(
                f"The data folder {settings.data.absolute()} failed: {error.strerror or error}. "
                "Check its disk, its free space and its permissions, and start the node again."
            ) from None


async def _run(settings: Settings, disk: FileDisk, sockets: dict[str, socket.socket]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    last_damage, last_failed_entry = "", 0
    while not stopping.is_set():
        server = _Server(settings, disk)
        try:
            await server.open({flag: each.dup() for flag, each in sockets.items()})
            await server.run_until(stopping)
            await server.transfer_leadership()
        except Damaged as damage:
            # Opening the files again finds the same damage, and then repairs it or stops.
            if str(damage) == last_damage:
                raise
            last_damage = str(damage)
            log.error("found damage while running; checking every file", damage=str(damage))
        except EntryFailed as failure:
            # The entry came from the leader after this start. The next start works out which of its
            # commands to skip.
            if failure.index not in settings.skip_entries or failure.index == last_failed_entry:
                raise
            last_failed_entry = failure.index
        finally:
            await server.close()
            disk.close()


class _Server:
    def __init__(self, settings: Settings, disk: FileDisk) -> None:
        self._settings = settings
        new_id = os.urandom(8).hex()
        data_folder.set_aside_if_salvaged(disk, new_id, is_standby=settings.standby)
        me = identity.start(disk, settings.site, settings.name, new_id)
        structlog.contextvars.bind_contextvars(site=me.site, node=me.name)
        event_loop = self._event_loop = EventLoop()
        self._workers = [
            ThreadWorker("log", event_loop.run_quietly),
            *(ThreadWorker(name, event_loop.run) for name in ("files", "searches", "hashes")),
        ]
        self._syncer = TimedWorker(self._workers[0])
        store, loaded = self._open_store(disk, me)
        address = str(settings.address)
        hello = handshake.Hello(False, False, me.site, me.id, me.name, address, me.starts, b"")
        secrets = self._secrets = NodeSecrets(settings)
        self._connection_manager = ConnectionManager(hello, settings.host, secrets.keyring)
        memory = MemoryBudget(settings.memory_budget)
        self._connection_manager.waiting_bytes_max = memory.peers.limit
        self._connection_manager.takes_links = False
        self._connection_manager.acceptor = secrets.outbound
        self._connection_manager.allows_plain = settings.allow_plain_links
        clients = str(Address(settings.address.host, settings.port))
        addresses = NodeAddresses(
            address, clients, tuple(map(str, settings.peers)), settings.standby
        )
        event_loop.set_clock()
        core = self._core = event_loop.core = Core(
            me,
            addresses,
            store,
            loaded,
            self._connection_manager,
            event_loop.clock,
            random.Random(),
            self._workers[2],
            memory,
        )
        self._core.flush_peers = self._connection_manager.send_keep_alives
        self._core.is_site_backed_up = lambda: self._connection_manager.is_site_backed_up(
            core.status.membership.may_fall_behind
        )
        if loaded is not None:
            stored = StoredLog(store, loaded, me.first_incarnation, _progress_log())
            self._core.machine.skips = failing_commands.find(stored, settings.skip_entries)
        self._tokens = TokenVerifier(Egress(settings.jwks_ca, settings.jwks_proxy))
        self._gateway = Gateway(
            self._core,
            event_loop.wake,
            settings.admin_password,
            settings.max_body_bytes,
            hasher=self._workers[3],
            check_token=self._tokens,
            key=os.urandom(32),
            listeners=settings.listeners,
            receiver_networks=settings.receiver_networks,
        )
        self._update_logins()
        self._link_dialler = LinkDialler(
            core.status, core.link_state, self._connection_manager, event_loop.wake
        )
        throttles = self._throttles = Throttles(self._gateway)
        self._core.fan_out.is_writing = throttles.writes.queue.has
        self._watcher = asyncio.create_task(throttles.watch())
        self._sockets = Sockets(self._gateway, throttles)
        # Write to clients first. A peer on the same machine that is woken may take the processor,
        # and the clients would wait for it.
        event_loop.after_step += self._sockets.flush, self._connection_manager.flush
        event_loop.after_step += self._sockets.resume, throttles.serve
        self._webhook_client = WebhookClient(event_loop.wake, settings.receiver_networks)
        self._rules = Supervisor(
            self._gateway, core.status, core.batcher, core.consumers, self._webhook_client.open_pool
        )
        core.step_rules = self._rules.step
        wiring = Wiring(core, self._sockets, self._connection_manager, lambda: secrets.settings)
        self._handler_factories = wiring.handler_factories
        durations = self._syncer.durations
        install_metrics(
            wiring.app, core, self._gateway, self._connection_manager, throttles, disk, durations
        )
        self._http = aiohttp_web.AppRunner(wiring.app, shutdown_timeout=_HANDOVER_S_MAX / 2)
        self._listeners: dict[str, asyncio.Server] = {}
        self._collector = Collector(self._weigh)
        self._is_stalled = False
        self._synced = 0, time.monotonic()  # The log's durable version, and when it last changed.

    def _open_store(self, disk: FileDisk, me: identity.Identity) -> tuple[Store, Snapshot | None]:
        sizes = Sizes.for_disk(disk.capacity_bytes())
        progress = partial(_progress_log(), "checking the log's files")
        store, loaded = open_store(disk, self._syncer, self._workers[1], sizes, progress)
        if store.damage is not None:
            if not me.peers:
                raise store.damage
            log.error("found damage; fetching a sound copy from the site", damage=str(store.damage))
        return store, loaded

    async def open(self, sockets: dict[str, socket.socket]) -> None:
        loop, settings = asyncio.get_running_loop(), self._settings
        self._connection_manager.start(self._event_loop)
        self._event_loop.wake()
        accepts = {
            flag: self._sockets.acceptor(each) for flag, each in self._handler_factories.items()
        }
        await self._http.setup()
        accepts["--peer-port"] = self._connection_manager.accept
        accepts["--http-port"] = partial(
            HttpConnection, cast(aiohttp_web.Server, self._http.server)
        )
        self._secrets.start()
        for flag, accept in accepts.items():
            factory: Callable[[], asyncio.BaseProtocol] = self._secrets.with_tls(flag, accept)
            if flag != "--peer-port":
                read_cost_s = limits.READ_COST_S if flag == "--http-port" else 0.0
                factory = self._throttles.acceptor(
                    self._secrets.with_tls(flag, accept), read_cost_s
                )
            self._listeners[flag] = await loop.create_server(
                factory, sock=sockets[flag], backlog=ports.BACKLOG
            )
        secure = "s" if settings.tls_cert else ""
        log.info(
            "listening",
            clients=f"meshmq{secure}://{Address(settings.host, settings.port)}",
            http=f"http{secure}://{Address(settings.host, settings.http_port)}",
            mqtt=f"mqtt{secure}://{Address(settings.host, settings.mqtt_port)}",
            amqp=f"amqp{secure}://{Address(settings.host, settings.amqp_port)}",
            nodes="mutual TLS" if settings.tls_ca else "no TLS",
            max_clients=min(ports.clients_allowed(), CONNECTIONS_MAX),
            memory_budget=settings.memory_budget,
            data=str(settings.data.absolute()),
            version=__version__,
            form=form(),
        )

    async def run_until(self, stopping: asyncio.Event) -> None:
        was_ready = was_full = False
        reviewed_at = time.monotonic()
        while not (stopping.is_set() or self._core.membership_manager.is_removed):
            if (later := self._core.me.fenced_by) is not None:
                await self._stop_fenced(later)
            self._dial()
            self._check_standby_site()
            self._update_logins()
            self._watch_disk()
            self._core.memory.peers.used = self._connection_manager.count_waiting()
            if time.monotonic() - reviewed_at > _GARBAGE_REVIEW_S:
                reviewed_at = time.monotonic()
                self._collector.review()
            if not was_ready and self._core.status.why_not_ready() is None:
                was_ready = True
                log.info("ready")
                if self._core.status.is_isolated:
                    log.warning("restored, so no links and no posts until `meshmq site resume`")
            if self._core.replica.space.is_full != was_full:
                was_full = not was_full
                log.warning(
                    "the disk is full; refusing publishers" if was_full else "the disk has room"
                )
            await asyncio.wait([self._event_loop.failed], timeout=_HOUSEKEEPING_S)
            if self._event_loop.failed.done():
                raise self._event_loop.failed.result()

    async def _stop_fenced(self, later: Generation) -> None:
        """The core has stopped already. Clients are sent away, and peers get time for the news."""
        await self._close_clients()
        await asyncio.sleep(_FENCED_PARTING_S)
        raise identity.Fenced(self._core.me, later, str(self._settings.data))

    async def _close_clients(self) -> None:
        self._rules.stop()
        for flag in (*self._handler_factories, "--http-port"):
            self._listeners[flag].close()
        self._sockets.close()
        await self._http.cleanup()

    def _update_logins(self) -> None:
        self._gateway.authenticator.admin_passwords = self._secrets.admin_passwords
        self._gateway.authenticator.metrics_token = self._secrets.settings.metrics_token
        self._tokens.follow(self._core.state)

    def _weigh(self) -> int:
        tenants = self._core.state.tenants.values()
        large = sum(len(each.queues) + len(each.mqtt.sessions) for each in tenants)
        small = sum(each.mqtt.filter_count + each.mqtt.retained.count for each in tenants)
        small += sum(each.subscription_count for each in tenants) + self._core.subscribers.count
        return len(self._throttles.all) + large + small // 10

    def _dial(self) -> None:
        addresses = {
            parse_address(each, handshake.PORT)
            for each in self._core.membership_manager.addresses()
        }
        self._connection_manager.dial(addresses, is_link=False)
        state = self._core.state
        added = {
            parse_address(each, handshake.PORT): name
            for name, link in state.links.items()
            for each in link.addresses
        }
        site_at = {address: name for address, name in added.items() if name in state.link_keys}
        self._secrets.install_keys(self._connection_manager, state.link_keys, site_at)
        # Until the node has read its log, it could miss a link's own secret and use the shared one.
        self._connection_manager.takes_links |= self._core.batcher.has_caught_up
        may_link = self._connection_manager.takes_links and not self._core.status.is_isolated
        self._link_dialler.keep({*self._settings.links, *added} if may_link else set())
        self._connection_manager.compress = state.remote_sites.policy.compress

    def _check_standby_site(self) -> None:
        """Stop a new standby node whose peers are in another site, since it could never join."""
        if self._settings.standby and not self._core.me.incarnation:
            for dial in self._connection_manager.dials.values():
                if dial.problem is not None and dial.problem.code == "other-site":
                    raise Halt(f"This node cannot be a standby for {dial.address}. {dial.problem}")

    def _watch_disk(self) -> None:
        """Disconnect from peers while a sync is stalled.

        A node whose disk hangs, or is completely full, still looks alive, and would stay the
        leader.
        """
        stored, now = self._core.replica.log, time.monotonic()
        if not stored.is_syncing or stored.durable_version != self._synced[0]:
            self._synced = stored.durable_version, now
        is_stalled = now - self._synced[1] > _DISK_STALL_S
        if is_stalled != self._is_stalled:
            self._is_stalled = is_stalled
            problem = Problem("disk-stalled", f"A sync has taken over {_DISK_STALL_S:g} s.")
            self._connection_manager.suspend(problem if is_stalled else None)
            log.warning("the disk has stalled" if is_stalled else "the disk has recovered")

    async def transfer_leadership(self) -> None:
        """Disconnect clients and hand over leadership, so that nobody waits for a time-out."""
        log.info("stopping")
        core = self._core
        # The consumers' messages return without counting as failed attempts.
        core.consumers.is_stopping = True
        await self._close_clients()
        if core.membership_manager.is_removed:
            data_folder.record_removal(self._settings.data)
            raise Removed(
                f"Node {core.me.name} was removed from site {core.me.site}. "
                "To add it again, start it with an empty data folder."
            )
        await waiting.until(
            lambda: core.batcher.is_idle or not core.status.has_quorum, _HANDOVER_S_MAX
        )

        def has_handed_over() -> bool:
            self._event_loop.wake()
            if core.replica.leading:
                return not core.replica.transfer_leadership()
            return core.leader is not None or not core.status.has_quorum

        await waiting.until(has_handed_over, _HANDOVER_S_MAX)

    async def close(self) -> None:
        self._sockets.close()
        self._event_loop.stop()
        self._watcher.cancel()
        self._collector.close()
        self._rules.stop()
        self._tokens.close()
        await self._webhook_client.close()
        self._connection_manager.close()
        self._secrets.close()
        for listener in self._listeners.values():
            listener.close()
        await self._http.cleanup()
        for worker in self._workers:
            worker.stop(_HANDOVER_S_MAX)


def _progress_log() -> Progress:
    logged_at = time.monotonic()

    def report(work: str, done: int, total: int) -> None:
        nonlocal logged_at
        if time.monotonic() - logged_at > 1:
            logged_at = time.monotonic()
            log.info(work.lower(), done=f"{done} of {total}")

    return report
