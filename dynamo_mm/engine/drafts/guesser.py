"""One sequence's guesses that need no model: from its hints, its own text and its grammar."""

from dynamo_mm.engine.drafts.lookup import Lookup, as_text
from dynamo_mm.engine.drafts.odds import Guess, Odds
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.engine.token_layout import TEXT

_SEARCHED_PROMPT_TOKENS = 16_384
_FORCED = (0.95,)


class Guesser:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        layout, self._followed = sequence.layout, len(sequence.output)
        own = [*layout.token_ids[layout.rows == TEXT].tolist(), *sequence.output]
        given = sequence.prompt.hints
        hints = [Lookup(h.source, as_text(h.tokens.tolist()), grows=False) for h in given]
        for hint in hints:
            hint.follow(as_text(sequence.output[-8:]))
        repeats = Lookup("repeats", as_text(own[-_SEARCHED_PROMPT_TOKENS:]), grows=True)
        self._lookups = [*hints, repeats]
        self._forced = Odds(_FORCED)

    def guess(self, most: int, least_chance: float) -> Guess:
        output = self._sequence.output
        fresh, self._followed = as_text(output[self._followed :]), len(output)
        for lookup in self._lookups:
            lookup.follow(fresh)
        guesses = (lookup.guess(most, least_chance) for lookup in self._lookups)
        best = max(guesses, key=lambda guess: guess.worth)
        if (grammar := self._sequence.grammar) is None:
            return best
        kept, forced = grammar.lead_to_forced(best.tokens)
        chances = list(best.chances[:kept])
        for _ in forced:
            chances.append((chances[-1] if chances else 1.0) * self._forced.of[0])
        source = "grammar" if forced and not kept else best.source
        return Guess(source, [*best.tokens[:kept], *forced][:most], chances[:most])

    def learn(self, source: str, drafted: int, accepted: int) -> None:
        """A model may spell a forced text in other tokens."""
        for place in range(min(drafted, accepted + 1) if source == "grammar" else 0):
            self._forced.learn(0, place < accepted)
