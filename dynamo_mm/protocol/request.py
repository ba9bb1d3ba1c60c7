"""What a request is made of once its text is tokens and its media is tiles."""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from dynamo_mm.protocol.codec import message
from dynamo_mm.protocol.fairness import Standing


@message
class TranscriptRules:
    """The token ids that shape a transcript. They run: text, `end`, control tokens, times."""

    end: int
    first_time: int
    latest_first_time: int
    never: tuple[int, ...]
    never_first: tuple[int, ...]
    earliest_open_end: int = 0  # `end` cannot follow a segment's start before this time


@message
class Sampling:
    """How one choice is generated."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    seed: int = 0  # any 64-bit integer; always set, so that a moved request continues unchanged
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # holds the model's end tokens too, unless ignored
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    grammar: str | None = None  # an llguidance grammar that has passed validation
    seed_given: bool = False  # by the client
    transcript: TranscriptRules | None = None
    is_paced: bool = True  # or else nobody waits for single tokens, and prompts may stall it
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[str, ...] = ()


@message
class Tile:
    """The smallest piece of media that can be encoded alone: an image tile, frames or sound."""

    key: bytes  # a hash of its content and the cache salt
    rows: int  # how many embedding rows it gives
    adapter: bytes = b""  # one that changes the tower; its key then covers that too


@message
class TileData:
    """A tile's content: exactly one of the last two."""

    key: bytes
    pixels: np.ndarray | None = None  # uint8 [frames, 3, height, width], or int16 [samples]
    embedding: np.ndarray | None = None  # float32 [rows, width]


@message
class LowRank:
    """What an adapter adds to one stored layer's weight: `up @ down`, both float32."""

    layer: str
    down: np.ndarray
    up: np.ndarray


@message
class AdapterData:
    key: bytes  # a hash of its content, so no cache confuses two under one name
    layers: bytes  # encoded `LowRank`s


class PendingTile(NamedTuple):
    """Pixels that are made only if a worker asks for them. It is never sent."""

    key: bytes
    nbytes: int
    load: Callable[[], Coroutine[Any, Any, TileData]]  # raises `RequestError`


TileSource = TileData | PendingTile
# Content with a key, which a worker asks for when it lacks it.
Asset = TileData | AdapterData
AssetSource = Asset | PendingTile


def needs_tower(asset: AssetSource) -> TypeGuard[TileSource]:
    is_pixels = isinstance(asset, TileData) and asset.pixels is not None
    return is_pixels or isinstance(asset, PendingTile)


@message
class MediaItem:
    """One image or clip in a prompt.

    The span runs from its first placeholder to its last. The placeholders take the tiles' rows
    in order; other tokens inside the span (separators, time labels) stay text.
    """

    identifier: bytes  # a hash of the tiles' keys, their layout and `dropped_rows`
    offset: int
    length: int
    placeholder_id: int
    tiles: tuple[Tile, ...]
    dropped_rows: int = 0  # removed by video pruning, which treats each tile as one frame


@message
class Generate:
    sampling: Sampling
    expects_kv: bool = False  # wait for `Offer`s instead of computing the prompt


@message
class Export:
    """Offer the prompt's KV, and hold it until `Cancel`."""

    sampling: Sampling  # for an engine whose prefill picks the first token


@message
class Pool:
    """Find what the model's head makes of the mean state of these tokens."""

    start: int
    end: int


@message
class Score:
    """Find the `Scores` of the prompt's tokens."""

    alternatives: int
    then: Generate | Export | None = None


@message
class Align:
    """Find when a transcript is spoken: the audio row at which each token starts, and the end."""

    text_start: int
    first: int  # the transcript's first token; it ends the prompt
    audio_rows: int  # those that are not padding
    heads: tuple[tuple[int, int], ...]  # of cross-attention, by layer and number
    then: Generate | Export | None = None


@message
class Speak:
    """Find a voice's int16 samples for a clause, whose tokens are its code points."""

    speaker: int | None
    speed: float


LONGEST_CLAUSE = 300


@message
class Scores:
    """A row for each token that `blocks.scored_tokens` marks."""

    logprobs: np.ndarray  # float32 [tokens, 1 + alternatives]: its own, then the likeliest's
    alternative_ids: np.ndarray  # int32 [tokens, alternatives]
    ranks: np.ndarray  # int32 [tokens]; the likeliest token has 1


Inspection = Pool | Score | Align | Speak
Task = Generate | Export | Inspection
Findings = Scores | np.ndarray


@message
class Hint:
    """Text that the answer may follow. It changes only how soon the answer comes."""

    source: str  # prediction or page
    tokens: np.ndarray  # int32


@message
class Prompt:
    """Tokens, spans and positions are those before pruning: only a worker sees which rows go."""

    token_ids: np.ndarray  # int32 [tokens]
    items: tuple[MediaItem, ...] = ()
    positions: np.ndarray | None = None  # int32 [3, tokens] where they are not 0, 1, 2, ...
    salt: str = ""
    hints: tuple[Hint, ...] = ()
    adapter: bytes = b""  # the hash of a LoRA adapter
    standing: Standing = Standing()
    sound: np.ndarray | None = None  # int16, for a draft model with an encoder of its own

    @property
    def length(self) -> int:
        """The number of tokens that the model sees."""
        return len(self.token_ids) - sum(item.dropped_rows for item in self.items)


@message
class Token:
    """One generated token. A stop token is delivered too, with the reason "stop"."""

    token_id: int
    finish_reason: str | None = None  # "stop" or "length"
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
