"""Chooses the guesses that a step checks: those that give more tokens than their time would."""

import logging
from collections.abc import Sequence as Many

import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.drafts.cost import StepCost, StepCosts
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


class DraftPlanner:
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
        self._costs = StepCosts()
        self._guessers: dict[str, Guesser] = {}
        self._sources: dict[str, str] = {}  # of each job's latest draft

    def extend(self, chunks: list[Chunk], seconds: float) -> list[Chunk]:
        """The same step with drafts, which take no more than `seconds` and the token budget."""
        decodes = [chunk.sequence for chunk in chunks if chunk.sequence.is_decoding]
        budget = self._config.max_num_tokens - sum(chunk.end - chunk.start for chunk in chunks)
        if not (decodes and (self._config.drafts or self._model)) or min(budget, seconds) <= 0:
            return chunks
        cost = self._costs.of(len(decodes))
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
        self._sources = {sequence.job: guesses[sequence].source for sequence in counts}
        return [
            self._scheduler.with_draft(chunk, guesses[chunk.sequence].tokens[:count])
            if (count := counts.get(chunk.sequence))
            else chunk
            for chunk in chunks
        ]

    def is_promising(self, chunks: Many[Chunk]) -> bool:
        """Whether to wait for a step that is under way, since a guess needs its tokens."""
        streams = [c.sequence for c in chunks if c.samples and not c.sequence.ended]
        if not streams:
            return False
        least = _MARGIN * self._costs.of(len(streams)).share * len(streams)
        worth = sum(
            max(self._guess(s, 4, least).worth, self._model.promise(s) if self._model else 0)
            for s in streams
        )
        return worth > len(streams) / 2

    def observe(self, chunks: Many[Chunk], seconds: float) -> float:
        """Returns how much of a step's time went on its drafts."""
        decodes = [chunk for chunk in chunks if not chunk.is_prefill]
        if not decodes:
            return 0.0
        cost = self._costs.of(len(decodes))
        more = sum(chunk.end - chunk.start - 1 for chunk in decodes)
        if len(decodes) == len(chunks):
            cost.observe(more, seconds)
        return min(more * cost.share * cost.plain_seconds, seconds * more / (more + 1))

    def note(self, sequence: Sequence, state: torch.Tensor | None) -> None:
        """Call it for each token of an answer."""
        if self._model:
            self._model.note(sequence, state)

    def conclude(self, chunk: Chunk, accepted: int) -> None:
        job, drafted = chunk.sequence.job, len(chunk.draft)
        source, reporter = self._sources[job], self._reporter
        reporter.counters.update(drafted_tokens=drafted, accepted_tokens=accepted)
        # Ahead of the job's tokens, since the last of those ends it.
        reporter.events.insert(0, Drafted(job, source, drafted, accepted))
        if chunk.sequence.ended:
            return
        if source == "model" and self._model:
            self._model.learn(job, drafted, accepted)
        elif guesser := self._guessers.get(job):
            guesser.learn(source, drafted, accepted)

    def forget(self, job: str) -> None:
        self._guessers.pop(job, None)
        if self._model:
            self._model.forget(job)

    def _guess(self, sequence: Sequence, most: int, least_chance: float) -> Guess:
        if not self._config.drafts or least_chance >= 1:
            return Guess("")
        if (guesser := self._guessers.get(sequence.job)) is None:
            guesser = self._guessers[sequence.job] = Guesser(sequence)
        return guesser.guess(most, least_chance)

    def _ask_model(
        self,
        model: ModelGuesser,
        room: dict[Sequence, int],
        free: dict[Sequence, Guess],
        batch: int,
        seconds: float,
    ) -> dict[Sequence, Guess]:
        cost, tokens, time = self._costs.of(batch), float(batch), 1.0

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


def _choose(
    guesses: dict[Sequence, Guess], batch: int, cost: StepCost, budget: int
) -> dict[Sequence, int]:
    """The likeliest tokens first, while each raises the step's tokens per time."""
    offers = [(chance, sequence) for sequence, guess in guesses.items() for chance in guess.chances]
    offers.sort(key=lambda offer: -offer[0])
    counts, tokens, time = dict[Sequence, int](), float(batch), 1.0
    for chance, sequence in offers[:budget]:
        if chance * time <= _MARGIN * cost.share * tokens:
            break
        counts[sequence] = counts.get(sequence, 0) + 1
        tokens, time = tokens + chance, time + cost.share
    return counts
