"""What one key has left of its limits, in one frontend."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dynamo_mm.config.api_keys import ApiKey
from dynamo_mm.errors import RequestError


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


class Allowance:
    """Tokens are counted as they are used, so a running request is never cut off."""

    def __init__(self, digest: bytes, key: ApiKey) -> None:
        self.digest = digest
        self.key = key
        self._running = 0
        self._requests, self._tokens = _Bucket(), _Bucket()

    def admit(self) -> None:
        key = self.key
        seconds, name, limit = max(
            (self._requests.wait(key.requests_per_minute), "requests", key.requests_per_minute),
            (self._tokens.wait(key.tokens_per_minute), "tokens", key.tokens_per_minute),
        )
        if seconds > 0:
            raise OverLimitError(f"This key has used its {limit} {name} per minute.", seconds)
        if key.concurrent_requests and self._running >= key.concurrent_requests:
            raise OverLimitError(f"This key may run {key.concurrent_requests} requests at once.", 1)
        if key.requests_per_minute:
            self._requests.spend(1, key.requests_per_minute)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def spend(self, tokens: int) -> None:
        if self.key.tokens_per_minute:
            self._tokens.spend(tokens, self.key.tokens_per_minute)

    def headers(self) -> dict[str, str]:
        """OpenAI's. A reset is the time until the whole limit is free again."""
        headers = {}
        for name, bucket in (("requests", self._requests), ("tokens", self._tokens)):
            if limit := getattr(self.key, f"{name}_per_minute"):
                spent = bucket.spend(0, limit)
                headers[f"x-ratelimit-limit-{name}"] = str(limit)
                headers[f"x-ratelimit-remaining-{name}"] = str(max(0, int(limit - spent)))
                headers[f"x-ratelimit-reset-{name}"] = f"{math.ceil(spent * 60 / limit)}s"
        return headers
