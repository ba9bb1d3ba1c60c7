"""A rank other than 0. It has no scheduler and no sampler, and only obeys orders."""

import contextlib
import threading

import torch

from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.parallel import orders
from dynamo_mm.engine.parallel.collectives import Collectives
from dynamo_mm.kernels import AttentionBatch
from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import KV, TransportFactory
from dynamo_mm.transfer.sharded import ShardedTransport


class Follower:
    def __init__(self, loaded: Loaded, ranks: Collectives, connect: TransportFactory) -> None:
        self._loaded = loaded
        self._ranks = ranks
        self._transport = ShardedTransport(connect, {KV: loaded.kv}, ranks.rank, ranks.size)
        self._sending = threading.Lock()
        (self._leader,) = orders.connect_ranks(ranks)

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
            case orders.OfferBlocks():
                self._finish_steps()
                self._answer(self._transport.offer(order.lease, KV, order.blocks))
            case orders.RevokeBlocks():
                self._transport.revoke(order.lease)
            case orders.ReadBlocks(number):
                self._finish_steps()
                self._transport.read(
                    order.offer,
                    KV,
                    order.first,
                    order.blocks,
                    lambda succeeded: self._answer(orders.ReadEnded(number, succeeded)),
                )

    def close(self) -> None:
        orders.hang_up(self._leader)
        self._transport.close()

    def _run(self, order: orders.RunStep) -> None:
        decoder, kv, shape = self._loaded.decoder, self._loaded.kv, self._loaded.model.shape
        assert decoder is not None
        batch = AttentionBatch.from_table(order.table.copy(), kv.shape[-2], kv.device)
        tokens, axes = batch.num_tokens, shape.position_axes
        counts = [tokens, axes * tokens, order.logit_rows, order.media_rows or 0]
        integers = self._receive(torch.int64, sum(counts))
        token_ids, positions, logit_rows, media_tokens = integers.split_with_sizes(counts)
        media = None
        if order.media_rows is not None:
            media = media_tokens, self._receive(kv.dtype, order.media_rows, shape.embedding_width)
        decoder(token_ids, positions.view(axes, tokens), media, kv, batch, logit_rows)

    def _receive(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return self._ranks.broadcast(torch.empty(shape, dtype=dtype, device=self._ranks.device))

    def _finish_steps(self) -> None:
        if self._loaded.kv.is_cuda:
            torch.cuda.current_stream().synchronize()

    def _answer(self, answer: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # the next `obey` finds the hang-up
            self._leader.send_bytes(codec.encode(answer))
