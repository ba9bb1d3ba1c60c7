"""Rank 0: the ordinary engine, on a decoder and a transport that take the other ranks along."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.parallel import orders
from dynamo_mm.engine.parallel.collectives import Collectives
from dynamo_mm.engine.parallel.followers import Followers
from dynamo_mm.engine.parallel.pages import GatheredPages
from dynamo_mm.engine.torch_engine import TorchEngine
from dynamo_mm.models.interface import Step
from dynamo_mm.protocol.messages import Report
from dynamo_mm.protocol.request import LowRank
from dynamo_mm.transfer.interface import Transport, TransportFactory
from dynamo_mm.transfer.sharded import ShardedTransport


class LeaderEngine(TorchEngine):
    def __init__(
        self, loaded: Loaded, ranks: Collectives, connect: TransportFactory, **options: Any
    ) -> None:
        followers = self._followers = Followers(orders.connect_ranks(ranks))
        self._page_links = orders.connect_ranks(ranks, "pages")

        def connect_all(regions: Mapping[str, torch.Tensor]) -> Transport:
            return followers.beside(ShardedTransport(connect, regions, 0, ranks.size))

        steps: Any = _SharedSteps(loaded, ranks, followers)
        graphs, bank = (steps if part else None for part in (loaded.graphs, loaded.decoder_bank))
        loaded = replace(loaded, decoder=steps, graphs=graphs, decoder_bank=bank)
        super().__init__(loaded, connect_all, **options)
        description = f"{ranks.size} ranks over {ranks.name}; {self.info.description}"
        self.info = replace(self.info, description=description)

    def wait(self, timeout: float) -> bool:
        return self._followers.fault is not None or super().wait(timeout)

    def step(self) -> Report:
        """A broken group reports nothing more: its router moves the requests when the link ends."""
        report = super().step()
        if fault := self._followers.fault:
            raise ConnectionError("this worker's ranks are no longer in step") from fault
        return report

    def close(self) -> None:
        super().close()
        for connection in self._page_links:
            orders.hang_up(connection)

    def _page_bytes(self, regions: Mapping[str, torch.Tensor]) -> GatheredPages:
        return GatheredPages(regions, self._page_links)


class _SharedSteps:
    """Stands for the decoder, its graphs and its bank of adapters."""

    def __init__(self, loaded: Loaded, ranks: Collectives, followers: Followers) -> None:
        self._decoder: Any = loaded.decoder
        self._graphs: Any = loaded.graphs
        self._bank: Any = loaded.decoder_bank
        self._dtype = loaded.kernels.dtype
        self._ranks = ranks
        self._followers = followers

    def forward(self, step: Step) -> torch.Tensor:
        """The others go on to `logits` unasked."""
        with self._followers.in_step():
            media, ends = step.media, step.caches[0].batch.visible_ends
            tables = tuple(batch.host_table for _, batch in step.caches)
            media_rows = None if media is None else len(media[0])
            counts = ends is not None, media_rows, len(step.wanted)
            self._followers.tell(orders.RunStep(tables, *counts, tuple(step.adapters)))
            integers = [step.token_ids, step.positions.flatten(), step.wanted, *(media or ())[:1]]
            self._ranks.broadcast(torch.cat(integers if ends is None else [*integers, ends]))
            if media is not None:
                self._ranks.broadcast(media[1].to(self._dtype).contiguous())
            return self._decoder.forward(step)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        with self._followers.in_step():
            return self._decoder.logits(hidden)

    def load(self, key: bytes, adapter: Sequence[LowRank]) -> None:
        self._bank.load(key, adapter)
        self._followers.tell(orders.ChangeAdapter(key, tuple(adapter)))

    def drop(self, key: bytes) -> None:
        self._bank.drop(key)
        self._followers.tell(orders.ChangeAdapter(key, None))

    def covers(self, count: int) -> bool:
        return self._graphs.covers(count)

    def run(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        context_lens: Sequence[int],
        block_tables: Sequence[Sequence[Sequence[int]]],
    ) -> torch.Tensor:
        with self._followers.in_step():
            tables = tuple(tuple(map(tuple, group)) for group in block_tables)
            self._followers.tell(orders.ReplayStep(tuple(context_lens), tables))
            self._ranks.broadcast(torch.cat([token_ids[None], positions]))
            return self._graphs.run(token_ids, positions, context_lens, block_tables)
