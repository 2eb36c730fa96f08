"""Waiting for a condition, since a fixed time is too short on a busy machine."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

DEADLINE_S = 60.0


async def eventually(condition: Callable[[], Any], seconds: float = DEADLINE_S) -> Any:
    """Return the condition's first true value. It may be async, and may fail by `assert`."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        is_last = time.monotonic() > deadline
        try:
            value = condition()
            value = await value if inspect.isawaitable(value) else value
        except AssertionError:
            if is_last:
                raise
        else:
            if value:
                return value
            if is_last:
                code = getattr(condition, "__code__", None)
                where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
                raise AssertionError(f"the condition at {where} was {value!r} after {seconds} s")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.1)
