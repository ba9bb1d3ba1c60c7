"""Keeps long work off the event loop, and short work on it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import TypeVar

_T = TypeVar("_T")

_FEW_ITEMS = 32  # which need not queue behind the thousands of another request


async def offload(is_long: bool, work: Callable[[], _T]) -> _T:
    return await asyncio.to_thread(work) if is_long else work()


async def take_turn() -> None:
    """Lets one caller go on for each turn of the loop, so that many never add up to a stall."""
    async with _turns(asyncio.get_running_loop()):
        await asyncio.sleep(0)


@lru_cache(maxsize=8)
def _turns(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


async def run_bounded(
    handle: Callable[[_T], Awaitable[None]], items: Sequence[_T], at_once: int
) -> None:
    """Handle the items in order, a few at a time. The first failure ends the rest."""
    if len(items) <= 1:
        for item in items:
            await handle(item)
        return
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            # Items that never wait would keep the loop to themselves.
            await (take_turn() if len(items) > _FEW_ITEMS else asyncio.sleep(0))
            await handle(item)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in items[:at_once]:
                tasks.create_task(work())
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
