"""Decides which tokens each step computes. It deals in counts and block numbers only."""

import bisect
import itertools
import math
import time
from collections.abc import Container, Iterable, Iterator
from collections.abc import Sequence as Many
from typing import Protocol

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.cache.groups import Group, SnapshotGroup, common_hit
from dynamo_mm.engine.pacer import token_cost
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.sequence import Chunk, Sequence, Table
from dynamo_mm.engine.shares import Shares, size_class
from dynamo_mm.engine.tiles.embedding_cache import EmbeddingCache
from dynamo_mm.protocol.fairness import FairQueue, Party
from dynamo_mm.protocol.messages import Started

# A shorter run of text ahead of a tile is not worth its own pass over the weights.
MIN_EARLY_CHUNK = 48
# Fewer tokens hardly shorten a step, which has to read the weights anyway.
_LEAST_CHUNK = 16
# A wrong guess spoils a recurrent state, so the right ones before it must run again.
_MOST_DRAFTS_WITH_STATES = 7


class OuterTiers(Protocol):
    def find(self, sequence: Sequence, hit: int, most: int) -> tuple[int, int]:
        """The hit with what can be read, and the blocks that earlier sequences shared."""

    def fetch(self, sequence: Sequence) -> None:
        """Start to read that, once it has its tables."""


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        groups: list[Group],
        embeddings: EmbeddingCache,
        reporter: Reporter,
    ) -> None:
        self.shares = Shares()
        self.waiting = FairQueue[Sequence](self.shares)
        self.running: dict[str, Sequence] = {}  # oldest first
        self.sources: OuterTiers | None = None
        self._turns = itertools.count()
        self._config = config
        self.block_size = config.tokens_per_block
        self.groups = groups
        self._keeps_states = any(isinstance(group, SnapshotGroup) for group in groups)
        self._embeddings = embeddings
        self._reporter = reporter

    def queue(self, sequence: Sequence, *, first: bool = False) -> None:
        self.waiting.add(sequence, size_class(sequence), first=first)

    def schedule(
        self,
        prefill_allowance: float,
        crowding: Container[Party] = (),
        for_batches: float = math.inf,
    ) -> list[Chunk]:
        """Every decode, then prefill up to the token budget and an allowance of `token_cost`.

        The `crowding` parties sit this step out, unless nobody else has a prompt to compute.
        Batches together get at most `for_batches` tokens.
        """
        prompts = [s for s in self.running.values() if not (s.awaits_kv or s.is_decoding)]
        if not any(s.party not in crowding and self._can_prefill(s) for s in prompts if crowding):
            crowding = ()
        chunks = self._schedule_decodes(crowding, for_batches)
        for_batches -= sum(chunk.sequence.standing.is_batch for chunk in chunks)
        budget = self._config.max_num_tokens - sum(chunk.end - chunk.start for chunk in chunks)
        decodes = len(chunks)
        for sequence in self.shares.order(
            prompts, lambda s: s.known - s.computed, next(self._turns)
        ):
            if budget <= 0 or prefill_allowance <= 0:
                break
            room = min(budget, for_batches) if sequence.standing.is_batch else budget
            if room <= 0 or sequence.party in crowding or sequence.job not in self.running:
                continue
            cost = token_cost(sequence.computed)
            is_first = len(chunks) == decodes
            limit = int(min(room, max(prefill_allowance / cost, _LEAST_CHUNK if is_first else 1)))
            if count := self._prefill_count(sequence, limit, is_first=is_first):
                chunks.append(self._chunk(sequence, count))
                self._reporter.working.add(sequence.job)
                budget -= count
                for_batches -= count * sequence.standing.is_batch
                prefill_allowance -= count * cost
        return chunks

    def has_prompts(self, but_for: Container[Party] = ()) -> bool:
        """Whether a step could compute any of one now."""
        prompts = (s for s in self.running.values() if not (s.awaits_kv or s.is_decoding))
        return any(s.party not in but_for and self._can_prefill(s) for s in prompts)

    def admit(self) -> list[Sequence]:
        """Start waiting sequences, in turn, each with room for all of its known tokens."""
        admitted: list[Sequence] = []
        passed: set[Sequence] = set()
        while heads := self.waiting.heads(passed):
            # Behind one that has to wait, only those start that bring their own room.
            if not any(self._try(each, passed, admitted, leads=each is heads[0]) for each in heads):
                break
        return [sequence for sequence in admitted if sequence.job in self.running]

    def _try(
        self, sequence: Sequence, passed: set[Sequence], admitted: list[Sequence], *, leads: bool
    ) -> bool:
        """Returns whether it was admitted or passed over."""
        if sequence.unread:
            return False
        has_turn = leads and len(self.running) < self._config.max_batch_size
        # It gets one try. If that made no room, the next would only undo the others' work again.
        may_displace = not sequence.has_displaced
        while has_turn or (may_displace and self._displace_for(sequence, passed)):
            has_turn = False
            hashes = sequence.hashes.extend(sequence.output)
            reusable = (sequence.prompt_length + len(sequence.output) - 1) // self.block_size
            if sequence.inspector:
                reusable = sequence.inspector.first // self.block_size * bool(self.groups)
            seen = self.groups[0].longest_hit(hashes, reusable) if reusable else 0
            if seen < reusable and self._is_under_way(sequence, seen):
                passed.add(sequence)
                return True
            if self._reserve(sequence, common_hit(self.groups, hashes, seen), seen, reusable):
                self.waiting.take(sequence)
                admitted.append(sequence)
                return True
        return False

    def _displace_for(self, newcomer: Sequence, passed: set[Sequence]) -> bool:
        if victim := self.shares.to_displace(newcomer, self.running.values()):
            self.remove(victim)
            self.queue(victim, first=True)
            passed.add(victim)
            newcomer.has_displaced = True
            self._reporter.counters["preemptions"] += 1
        return victim is not None

    def advance(self, chunks: Iterable[Chunk]) -> None:
        """Count launched chunks as done, so that the next step can be planned while they run."""
        for chunk in chunks:
            sequence, start, end, samples, draft = chunk
            self.shares.charge_chunk(chunk)
            sequence.computed, sequence.replays = end - len(draft), 0
            sequence.unread += samples
            self._reporter.counters["prompt_tokens_computed"] += max(
                0, min(end, sequence.prompt_length) - start
            )

    def draft_room(self, sequence: Sequence) -> int:
        """How many tokens may be guessed behind the known ones of a sequence that decodes."""
        if sequence.sampling is None or sequence.unread or sequence.replays or sequence.inspector:
            return 0
        left = sequence.sampling.max_tokens - len(sequence.output) - 1
        if self._keeps_states:  # a step that passed a block's end would leave no snapshot there
            left = min(left, -sequence.known % self.block_size, _MOST_DRAFTS_WITH_STATES)
        return min(left, self._config.max_draft_tokens) * bool(sequence.output)

    def with_draft(self, chunk: Chunk, tokens: Many[int]) -> Chunk:
        """A draft takes only blocks that are free, and is cut where they run out."""
        sequence, draft = chunk.sequence, tuple(tokens)
        while draft and not all(
            group.can_grow(sequence, table, chunk.end + len(draft))
            for group, table in self.tables(sequence)
        ):
            draft = draft[:-1]
        return self._chunk(sequence, 1 + len(draft), draft)

    def reject(self, chunk: Chunk) -> None:
        """Call it once the right part of a draft has been taken, if that was not all."""
        sequence = chunk.sequence
        for group, table in self.tables(sequence):
            group.rewind(sequence, table)
        if self._keeps_states:
            sequence.computed, sequence.replays = chunk.start, sequence.known - 1 - chunk.start

    def prepare_again(self, chunk: Chunk) -> Chunk:
        """The same without its draft, for a step that failed."""
        count = chunk.end - chunk.start - len(chunk.draft)
        return self._chunk(chunk.sequence, count) if chunk.draft else chunk

    def tables(self, sequence: Sequence) -> Iterator[tuple[Group, Table]]:
        return zip(self.groups, sequence.tables, strict=False)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer what the first `tokens` have left to the prefix cache."""
        tokens = min(tokens, sequence.computed)
        sequence.hashes.extend(sequence.output)
        for group, table in self.tables(sequence):
            if group.is_final or not sequence.awaits_kv or tokens == sequence.known:
                group.publish(sequence, table, tokens)

    def report_start(self, sequence: Sequence) -> None:
        """Call it when the sequence has all that was cached."""
        if not sequence.started:
            sequence.started = True
            tokens, tiles = min(sequence.computed, sequence.prompt_length), sequence.cached_tiles
            self._reporter.counters["prompt_tokens_cached"] += tokens
            waited = time.monotonic() - sequence.arrived
            fetched = tuple(
                (name, min(count, tokens if "tokens" in name else tiles))
                for name, count in sequence.fetched.items()
            )
            self._reporter.events.append(Started(sequence.job, waited, tokens, tiles, fetched))

    def retire(self, sequence: Sequence) -> None:
        """Stop scheduling a running sequence, which keeps its KV blocks until `remove`."""
        del self.running[sequence.job]
        self._release_tiles(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.job in self.running:
            self.retire(sequence)
        self.waiting.discard(sequence)
        for group, table in self.tables(sequence):
            group.release(table)
        sequence.tables, sequence.fetch = [], None
        sequence.computed = sequence.replays = 0

    def restart(self, sequence: Sequence) -> None:
        """Free its blocks and queue it first. It will compute whatever is no longer cached."""
        self.remove(sequence)
        sequence.awaits_kv = sequence.is_pinned = False
        self.queue(sequence, first=True)

    def _release_tiles(self, sequence: Sequence) -> None:
        self._embeddings.release(sequence.job)
        sequence.arena_rows, sequence.holds_tiles = None, False

    def _can_prefill(self, sequence: Sequence) -> bool:
        return self._prefill_count(sequence, self._config.max_num_tokens, is_first=True) > 0

    def _schedule_decodes(self, crowding: Container[Party], for_batches: float) -> list[Chunk]:
        chunks, budget = list[Chunk](), self._config.max_num_tokens
        for sequence in list(self.running.values()):
            if budget <= sequence.replays:
                break
            # Those still on their way are awaited, so that the cache has them after a preemption.
            if (
                sequence.holds_tiles
                and sequence.computed >= sequence.prompt_length
                and all(self._embeddings.is_ready(tile.key) for tile in sequence.layout.tiles)
            ):
                self._release_tiles(sequence)
            if (
                sequence.is_decoding
                and sequence.party not in crowding
                and (for_batches > 0 or not sequence.standing.is_batch)
                and not (sequence.awaits_kv or sequence.is_at_limit)
                and sequence.job in self.running
                and self._media_limit(sequence) > sequence.computed
                and self._grow(sequence)
            ):
                chunks.append(self._chunk(sequence, 1 + sequence.replays))
                budget -= 1 + sequence.replays
                for_batches -= sequence.standing.is_batch
        chunks = [chunk for chunk in chunks if chunk.sequence.job in self.running]
        # Neighbours share the reading of their adapter.
        return sorted(chunks, key=lambda chunk: chunk.sequence.adapter)

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for one more token, preempting other sequences or at last this one."""
        for group, table in self.tables(sequence):
            while not group.can_grow(sequence, table, sequence.known):
                # Blocks under a read or a lease would not come free.
                free = (s for s in self.running.values() if s.sampling and not s.awaits_kv)
                victim = self.shares.last(free)
                self.restart(victim)
                self._reporter.counters["preemptions"] += 1
                if victim is sequence:
                    return False
        return True

    def _prefill_count(self, sequence: Sequence, limit: int, *, is_first: bool) -> int:
        remaining = sequence.known - sequence.computed
        ready = self._media_limit(sequence) - sequence.computed
        if not self._config.enable_chunked_prefill:
            count = remaining if ready == remaining and (is_first or remaining <= limit) else 0
        else:
            count = min(ready, limit) if ready >= min(remaining, limit, MIN_EARLY_CHUNK) else 0
        start, points = sequence.computed, sequence.resume_points
        end = min([start + count, *points[bisect.bisect_right(points, start) :][:1]])
        if count and (span := sequence.layout.whole_span_across(end)):
            can_overrun = is_first and span.stop <= start + ready
            end = span.start if span.start > start else span.stop if can_overrun else start
        return end - start

    def _media_limit(self, sequence: Sequence) -> int:
        """The first uncomputed token whose embedding is missing, or else the end."""
        if sequence.fetch:
            return sequence.computed
        if sequence.computed < sequence.prompt_length:
            for start, end, key in sequence.layout.tile_spans:
                if end > sequence.computed and not self._embeddings.is_ready(key):
                    return min(max(start, sequence.computed), sequence.known)
        return sequence.known

    def _chunk(self, sequence: Sequence, count: int, draft: tuple[int, ...] = ()) -> Chunk:
        end = sequence.computed + count
        for group, table in self.tables(sequence):
            group.prepare(sequence, table, end)
        samples = sequence.sampling is not None and end >= sequence.known
        return Chunk(sequence, sequence.computed, end, samples, draft)

    def _is_under_way(self, sequence: Sequence, block: int) -> bool:
        """Whether a running sequence is about to publish this block, so that waiting is free."""
        wanted = sequence.hashes.values[block]
        size = self.block_size
        return not sequence.awaits_kv and any(
            (other.fetch or other.tables[0].published <= block)
            and block < min(len(other.hashes.values), other.known // size)
            and other.hashes.values[block] == wanted
            for other in self.running.values()
        )

    def _reserve(self, sequence: Sequence, hit: int, seen: int, most: int) -> bool:
        """It resumes after `hit` blocks, or up to `most`. Earlier ones shared its first `seen`."""
        streams = [other for other in self.running.values() if other.sampling]
        if not all(group.fits(sequence, hit, streams) for group in self.groups):
            return False
        cached_tiles = self._embeddings.acquire(sequence.job, sequence.layout.tiles)
        if cached_tiles is None:
            return False
        size, sequence.cached_tiles = self.block_size, cached_tiles
        if self.sources:  # a longer hit needs no more room
            hit, seen_elsewhere = self.sources.find(sequence, hit, most)
            seen = max(seen, seen_elsewhere)
        sequence.tables = [group.admit(sequence, hit) for group in self.groups]
        sequence.computed, sequence.holds_tiles = hit * size, bool(sequence.layout.tiles)
        if self._keeps_states:
            # Where others part from it: after a shared opening, after each picture, and at its end.
            ends = (seen * size, *sequence.layout.item_ends, sequence.known - 1, sequence.known)
            sequence.resume_points = sorted({end - end % size for end in ends})
        self.running[sequence.job] = sequence
        if self.sources and sequence.fetch:
            self.sources.fetch(sequence)
        else:
            self.report_start(sequence)
        return True
