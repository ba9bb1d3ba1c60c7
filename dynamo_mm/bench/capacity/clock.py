"""Simulated time, for an event loop and for the router's and the engine's own clocks."""

import asyncio
import selectors
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any, TypeVar
from unittest import mock

_T = TypeVar("_T")
_GOVERNED = ("dynamo_mm.engine.", "dynamo_mm.router.")


class VirtualClock(selectors.SelectSelector):
    """As the loop's selector, it skips to the next timer. It also stands for the module `time`."""

    now = 1.0
    spent = 0.0  # by the step that is running, whose worker is that far ahead of the others

    def select(self, timeout: float | None = None) -> list[Any]:
        self.now += timeout or 0
        return []

    def monotonic(self) -> float:
        return self.now + self.spent

    perf_counter = monotonic


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock: VirtualClock) -> None:
        super().__init__(clock)
        self._clock = clock

    def time(self) -> float:
        return self._clock.now


def in_virtual_time(main: Callable[[VirtualClock], Coroutine[Any, Any, _T]]) -> _T:
    clock = VirtualClock()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(_GOVERNED) and vars(module).get("time") is time:
                stack.enter_context(mock.patch.object(module, "time", clock))
        runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: _VirtualLoop(clock)))
        return runner.run(main(clock))
