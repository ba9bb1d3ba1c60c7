"""Runs scheduled chunks through the decoder."""

import time
from collections.abc import Sequence as Many
from dataclasses import dataclass, field

import numpy as np
import torch

from dynamo_mm.engine.alignment import token_starts
from dynamo_mm.engine.head import HeadPlan
from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.noise import select_noise
from dynamo_mm.engine.sampler import Sampled, sample
from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.engine.tiles.embedding_arena import EmbeddingArena
from dynamo_mm.engine.tiles.embedding_cache import EmbeddingCache
from dynamo_mm.engine.token_layout import TEXT
from dynamo_mm.kernels.batch import view_caches
from dynamo_mm.kernels.staging import to_device, to_host
from dynamo_mm.models.interface import Step
from dynamo_mm.models.layers.decoder import LayeredDecoder
from dynamo_mm.protocol.request import Align, Findings, Token


@dataclass
class LaunchedStep:
    """A step that a GPU may still be running."""

    chunks: Many[Chunk]
    started: float
    sampled: Sampled | None
    row_of: dict[str, int]  # by job
    exported: dict[str, torch.Tensor]  # by job, the logits that another worker samples from
    finished: torch.cuda.Event | None
    # By job, a row for its last known token and for each of its draft's.
    logits: dict[str, torch.Tensor] = field(default_factory=dict)
    states: dict[str, torch.Tensor] = field(default_factory=dict)  # for an MTP layer
    findings: dict[str, Findings] = field(default_factory=dict)

    def result(self) -> list[Token | None]:
        if self.finished is not None:
            self.finished.synchronize()
        return self.sampled.read() if self.sampled else []


class ModelRunner:
    def __init__(self, loaded: Loaded, cache: EmbeddingCache, arena: EmbeddingArena) -> None:
        self._decoder = loaded.decoder
        self._pools = loaded.pools
        self._device = loaded.kernels.device
        self._position_axes = loaded.model.shape.position_axes
        self._cache = cache
        self._arena = arena
        self.pooling_head = loaded.model.load_pooling_head() if loaded.decoder else None
        self._keeps_states = loaded.draft_model is not None and loaded.draft_model.reads_states
        self._graphs = None if self._keeps_states else loaded.graphs
        self.noise = select_noise(self._device, loaded.model.shape.vocab_size)

    def launch(self, chunks: Many[Chunk], previous: LaunchedStep | None) -> LaunchedStep:
        """Changes no sequence's counts, and may be repeated."""
        assert self._decoder is not None
        started = time.perf_counter()
        token_ids, positions, media = self._gather_inputs(chunks)
        counts = [chunk.end - chunk.start for chunk in chunks]
        if previous is not None and previous.sampled is not None:
            last_tokens = np.cumsum(counts) - 1
            unread = [i for i, chunk in enumerate(chunks) if chunk.sequence.unread]
            places = np.array([previous.row_of[chunks[i].sequence.job] for i in unread], np.int64)
            sampled_ids = previous.sampled.device_token_ids[self._to_device(places)]
            token_ids[self._to_device(last_tokens[unread])] = sampled_ids

        sampling = [chunk for chunk in chunks if chunk.samples]
        contexts = [chunk.end for chunk in chunks]
        by_group = zip(*(chunk.sequence.tables for chunk in chunks), strict=True)
        tables = [[table.blocks for table in group] for group in by_group]
        adapters = [(chunk.sequence.adapter, chunk.end - chunk.start) for chunk in chunks]
        adapters = adapters if any(key for key, _ in adapters) else []
        is_plain = media is None and len(sampling) == len(token_ids) and not adapters
        if is_plain and self._graphs and self._graphs.covers(len(chunks)):
            logits = self._graphs.run(token_ids, positions, contexts, tables)
        else:
            caches = view_caches(self._pools, counts, contexts, tables, self._visible_ends(chunks))
            head = HeadPlan(chunks)
            wanted = self._to_device(np.array(head.wanted, np.int64))
            step = Step(token_ids, positions, media, caches, wanted, adapters)
            hidden = self._decoder.forward(step)
            logits = head.run(self._decoder, hidden)

        ending = [chunk for chunk in chunks if chunk.end >= chunk.sequence.known]
        findings = {s.job: s.inspector.conclude(s) for s, *_ in ending if s.inspector}
        ending = [chunk for chunk in ending if chunk.samples or chunk.sequence.exports]
        rows = _by_job(ending, logits) if len(logits) > len(sampling) else {}
        exported = {
            c.sequence.job: to_host(rows[c.sequence.job][0]) for c in ending if not c.samples
        }
        if rows and sampling:
            logits = torch.stack([rows[chunk.sequence.job][0] for chunk in sampling])
        launched = self._sample(chunks, started, logits, exported)
        launched.logits, launched.findings = rows, findings
        if self._keeps_states:
            launched.states = _by_job(ending, hidden[self._to_device(np.array(head.ends, int))])
        return launched

    def sample_from(self, chunks: Many[Chunk], logits: torch.Tensor) -> list[Token | None]:
        """For chunks whose logits an earlier step, or another worker, has computed."""
        return self._sample(chunks, 0.0, logits.to(self._device), {}).result()

    def _sample(
        self,
        chunks: Many[Chunk],
        started: float,
        logits: torch.Tensor,
        exported: dict[str, torch.Tensor],
    ) -> LaunchedStep:
        sampling = [c.without_draft() if c.draft else c for c in chunks if c.samples]
        sampled = sample(logits, sampling, self.noise) if sampling else None
        finished = (
            torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        )
        row_of = {chunk.sequence.job: row for row, chunk in enumerate(sampling)}
        return LaunchedStep(chunks, started, sampled, row_of, exported, finished)

    def align(self, sequence: Sequence, asked: Align) -> np.ndarray:
        """Runs the text once more, since a fused step keeps no queries."""
        assert isinstance(self._decoder, LayeredDecoder)
        start, end = asked.text_start, sequence.prompt_length
        token_ids, positions, _ = self._gather_inputs([Chunk(sequence, start, end, False)])
        tables = [[table.blocks] for table in sequence.tables]
        caches = view_caches(self._pools, [end - start], [end], tables)
        audio = self._arena.read(self._media_rows(sequence, slice(asked.audio_rows)))
        step = Step(token_ids, positions, None, caches, token_ids[:0])
        scores = self._decoder.cross_scores(step, self._to_device(audio), asked.heads)
        # A token's time shows in the attention of the one before, which predicts it.
        return token_starts(scores, asked.first - 1 - start)

    def _gather_inputs(
        self, chunks: Many[Chunk]
    ) -> tuple[torch.Tensor, torch.Tensor, tuple[torch.Tensor, torch.Tensor] | None]:
        total = sum(chunk.end - chunk.start for chunk in chunks)
        inputs = np.zeros((1 + self._position_axes, total), np.int64)
        token_ids, positions = inputs[0], inputs[1:]
        media_tokens, media_rows = [], []
        at = 0
        for sequence, start, end, _, draft in chunks:
            layout, length = sequence.layout, sequence.prompt_length
            if start < length:
                part = slice(start, min(end, length))
                if layout.tiles:
                    rows = self._media_rows(sequence, part)
                    media_tokens.append(at + np.flatnonzero(layout.rows[part] != TEXT))
                    media_rows.append(rows)
                count = part.stop - start
                token_ids[at : at + count] = layout.token_ids[part]
                positions[:, at : at + count] = layout.positions[:, part]
                at += count
            for index in range(max(start, length), end):
                if index - length < len(sequence.output):
                    token_ids[at] = sequence.output[index - length]
                positions[:, at] = index + layout.output_shift
                at += 1
            if draft:
                token_ids[at - len(draft) : at] = draft

        media = None
        if any(map(len, media_rows)):
            embeddings = self._arena.read(np.concatenate(media_rows))
            media = self._to_device(np.concatenate(media_tokens)), self._to_device(embeddings)
        on_device = self._to_device(inputs)
        return on_device[0], on_device[1:], media

    def _visible_ends(self, chunks: Many[Chunk]) -> torch.Tensor | None:
        if not any(c.sequence.layout.longest_whole_span and c.is_prefill for c in chunks):
            return None
        ends = [chunk.sequence.layout.visible_ends(chunk.start, chunk.end) for chunk in chunks]
        return self._to_device(np.concatenate(ends))

    def _media_rows(self, sequence: Sequence, part: slice) -> np.ndarray:
        """The arena rows of the media tokens in `part`, pruning any video that it reaches."""
        layout = sequence.layout
        if sequence.arena_rows is None:
            entries = (self._cache.entries[tile.key] for tile in layout.tiles)
            sequence.arena_rows = np.concatenate([self._arena.rows_of(e) for e in entries])
        for span in list(layout.unpruned):
            if span.start < part.stop and part.start < span.end:
                entries = (self._cache.entries[tile.key] for tile in span.item.tiles)
                layout.prune(span, self._arena.rows_to_keep(entries, span.item.dropped_rows))
        rows = layout.rows[part]
        return sequence.arena_rows[rows[rows != TEXT]]

    def _to_device(self, values: np.ndarray | torch.Tensor) -> torch.Tensor:
        return to_device(values, self._device)


def _by_job(chunks: Many[Chunk], rows: torch.Tensor) -> dict[str, torch.Tensor]:
    parts = rows.split_with_sizes([1 + len(chunk.draft) for chunk in chunks])
    return {chunk.sequence.job: part for chunk, part in zip(chunks, parts, strict=True)}
