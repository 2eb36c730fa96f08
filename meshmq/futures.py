"""Completing an asyncio future that may be done already, for example because it was cancelled."""

import asyncio
from typing import TypeVar

Value = TypeVar("Value")


def resolve(future: "asyncio.Future[Value]", value: Value) -> None:
    """Set the future's result, unless it is done."""
    if not future.done():
        future.set_result(value)


def fail(future: "asyncio.Future[Value]", error: BaseException) -> None:
    """Set the future's exception, unless it is done."""
    if not future.done():
        future.set_exception(error)
