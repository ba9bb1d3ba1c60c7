"""Keeps long work off the event loop, and short work on it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


async def offload(is_long: bool, work: Callable[[], _T]) -> _T:
    return await asyncio.to_thread(work) if is_long else work()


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
            await handle(item)
            await asyncio.sleep(0)  # items that never wait would keep the loop to themselves

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in items[:at_once]:
                tasks.create_task(work())
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
