"""Drives the core from asyncio: sets its clock, steps it after input, and writes its output."""

import asyncio
import time
from collections.abc import Callable
from math import inf
from typing import Final

from meshmq.errors import InvalidInput
from meshmq.futures import resolve
from meshmq_mesh.network import Peer, Plane
from meshmq_node.base.context import Clock
from meshmq_node.core.node import Core

_MESH: Final = Plane.MESH


class EventLoop:
    """Passes input to the core, and schedules its steps.

    Most input is followed by a step in the next turn of the asyncio loop, so that it is batched. A
    sync and a read of a peer's log frames are batches already, and a message waits for several of
    them in a row, so their step comes at once. A site has few peers, which bounds those steps.

    Any error from the core stops the stepping and becomes the result of `failed`, because a core
    that broke off in the middle of a change cannot be trusted.
    """

    core: Core

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.clock = Clock()
        self.failed: asyncio.Future[BaseException] = self._loop.create_future()
        self.after_step: list[Callable[[], None]] = []
        self._is_scheduled = self._has_client_input = False
        self._is_stopped = False
        self._has_log_frames = False  # Whether the present read must be followed by a step.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self.set_clock()

    def set_clock(self) -> None:
        self.clock.now = time.monotonic()
        self.clock.wall_ms = time.time_ns() // 1_000_000

    def wake(self) -> None:
        """Step after this turn of the asyncio loop, so that all of its input makes one batch."""
        self._has_client_input = True
        self._schedule()

    def run(self, action: Callable[[], None]) -> None:
        """Run an action on the core, and schedule a full step.

        InvalidInput is raised to the caller, because it means that nothing was changed.
        """
        self.wake()
        self._attempt(action)

    def run_quietly(self, action: Callable[[], None]) -> None:
        """Like `run`, for a disk sync. The core decides whether it needs a full step."""
        self.set_clock()
        self._attempt(action)
        self._step_at_once()

    def _attempt(self, action: Callable[[], None]) -> None:
        if self._is_stopped:
            return
        try:
            action()
        except InvalidInput:
            raise
        except Exception as error:
            self._fail(error)

    def stop(self) -> None:
        self._is_stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def peer_up(self, peer: Peer) -> None:
        self.run(lambda: self.core.peer_up(peer))

    def peer_down(self, peer: str) -> None:
        self.run(lambda: self.core.peer_down(peer))

    def peer_quiet(self, peer: str, is_quiet: bool) -> None:
        self.run(lambda: self.core.link_state.set_suspect(peer, is_quiet))

    def peer_frame(self, peer: str, plane: Plane, payload: memoryview) -> None:
        if self._is_stopped:
            return
        if plane is _MESH:
            self._schedule()
        elif not self._has_log_frames:
            self._has_log_frames = True
            self.set_clock()
        try:
            self.core.peer_frames.receive(peer, plane, payload)
        except InvalidInput:
            raise
        except Exception as error:
            self._fail(error)

    def peer_drained(self) -> None:
        if self._has_log_frames:
            self._has_log_frames = False
            self._step_at_once()

    def address_reached(self, address: str, node: str) -> None:
        self.run(lambda: self.core.membership_manager.founding.address_reached(address, node))

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self.set_clock()
            self._loop.call_soon(self._step)

    def _step_at_once(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True  # So that nothing within the step asks for another.
            self._step()

    def _fail(self, error: BaseException) -> None:
        self.stop()
        resolve(self.failed, error)

    def _step(self) -> None:
        if self._is_stopped:
            return
        self.set_clock()
        try:
            self.core.step(has_client_input=self._has_client_input)
        except Exception as error:
            self._fail(error)
        self._is_scheduled = self._has_client_input = False
        for flush in self.after_step:
            flush()
        due_at = self.core.due_at
        if due_at <= self.clock.now:
            self.wake()
        elif due_at < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(due_at, self._on_timer), due_at

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, inf
        self.wake()
