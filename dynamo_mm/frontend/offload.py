"""Keeps long work off the event loop, and short work on it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


async def offload(is_long: bool, work: Callable[[], _T]) -> _T:
    return await asyncio.to_thread(work) if is_long else work()
