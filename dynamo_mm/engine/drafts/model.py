"""Guesses from a smaller model, or from a checkpoint's own MTP layer. It has KV of its own."""

import time
from collections.abc import Callable, Generator
from collections.abc import Sequence as Many
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.engine.cache.block_pool import BlockPool
from dynamo_mm.engine.drafts.loading import DraftModel
from dynamo_mm.engine.drafts.odds import Guess, Odds
from dynamo_mm.engine.noise import Noise
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.engine.token_layout import TEXT
from dynamo_mm.kernels.batch import block_size_of, view_caches
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.interface import Step
from dynamo_mm.models.layers.predictor import Predictor

# By the fifth of the model's own confidence. The last is for a token that it has yet to give.
_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.92, 0.7)
_UNSEEN = len(_PRIORS) - 1
_HOPE = 0.05  # the weight, in each step without it, of the first estimate
_LEAST_CATCH_UP, _MOST_CATCH_UP = 32, 2048
_MOST_STATES = 64


@dataclass(eq=False)
class _Track:
    sequence: Sequence
    unfed: list[int]
    states: list[torch.Tensor] = field(default_factory=list)  # that gave each of `unfed`, for MTP
    hearing: Generator[None, None, list[torch.Tensor]] | None = None  # until it has its sound
    blocks: list[int] = field(default_factory=list)
    length: int = 0  # of its KV
    odds: Odds = field(default_factory=lambda: Odds(_PRIORS))
    tokens: list[int] = field(default_factory=list)  # the latest guess
    kinds: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    @property
    def next_chance(self) -> float:
        return (self.chances[-1] if self.chances else 1.0) * self.odds.of[_UNSEEN]


class ModelGuesser:
    def __init__(self, model: DraftModel, noise: Noise) -> None:
        self.reads_states = model.reads_states
        self.round_seconds = 0.0
        self._model = model
        self._noise = noise
        self._device = model.pools[0].device
        self._block_size = block_size_of(model.pools[0])
        self.pool = BlockPool(len(model.pools[0]))
        self._tracks: dict[Sequence, _Track] = {}
        self._token_seconds = 0.0

    def follow(self, sequence: Sequence, fresh: list[int], states: torch.Tensor | None) -> None:
        """A step has given it these tokens, which were drawn from those hidden states."""
        if (track := self._tracks.get(sequence)) is None:
            layout, tower, sound = sequence.layout, self._model.tower, sequence.prompt.sound
            text = (layout.token_ids if tower else layout.token_ids[layout.rows == TEXT]).tolist()
            earlier = [] if self.reads_states else [*text, *sequence.output[: -len(fresh)]]
            track = self._tracks[sequence] = _Track(sequence, earlier)
            track.hearing = tower([sound]) if tower and sound is not None else None
        track.unfed += fresh
        if states is not None and isinstance(self._model.decoder, Predictor):
            track.states += map(self._model.decoder.state_of, states[: len(fresh)])
            del track.unfed[:-_MOST_STATES], track.states[:-_MOST_STATES]
        track.odds.learn(_UNSEEN, _PRIORS[_UNSEEN], _HOPE * len(fresh) * (not track.tokens))

    def promise(self, sequence: Sequence) -> float:
        """The chance that its first token would be right."""
        track = self._tracks.get(sequence)
        return track.odds.of[_UNSEEN] if track and track.unfed else 0.0

    def guess(
        self, room: dict[Sequence, int], seconds: float, pays: Callable[[Many[float]], bool]
    ) -> dict[Sequence, Guess]:
        """Rounds give each sequence one more token, while `pays` says so of their chances."""
        deadline = time.perf_counter() + seconds
        tracks = [self._tracks[sequence] for sequence in room]
        for track in tracks:
            track.tokens, track.kinds, track.chances = [], [], []
        if not pays([track.next_chance for track in tracks]):
            return {}
        tracks = self._catch_up([t for t in tracks if self._reserve(t, room[t.sequence])], seconds)
        going, inputs = tracks, [(track.unfed, track.states) for track in tracks]
        while going:
            started = time.perf_counter()
            hidden = self._run(going, inputs, wanted=True)
            self._draw(going, hidden)
            now = time.perf_counter()
            self.round_seconds += 0.2 * (now - started - self.round_seconds)
            states = self._model.next_states(hidden)
            rest = [i for i, track in enumerate(going) if len(track.tokens) < room[track.sequence]]
            inputs = [(going[i].tokens[-1:], [] if states is None else [states[i]]) for i in rest]
            going = [going[i] for i in rest]
            if now + self.round_seconds > deadline or not pays([t.next_chance for t in going]):
                break
        for track in tracks:
            track.length -= len(track.tokens) - 1  # its guesses are not yet part of the answer
            track.unfed, track.states = [], []
        return {track.sequence: Guess("model", track.tokens, track.chances) for track in tracks}

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        track = self._tracks[sequence]
        for place, kind in enumerate(track.kinds[: min(drafted, accepted + 1)]):
            track.odds.learn(kind, place < accepted)
            track.odds.learn(_UNSEEN, place < accepted)

    def forget_ended(self) -> None:
        for sequence in [each for each in self._tracks if each.ended]:
            self.pool.release(self._tracks.pop(sequence).blocks)

    def _reserve(self, track: _Track, drafts: int) -> bool:
        tokens = track.length + len(track.unfed) + drafts
        lacking = -(-tokens // self._block_size) - len(track.blocks)
        if tokens > self._model.shape.max_positions or lacking > self.pool.free:
            return False
        track.blocks += self.pool.allocate(lacking)
        return True

    def _catch_up(self, tracks: list[_Track], seconds: float) -> list[_Track]:
        """Those that are ready to guess. One of the others reads on, for as long as it may."""
        ready = [track for track in tracks if len(track.unfed) <= _LEAST_CATCH_UP]
        behind = next((track for track in tracks if track not in ready), None)
        if behind is None:
            return ready
        if behind.hearing:
            self._hear(behind, behind.hearing, time.perf_counter() + seconds)
            return ready
        fitting = seconds / self._token_seconds if self._token_seconds else 0
        count = int(min(max(fitting, _LEAST_CATCH_UP), _MOST_CATCH_UP, len(behind.unfed) - 1))
        started = time.perf_counter()
        self._run([behind], [(behind.unfed[:count], behind.states[:count])], wanted=False)
        self._token_seconds = (time.perf_counter() - started) / count
        del behind.unfed[:count], behind.states[:count]
        return ready

    def _hear(
        self, track: _Track, steps: Generator[None, None, list[torch.Tensor]], deadline: float
    ) -> None:
        """Encodes its sound in slices, and then reads its prompt, which starts with those rows."""
        try:
            next(steps)
            while time.perf_counter() < deadline:
                next(steps)
        except StopIteration as stop:
            self._run([track], [(track.unfed[:-1], [])], wanted=False, rows=stop.value[0])
            track.hearing, track.unfed = None, track.unfed[-1:]

    def _run(
        self,
        tracks: list[_Track],
        inputs: list[tuple[list[int], list[torch.Tensor]]],
        *,
        wanted: bool,
        rows: torch.Tensor | None = None,  # in place of the first tokens
    ) -> torch.Tensor:
        model, counts = self._model, [len(tokens) for tokens, _ in inputs]
        places = [np.arange(n) + track.length for track, n in zip(tracks, counts, strict=True)]
        ids = np.concatenate([tokens for tokens, _ in inputs])
        ids = ids if model.own_ids is None else model.own_ids[ids]
        ids = ids.clip(max=model.shape.vocab_size - 1)
        token_ids, positions = to_device(np.stack([ids, np.concatenate(places)]), self._device)
        if self.reads_states:
            rows = torch.stack([state for _, states in inputs for state in states])
        media = None if rows is None else (torch.arange(len(rows), device=self._device), rows)
        contexts = [track.length + n for track, n in zip(tracks, counts, strict=True)]
        tables = [[track.blocks for track in tracks]] * len(model.pools)
        ends = to_device(np.cumsum(counts)[: len(counts) * wanted] - 1, self._device)
        caches = view_caches(model.pools, counts, contexts, tables)
        axes = positions.repeat(model.shape.position_axes, 1)
        hidden = model.decoder.forward(Step(token_ids, axes, media, caches, ends))
        for track, context in zip(tracks, contexts, strict=True):
            track.length = context
        return hidden

    def _draw(self, tracks: list[_Track], hidden: torch.Tensor) -> None:
        """With the noise that the answer's own draw will get, so that the two mostly agree."""
        logits = self._model.decoder.logits(hidden)
        if (own_ids := self._model.own_ids) is not None:
            logits = logits[:, own_ids]
        logits = F.pad(logits, (0, self._model.vocabulary - logits.shape[1]), value=-torch.inf)
        draws = [
            (s, t.sequence.known + len(t.tokens)) for t in tracks if (s := t.sequence.sampling)
        ]
        confidence, token_ids = self._noise(logits, draws).softmax(-1).nan_to_num_().max(-1)
        for track, sure, token in zip(tracks, confidence.tolist(), token_ids.tolist(), strict=True):
            kind = min(int(sure * _UNSEEN), _UNSEEN - 1)
            track.chances.append((track.chances or [1.0])[-1] * track.odds.of[kind])
            track.tokens.append(token)
            track.kinds.append(kind)
