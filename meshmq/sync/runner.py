"""An event loop on a thread of its own, so that heartbeats go on while the user's code works."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from meshmq.errors import ClientClosed, Problem

log = logging.getLogger("meshmq")

Arguments = ParamSpec("Arguments")
Inner = TypeVar("Inner")
Result = TypeVar("Result")
Value = TypeVar("Value")

_CLOSED = Problem(
    "client-closed",
    "The client is closed, or belongs to the process that this one was forked from.",
    "Use it inside `with meshmq.sync.connect(...)`.",
)


class Runner:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._is_stopped = False
        self._lock = threading.RLock()  # Keeps calls from being queued after the loop's stop.
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "meshmq-callbacks")
        self._thread = threading.Thread(target=self._serve, name="meshmq", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    @property
    def is_running(self) -> bool:
        return not self._is_stopped and self._thread.is_alive()

    def run(self, start: Callable[[], Awaitable[Result]]) -> Result:
        """Run a coroutine on the loop, and block for its result. Ctrl-C cancels it."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("A future's callback cannot make a blocking call to its own client.")

        async def call() -> Result:
            return await start()

        with self._lock:
            if not self.is_running:
                raise ClientClosed(_CLOSED)
            coroutine = call()
            try:
                future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            except KeyboardInterrupt:
                # If the coroutine reached the loop, it will have started within two turns.
                self._loop.call_soon_threadsafe(self._loop.call_soon, _close_unstarted, coroutine)
                raise
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise ClientClosed(_CLOSED) from None
        finally:
            future.cancel()

    def call(self, function: Callable[[], Result]) -> Result:
        """Like `run`, for a plain function."""

        async def call() -> Result:
            return function()

        return self.run(call)

    def post(self, call: Callable[[], object]) -> None:
        """Call on the loop, in order with other calls, and do not wait."""
        with self._lock:
            if self.is_running:
                self._loop.call_soon_threadsafe(call)

    def iterate(self, items: AsyncIterator[Result]) -> Iterator[Result]:
        while (item := self.run(lambda: anext(items, None))) is not None:
            yield item

    def off_loop(self, callback: Callable[[Value], object]) -> Callable[[Value], None]:
        """Wrap a user's callback, which may block or use the client, to run on a third thread."""

        def call(value: Value) -> None:
            try:
                callback(value)
            except Exception:
                log.exception("The callback %r failed.", callback)

        def submit(value: Value) -> None:
            with contextlib.suppress(RuntimeError):  # The program is ending.
                self._callbacks.submit(call, value)

        return submit

    def stop(self) -> None:
        with self._lock:
            self.post(self._stopping.set)
            self._is_stopped = True
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._callbacks.shutdown(wait=False)


class Wrapper(Generic[Inner]):
    """The blocking wrapper of an object of the asyncio client."""

    def __init__(self, runner: Runner, inner: Inner) -> None:
        self._runner = runner
        self._inner = inner


def blocking(
    method: Callable[Concatenate[Any, Arguments], Awaitable[Result]],
) -> Callable[Concatenate[Any, Arguments], Result]:
    """Make a Wrapper's method from its inner object's, with the same signature and help."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        runner: Runner = self._runner
        return runner.run(lambda: method(self._inner, *arguments, **keywords))

    return call


def iterating(
    method: Callable[Concatenate[Any, Arguments], AsyncIterator[Result]],
) -> Callable[Concatenate[Any, Arguments], Iterator[Result]]:
    """Like `blocking`, for a method that returns an asynchronous iterator."""

    @functools.wraps(method)
    def call(
        self: Any, /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Iterator[Result]:
        runner: Runner = self._runner
        return runner.iterate(method(self._inner, *arguments, **keywords))

    return call


def _close_unstarted(coroutine: Coroutine[Any, Any, object]) -> None:
    """Close a coroutine that never started, or Python would warn that it was not awaited."""
    if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
        coroutine.close()
