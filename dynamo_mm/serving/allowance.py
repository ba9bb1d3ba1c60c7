"""What one key has left of its limits."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from dynamo_mm.config.api_keys import ApiKey
from dynamo_mm.errors import RequestError

_ANSWER_SECONDS = 1.0
_ALONE_SECONDS = 2.0  # for which a frontend counts for itself once the supervisor has not answered
_LEAVING_SECONDS = 0.05  # another frontend may have answered a request, and be about to say so


class OverLimitError(RequestError):
    def __init__(self, message: str, seconds: float) -> None:
        self.retry_after = max(1, math.ceil(seconds))
        super().__init__(f"{message} Try again in {self.retry_after} s.", 429)


@dataclass
class _Bucket:
    """What was spent drains away evenly, a minute's limit in a minute."""

    spent: float = 0.0
    at: float = field(default_factory=lambda: time.monotonic())

    def spend(self, count: int, per_minute: int) -> float:
        now = time.monotonic()
        self.spent = max(0.0, self.spent - (now - self.at) * per_minute / 60) + count
        self.at = now
        return self.spent

    def wait(self, per_minute: int | None) -> float:
        """Seconds until there is room for one more."""
        return (self.spend(0, per_minute) + 1 - per_minute) * 60 / per_minute if per_minute else 0


class Meter:
    """A key's use. The supervisor has the one that counts, and each frontend a copy."""

    def __init__(self, key: ApiKey, levels: tuple[float, float] = (0, 0), age: float = 0) -> None:
        self.key = key
        self._requests, self._tokens = (_Bucket(n, time.monotonic() - age) for n in levels)

    def spend(self, requests: int = 0, tokens: int = 0) -> tuple[float, float]:
        """Returns the levels."""
        limits = self.key.requests_per_minute, self.key.tokens_per_minute
        return (
            self._requests.spend(requests, limits[0]) if limits[0] else 0,
            self._tokens.spend(tokens, limits[1]) if limits[1] else 0,
        )

    @property
    def is_half_spent(self) -> bool:
        limits = self.key.requests_per_minute, self.key.tokens_per_minute
        return any(
            2 * spent > (limit or 0) for spent, limit in zip(self.spend(), limits, strict=True)
        )

    def admit(self, running: int) -> tuple[str, float] | None:
        """Returns why not, and for how long."""
        key = self.key
        seconds, name, limit = max(
            (self._requests.wait(key.requests_per_minute), "requests", key.requests_per_minute),
            (self._tokens.wait(key.tokens_per_minute), "tokens", key.tokens_per_minute),
        )
        if seconds > 0:
            return f"This key has used its {limit} {name} per minute.", seconds
        if key.concurrent_requests and running >= key.concurrent_requests:
            return f"This key may run {key.concurrent_requests} requests at once.", 0
        self.spend(requests=1)
        return None


class KeyUse(NamedTuple):
    """At one frontend."""

    digest: bytes
    key: ApiKey
    running: int
    tokens: int  # since its last report
    has_more: bool  # a request that waits to be admitted


Verdict = tuple[tuple[float, float], tuple[str, float] | None]  # the levels, and any refusal


class Allowance:
    """Tokens are counted as they are used, so a running request is never cut off."""

    def __init__(
        self,
        digest: bytes,
        key: ApiKey,
        tell: Callable[[KeyUse], Awaitable[Verdict]],
        on_change: Callable[["Allowance", bool], None],
    ) -> None:
        """`on_change` is to call `report`: at once if it is given True, and else soon."""
        self.digest, self.key = digest, key
        self._tell, self._on_change = tell, on_change
        self._meter = Meter(key)
        self._running = 0
        self._tokens = 0  # that are yet to be reported
        self._turn = asyncio.Lock()  # or two reports would give the same number of running
        self._alone_until = -math.inf

    @property
    def is_settled(self) -> bool:
        return not (self._has_limits and (self._running or self._tokens))

    @property
    def _has_limits(self) -> bool:
        key = self.key
        return bool(key.requests_per_minute or key.tokens_per_minute or key.concurrent_requests)

    async def admit(self, *, leaves_half: bool = False) -> None:
        """Raises `OverLimitError`. Enter `running` with no pause."""
        refusal = await self.report(has_more=True, leaves_half=leaves_half)
        if refusal and not refusal[1] and self._running < (self.key.concurrent_requests or 0):
            await asyncio.sleep(_LEAVING_SECONDS)
            refusal = await self.report(has_more=True)
        if refusal:
            raise OverLimitError(*refusal)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running += 1
        self._on_change(self, False)
        try:
            yield
        finally:
            self._running -= 1
            self._on_change(self, self._has_limits)

    def check_tokens(self) -> None:
        """For more work of a request that has been admitted. Raises `OverLimitError`."""
        if (limit := self.key.tokens_per_minute) and limit - self._meter.spend()[1] < 1:
            raise OverLimitError("This key has used its tokens for this minute.", 1)

    def spend(self, tokens: int) -> None:
        if self.key.tokens_per_minute:
            self._tokens += tokens
            self._meter.spend(tokens=tokens)

    async def report(
        self, *, has_more: bool = False, leaves_half: bool = False
    ) -> tuple[str, float] | None:
        if not self._has_limits:
            return None
        async with self._turn:
            if leaves_half and self._meter.is_half_spent:
                return "The rest of this key's limit is left for its other requests.", 1
            if time.monotonic() >= self._alone_until:
                use = KeyUse(self.digest, self.key, self._running, self._tokens, has_more)
                self._tokens = 0
                if has_more:  # a place may be granted to a request that has left by then
                    self._on_change(self, False)
                with suppress(RequestError, TimeoutError):
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        levels, refusal = await self._tell(use)
                    self._meter = Meter(self.key, levels)
                    self._meter.spend(tokens=self._tokens)
                    return refusal
                self._alone_until = time.monotonic() + _ALONE_SECONDS
            self._tokens = 0  # told of late, they would count as just used
            self._meter.key = self.key
            return self._meter.admit(self._running) if has_more else None

    def headers(self) -> dict[str, str]:
        """OpenAI's. A reset is the time until the whole limit is free again."""
        headers = {}
        for name, spent in zip(("requests", "tokens"), self._meter.spend(), strict=True):
            if limit := getattr(self.key, f"{name}_per_minute"):
                headers[f"x-ratelimit-limit-{name}"] = str(limit)
                headers[f"x-ratelimit-remaining-{name}"] = str(max(0, int(limit - spent)))
                headers[f"x-ratelimit-reset-{name}"] = f"{math.ceil(spent * 60 / limit)}s"
        return headers
