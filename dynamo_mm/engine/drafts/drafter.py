"""Chooses the guesses that a step checks: those that give more tokens than their time would."""

import logging
import math
from collections.abc import Mapping
from collections.abc import Sequence as Many

import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.drafts.cost import StepCost
from dynamo_mm.engine.drafts.guesser import Guesser
from dynamo_mm.engine.drafts.model import ModelGuesser
from dynamo_mm.engine.drafts.odds import Guess
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.protocol.messages import Drafted

logger = logging.getLogger(__name__)

# Both the chances and the costs are estimates.
_MARGIN = 1.1


class Drafter:
    """Times are in plain steps of the same batch, unless they are called seconds."""

    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler,
        model: ModelGuesser | None,
        reporter: Reporter,
    ) -> None:
        self._config = config
        self._scheduler = scheduler
        self._model = model
        self._reporter = reporter
        self._costs: dict[int, StepCost] = {}  # by the batch's size, roughly
        self._guessers: dict[Sequence, Guesser] = {}
        self._sources: dict[Sequence, str] = {}  # of the latest drafts

    def propose(
        self, chunks: list[Chunk], seconds: float, *, may_overlap: bool
    ) -> tuple[list[Chunk], bool]:
        """The same step with drafts, which take no more than `seconds` and the token budget.

        Also whether the next step may overlap it: a draft needs the tokens before it.
        """
        self._guessers = {s: guesser for s, guesser in self._guessers.items() if not s.ended}
        if self._model:
            self._model.forget_ended()
        chunks = self._extend(chunks, seconds)
        return chunks, may_overlap and not self._is_promising(chunks)

    def learn(
        self, chunks: Many[Chunk], states: Mapping[str, torch.Tensor], seconds: float
    ) -> float:
        """Call it once a step's tokens are in. Returns how much of its time went on drafts."""
        for chunk in chunks:
            if self._model and chunk.samples and not chunk.sequence.ended:
                self._model.follow(chunk.sequence, _given(chunk), states.get(chunk.sequence.job))
            if chunk.draft:
                self._conclude(chunk)
        decodes = [chunk for chunk in chunks if not chunk.is_prefill]
        if not decodes:
            return 0.0
        cost = self._cost(len(decodes))
        more = sum(chunk.end - chunk.start - 1 for chunk in decodes)
        if len(decodes) == len(chunks):
            cost.observe(more, seconds)
        return min(more * cost.share * cost.plain_seconds, seconds * more / (more + 1))

    def _extend(self, chunks: list[Chunk], seconds: float) -> list[Chunk]:
        decodes = [chunk.sequence for chunk in chunks if chunk.sequence.is_decoding]
        budget = self._config.max_num_tokens - sum(chunk.end - chunk.start for chunk in chunks)
        if not (decodes and (self._config.drafts or self._model)) or min(budget, seconds) <= 0:
            return chunks
        cost = self._cost(len(decodes))
        if cost.plain_seconds:
            budget = int(min(budget, seconds / (cost.share * cost.plain_seconds)))
        room = {s: n for s in decodes if (n := min(self._scheduler.draft_room(s), budget))}
        try:
            guesses = {s: self._guess(s, n, cost.share * len(decodes)) for s, n in room.items()}
            if self._model and cost.plain_seconds:
                guesses |= self._ask_model(self._model, room, guesses, len(decodes), seconds)
        except Exception:
            logger.exception("A step goes without drafts, and later ones without the draft model")
            self._model = None
            return chunks
        counts = _choose(guesses, len(decodes), cost, budget)
        self._sources = {sequence: guesses[sequence].source for sequence in counts}
        return [
            self._scheduler.with_draft(chunk, guesses[chunk.sequence].tokens[:count])
            if (count := counts.get(chunk.sequence))
            else chunk
            for chunk in chunks
        ]

    def _is_promising(self, chunks: Many[Chunk]) -> bool:
        streams = [chunk.sequence for chunk in chunks if chunk.samples]
        if not streams or any(chunk.draft for chunk in chunks):
            return bool(streams)
        least = _MARGIN * self._cost(len(streams)).share * len(streams)
        worth = sum(
            max(self._guess(s, 4, least).worth, self._model.promise(s) if self._model else 0)
            for s in streams
        )
        return worth > len(streams) / 2

    def _conclude(self, chunk: Chunk) -> None:
        sequence, drafted = chunk.sequence, len(chunk.draft)
        # Only the last token that the step gave can differ from the draft.
        accepted = sum(a == b for a, b in zip(_given(chunk), chunk.draft, strict=False))
        source, reporter = self._sources.pop(sequence), self._reporter
        reporter.counters.update(drafted_tokens=drafted, accepted_tokens=accepted)
        # Ahead of the job's tokens, since the last of those ends it.
        reporter.events.insert(0, Drafted(sequence.job, source, drafted, accepted))
        if source == "model" and self._model:
            self._model.learn(sequence, drafted, accepted)
        elif guesser := self._guessers.get(sequence):
            guesser.learn(source, drafted, accepted)

    def _cost(self, batch: int) -> StepCost:
        size = round(4 * math.log2(batch))
        return self._costs.get(size) or self._costs.setdefault(size, StepCost(batch))

    def _guess(self, sequence: Sequence, most: int, least_chance: float) -> Guess:
        if not self._config.drafts or least_chance >= 1:
            return Guess("")
        if (guesser := self._guessers.get(sequence)) is None:
            guesser = self._guessers[sequence] = Guesser(sequence)
        return guesser.guess(most, least_chance)

    def _ask_model(
        self,
        model: ModelGuesser,
        room: dict[Sequence, int],
        free: dict[Sequence, Guess],
        batch: int,
        seconds: float,
    ) -> dict[Sequence, Guess]:
        cost, tokens, time = self._cost(batch), float(batch), 1.0

        def pays(chances: Many[float]) -> bool:
            nonlocal tokens, time
            price = model.round_seconds / cost.plain_seconds + cost.share * len(chances)
            is_worth = sum(chances) * time > price * tokens
            tokens, time = tokens + sum(chances), time + price
            return is_worth

        # A good guess that costs nothing beats the model's.
        asking = {s: n for s, n in room.items() if free[s].worth < 2 * model.promise(s)}
        guesses = model.guess(asking, seconds, pays) if asking else {}
        if not guesses:
            model.round_seconds *= 0.99  # so that one slow round is not the last
        return guesses


def _given(chunk: Chunk) -> list[int]:
    return chunk.sequence.output[chunk.end - len(chunk.draft) - chunk.sequence.prompt_length :]


def _choose(
    guesses: dict[Sequence, Guess], batch: int, cost: StepCost, budget: int
) -> dict[Sequence, int]:
    """The likeliest tokens first, while each raises the step's tokens per time."""
    # A stream that hurries spares no step while others still need theirs. So a guess that nobody
    # asked for counts for less, by the part of a step that such streams take whatever the batch.
    unhelped = 1 - sum(guess.worth >= 1 for guess in guesses.values()) / batch if batch > 1 else 0
    unasked = 1 - unhelped * max(0, 1 - cost.share * batch)
    offers = [
        (chance * (unasked if guess.source == "repeats" else 1), sequence)
        for sequence, guess in guesses.items()
        for chance in guess.chances
    ]
    offers.sort(key=lambda offer: -offer[0])
    counts, tokens, time = dict[Sequence, int](), float(batch), 1.0
    for chance, sequence in offers[:budget]:
        if chance * time <= _MARGIN * cost.share * tokens:
            break
        counts[sequence] = counts.get(sequence, 0) + 1
        tokens, time = tokens + chance, time + cost.share
    return counts
