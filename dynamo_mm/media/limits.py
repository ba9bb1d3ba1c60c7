"""What one request's media may add up to."""

from collections import Counter
from collections.abc import Iterable

from dynamo_mm.config.frontend import MB, MediaPolicy
from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import PreparedMedia
from dynamo_mm.media.tiles import tile_bytes
from dynamo_mm.protocol.request import TileData

CHARACTERS_PER_TOKEN = 16  # far more than any text has


def check_counts(counts: Counter[str], policy: MediaPolicy) -> None:
    for modality, limit in policy.limit_mm_per_prompt.items():
        if counts[modality] > limit:
            raise RequestError(
                f"The request has more than the limit of {limit} {modality} items "
                "(--limit-mm-per-prompt)."
            )


def check_tokens(tokens: int, max_tokens: int) -> None:
    if tokens > max_tokens:
        raise RequestError(
            f"The media takes at least {tokens} tokens, but the maximum context length is "
            f"{max_tokens} tokens. Send fewer or smaller images, fewer video frames or less audio."
        )


def check_bytes(size: int, policy: MediaPolicy) -> None:
    if size > policy.max_decoded_media_mb * MB:
        raise RequestError(
            f"The decoded media is larger than the limit of {policy.max_decoded_media_mb:g} MB "
            "(--max-decoded-media-mb)."
        )


class Tally:
    """Refuses a request as soon as the items that are ready pass a limit."""

    def __init__(self, policy: MediaPolicy, max_tokens: int) -> None:
        self._policy = policy
        self._max_tokens = max_tokens
        self._counts: Counter[str] = Counter()
        self._keys: set[bytes] = set()
        self._tokens = self._bytes = 0

    def add(self, items: Iterable[PreparedMedia]) -> int:
        """Returns how many more bytes the request now holds."""
        held = 0
        for item in items:
            self._counts[item.layout.modality] += 1
            self._tokens += sum(tile.rows for tile in item.tiles) - item.dropped_rows
            self._tokens += 0 if item.tiles else len(item.wording) // CHARACTERS_PER_TOKEN
            for tile in item.data:
                if tile.key not in self._keys:
                    self._keys.add(tile.key)
                    self._bytes += tile_bytes(tile)
                    held += tile_bytes(tile) * isinstance(tile, TileData)
        check_counts(self._counts, self._policy)
        check_tokens(self._tokens, self._max_tokens)
        check_bytes(self._bytes, self._policy)
        return held
