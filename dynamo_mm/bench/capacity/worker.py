"""A simulated worker: the real engine, whose model and network only let the clock run."""

import asyncio
from collections.abc import Callable, Generator, Mapping
from collections.abc import Sequence as Many
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dynamo_mm.bench.capacity.clock import VirtualClock
from dynamo_mm.bench.capacity.profile import StepProfile
from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.runner import LaunchedStep
from dynamo_mm.engine.sequence import Chunk
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.protocol.messages import Command, Report
from dynamo_mm.protocol.request import Token
from dynamo_mm.transfer.interface import NoTransport, PageRead

_READ_LATENCY_SECONDS = 0.002
_TOKEN, _LOGITS = Token(0), torch.zeros(1)


def stand_in_pixels(rows: int, values: int) -> np.ndarray:
    """They say how many rows they give, and have a tile's size without taking its memory."""
    return np.broadcast_to(np.int32(rows), values).view(_Uncopied)


class _Uncopied(np.ndarray):
    def copy(self, order: Any = None) -> "_Uncopied":
        return self


class _TimedModel:
    """Stands for the runner and the tower."""

    noise = pooling_head = None

    def __init__(self, profile: StepProfile, clock: VirtualClock) -> None:
        self._profile, self._clock = profile, clock

    def launch(self, chunks: Many[Chunk], previous: LaunchedStep | None) -> LaunchedStep:
        started, sizes = self._clock.monotonic(), [chunk.end - chunk.start for chunk in chunks]
        streams = sizes.count(1)
        self._clock.spent += self._profile.step_seconds(streams, sum(sizes) - streams)
        sampled: Any = SimpleNamespace(read=lambda: [_TOKEN] * len(chunks))
        exported = {s.job: _LOGITS for s, _, end, *_ in chunks if s.exports and end >= s.known}
        return LaunchedStep(chunks, started, sampled, {}, exported, None)

    def sample_from(self, chunks: Many[Chunk], logits: torch.Tensor) -> list[Token]:
        return [_TOKEN] * len(chunks)

    def __call__(self, tiles: Many[np.ndarray]) -> Generator[None, None, list[torch.Tensor]]:
        seconds = self._profile.seconds_per_value * sum(pixels.size for pixels in tiles)
        for _ in range(self._profile.tower_pieces):
            self._clock.spent += seconds / self._profile.tower_pieces
            yield
        return [torch.zeros(int(pixels[0]), 1) for pixels in tiles]


class SimulatedWorker(NoTransport):
    """It is the router's link to the engine, and the engine's transport."""

    silent_beats = 0

    def __init__(
        self,
        loaded: Loaded,
        profile: StepProfile,
        clock: VirtualClock,
        *,
        has_tower: bool,
        bytes_per_second: float,
    ) -> None:
        self._loop, self._clock = asyncio.get_running_loop(), clock
        self._bytes_per_second, self._network_free_at = bytes_per_second, 0.0
        self._page_bytes = dict[str, int]()
        self._reports = asyncio.Queue[Report]()
        self._is_stepping = False
        model: Any = _TimedModel(profile, clock)
        loaded = replace(loaded, tower=model if has_tower else None)
        self.engine = TorchEngine(loaded, self._register, make_runner=lambda *_: model)
        self._reports.put_nowait(Report((), self.engine.stats()))

    def send(self, command: Command) -> None:
        self.engine.submit(command)
        self._wake()

    async def receive(self) -> Report:
        return await self._reports.get()

    async def drain(self) -> None:
        pass

    def beat(self, heartbeat: None, silence_limit: float) -> None:
        pass

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        seconds = len(read.pages) * self._page_bytes[read.region] / self._bytes_per_second
        self._network_free_at = max(self._network_free_at, self._clock.monotonic()) + seconds

        def end() -> None:
            done(True)
            self._wake()

        self._loop.call_at(self._network_free_at + _READ_LATENCY_SECONDS, end)

    def _register(self, regions: Mapping[str, torch.Tensor]) -> "SimulatedWorker":
        self._page_bytes = {name: pool.nbytes // len(pool) for name, pool in regions.items()}
        return self

    def _wake(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._loop.call_soon(self._step, None)

    def _step(self, last: Report | None) -> None:
        if last:
            self._reports.put_nowait(last)
        self._is_stepping = self.engine.wait(0)
        if self._is_stepping:
            report = replace(self.engine.step(), stats=self.engine.stats())
            self._loop.call_at(self._clock.monotonic(), self._step, report)
            self._clock.spent = 0.0
