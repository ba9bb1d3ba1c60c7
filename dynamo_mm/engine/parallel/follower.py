"""A rank other than 0. It has no scheduler and no sampler, and only obeys orders."""

import contextlib
import threading
from collections import deque

import torch

from dynamo_mm.engine.head import logits_in_slices
from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.parallel import orders
from dynamo_mm.engine.parallel.collectives import Collectives
from dynamo_mm.engine.parallel.pages import serve_pages
from dynamo_mm.engine.tiers.page_bytes import PageBytes
from dynamo_mm.kernels import AttentionBatch, CacheView
from dynamo_mm.kernels.batch import block_size_of
from dynamo_mm.models.interface import Step
from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import TransportFactory, cache_regions
from dynamo_mm.transfer.sharded import ShardedTransport


class Follower:
    def __init__(self, loaded: Loaded, ranks: Collectives, connect: TransportFactory) -> None:
        self._loaded = loaded
        self._ranks = ranks
        self._transport = ShardedTransport(
            connect, cache_regions(loaded.pools), ranks.rank, ranks.size
        )
        self._sending = threading.Lock()
        (self._leader,) = orders.connect_ranks(ranks)
        pages = PageBytes(cache_regions(loaded.pools)), *orders.connect_ranks(ranks, "pages")
        threading.Thread(target=serve_pages, args=pages, name="pages", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        """Whether an order has come. The wait uses no processor time."""
        return self._leader.poll(timeout)

    @torch.inference_mode()
    def obey(self) -> None:
        """Carry out the next order. Raises `EOFError` once rank 0 has ended."""
        match order := codec.decode(self._leader.recv_bytes()):
            case orders.RunStep():
                self._run(order)
            case orders.ReplayStep():
                assert self._loaded.graphs is not None
                axes = self._loaded.model.shape.position_axes
                inputs = self._receive(torch.int64, 1 + axes, len(order.context_lens))
                self._loaded.graphs.run(
                    inputs[0], inputs[1:], order.context_lens, order.block_tables
                )
            case orders.ChangeAdapter(key, layers) if bank := self._loaded.decoder_bank:
                bank.drop(key) if layers is None else bank.load(key, layers)
            case orders.OfferBlocks():
                self._finish_steps()
                self._answer(self._transport.offer(order.lease, order.region, order.blocks))
            case orders.RevokeBlocks():
                self._transport.revoke(order.lease)
            case orders.ReadBlocks(number, read):
                self._finish_steps()
                self._transport.read(
                    read, lambda succeeded: self._answer(orders.ReadEnded(number, succeeded))
                )

    def close(self) -> None:
        orders.hang_up(self._leader)
        self._transport.close()

    def _run(self, order: orders.RunStep) -> None:
        loaded, device = self._loaded, self._ranks.device
        assert loaded.decoder is not None
        shape, tokens = loaded.model.shape, int(order.tables[0][:, 1].sum())
        counts = [tokens, shape.position_axes * tokens, order.wanted, order.media_rows or 0]
        counts.append(tokens * order.has_visible_ends)
        integers = self._receive(torch.int64, sum(counts))
        token_ids, positions, wanted, media_tokens, ends = integers.split_with_sizes(counts)
        media, visible_ends = None, ends.int() if order.has_visible_ends else None
        if order.media_rows is not None:
            rows = self._receive(loaded.kernels.dtype, order.media_rows, shape.embedding_width)
            media = media_tokens, rows
        caches = []
        for pool, table in zip(loaded.pools, order.tables, strict=True):
            batch = AttentionBatch.from_table(
                table.copy(), block_size_of(pool), device, visible_ends
            )
            caches.append(CacheView(pool, batch))
        step = Step(token_ids, positions.view(-1, tokens), media, caches, wanted, order.adapters)
        deque(logits_in_slices(loaded.decoder, loaded.decoder.forward(step)), maxlen=0)

    def _receive(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return self._ranks.broadcast(torch.empty(shape, dtype=dtype, device=self._ranks.device))

    def _finish_steps(self) -> None:
        if self._loaded.on_gpu:
            torch.cuda.current_stream().synchronize()

    def _answer(self, answer: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # the next `obey` finds the hang-up
            self._leader.send_bytes(codec.encode(answer))
