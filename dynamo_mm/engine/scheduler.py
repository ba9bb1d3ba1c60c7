"""Decides which tokens each step computes. It deals in counts and block numbers only."""

import time
from collections import deque
from collections.abc import Iterable

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.cache.block_pool import BlockPool
from dynamo_mm.engine.journal import Journal
from dynamo_mm.engine.pacer import token_cost
from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.engine.tiles.embedding_cache import EmbeddingCache
from dynamo_mm.protocol.messages import Started

# A shorter run of text ahead of a tile is not worth its own pass over the weights.
MIN_EARLY_CHUNK = 48
# A stream with more room than this in its last block does not need its next one soon.
_NEAR_TOKENS = 128
# Fewer tokens hardly shorten a step, which has to read the weights anyway.
_LEAST_CHUNK = 16


class Scheduler:
    def __init__(
        self, config: EngineConfig, pool: BlockPool, embeddings: EmbeddingCache, journal: Journal
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[str, Sequence] = {}  # oldest first
        self._config = config
        self._block_size = config.tokens_per_block
        self._pool = pool
        self._embeddings = embeddings
        self._journal = journal

    def schedule(self, prefill_allowance: float) -> list[Chunk]:
        """Every decode, then prefill up to the token budget and an allowance of `token_cost`."""
        chunks = self._schedule_decodes()
        budget = self._config.max_num_tokens - len(chunks)
        decodes = len(chunks)
        for sequence in self.running.values():
            if budget <= 0 or prefill_allowance <= 0:
                break
            if sequence.awaits_kv or sequence.is_decoding:
                continue
            cost = token_cost(sequence.computed)
            is_first = len(chunks) == decodes
            limit = int(min(budget, max(prefill_allowance / cost, _LEAST_CHUNK if is_first else 1)))
            if count := self._prefill_count(sequence, limit, is_first=is_first):
                chunks.append(self._chunk(sequence, count))
                budget -= count
                prefill_allowance -= count * cost
        return chunks

    def admit(self) -> list[Sequence]:
        """Start waiting sequences, in order, each with all the blocks that its tokens need."""
        admitted: list[Sequence] = []
        passed_over: list[Sequence] = []
        while self.waiting and len(self.running) < self._config.max_batch_size:
            sequence = self.waiting[0]
            if sequence.unread:
                break
            hashes = sequence.hashes.extend(sequence.output)
            reusable = (sequence.prompt_length + len(sequence.output) - 1) // self._block_size
            cached = self._pool.match(hashes[:reusable])
            if len(cached) < reusable and self._is_under_way(sequence, len(cached)):
                passed_over.append(self.waiting.popleft())
            elif self._reserve(sequence, cached):
                admitted.append(self.waiting.popleft())
            else:
                break
        self.waiting.extendleft(reversed(passed_over))
        return admitted

    def advance(self, chunks: Iterable[Chunk]) -> None:
        """Count launched chunks as done, so that the next step can be planned while they run."""
        for sequence, start, end, samples in chunks:
            sequence.computed = end
            sequence.unread += samples
            self._journal.counters["prompt_tokens_computed"] += max(
                0, min(end, sequence.prompt_length) - start
            )

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer the blocks that the first `tokens` fill to the prefix cache."""
        full = min(tokens, sequence.computed) // self._block_size
        if full > sequence.published:
            hashes = sequence.hashes.extend(sequence.output)
            for index in range(sequence.published, full):
                self._pool.publish(sequence.blocks[index], hashes[index])
            sequence.published = full

    def retire(self, sequence: Sequence) -> None:
        """Stop scheduling a running sequence, which keeps its KV blocks until `remove`."""
        del self.running[sequence.job]
        self._embeddings.release(sequence.job)
        sequence.arena_rows = None

    def remove(self, sequence: Sequence) -> None:
        if sequence.job in self.running:
            self.retire(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.published = 0

    def restart(self, sequence: Sequence) -> None:
        """Free its blocks and queue it first. It will compute whatever is no longer cached."""
        self.remove(sequence)
        sequence.awaits_kv = False
        self.waiting.appendleft(sequence)

    def rewind(self, sequence: Sequence) -> None:
        """Compute its unfinished block again."""
        sequence.computed -= sequence.computed % self._block_size

    def _schedule_decodes(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        for sequence in list(self.running.values()):
            if len(chunks) == self._config.max_num_tokens:
                break
            if (
                sequence.is_decoding
                and not (sequence.awaits_kv or sequence.is_at_limit)
                and sequence.job in self.running
                and self._media_limit(sequence) > sequence.computed
                and self._grow(sequence)
            ):
                chunks.append(self._chunk(sequence, 1))
        return chunks

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for one more token, preempting younger sequences or at last this one."""
        if sequence.known > len(sequence.blocks) * self._block_size:
            while not self._pool.free:
                # Blocks under a read or a lease would not come free.
                youngest_first = reversed(self.running.values())
                victim = next(s for s in youngest_first if s.sampling and not s.awaits_kv)
                self.restart(victim)
                self._journal.counters["preemptions"] += 1
                if victim is sequence:
                    return False
            sequence.blocks += self._pool.allocate(1)
        return True

    def _prefill_count(self, sequence: Sequence, limit: int, *, is_first: bool) -> int:
        remaining = sequence.known - sequence.computed
        ready = self._media_limit(sequence) - sequence.computed
        if not self._config.enable_chunked_prefill:
            return remaining if ready == remaining and (is_first or remaining <= limit) else 0
        return min(ready, limit) if ready >= min(remaining, limit, MIN_EARLY_CHUNK) else 0

    def _media_limit(self, sequence: Sequence) -> int:
        """The first uncomputed token whose embedding is missing, or else the end."""
        if sequence.computed < sequence.prompt_length:
            for start, end, key in sequence.layout.tile_spans:
                if end > sequence.computed and not self._embeddings.is_ready(key):
                    return min(max(start, sequence.computed), sequence.known)
        return sequence.known

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        end = sequence.computed + count
        samples = sequence.sampling is not None and end == sequence.known
        return Chunk(sequence, sequence.computed, end, samples)

    def _is_under_way(self, sequence: Sequence, block: int) -> bool:
        """Whether a running sequence is about to publish this block, so that waiting is free."""
        wanted = sequence.hashes.values[block]
        size = self._block_size
        return not sequence.awaits_kv and any(
            other.published <= block < min(len(other.hashes.values), other.known // size)
            and other.hashes.values[block] == wanted
            for other in self.running.values()
        )

    def _reserve(self, sequence: Sequence, cached: list[int]) -> bool:
        needed = -(-sequence.known // self._block_size) - len(cached)
        # Leave each stream its next block, or the newcomer would only be preempted.
        headroom = sum(
            other.sampling is not None and -other.known % self._block_size < _NEAR_TOKENS
            for other in self.running.values()
        )
        if needed + headroom > self._pool.free - self._pool.count_idle(cached):
            return False
        cached_tiles = self._embeddings.acquire(sequence.job, sequence.layout.tiles)
        if cached_tiles is None:
            return False
        self._pool.retain(cached)
        sequence.blocks = cached + self._pool.allocate(needed)
        sequence.published = len(cached)
        sequence.computed = len(cached) * self._block_size
        self.running[sequence.job] = sequence
        if not sequence.started:
            sequence.started = True
            cached_tokens = min(sequence.computed, sequence.prompt_length)
            self._journal.counters["prompt_tokens_cached"] += cached_tokens
            waited = time.monotonic() - sequence.arrived
            self._journal.events.append(Started(sequence.job, waited, cached_tokens, cached_tiles))
        return True
