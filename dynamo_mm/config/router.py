"""Settings of the router."""

from dataclasses import dataclass

from dynamo_mm.config.setting import setting
from dynamo_mm.config.values import positive, whole


@dataclass(frozen=True)
class RouterConfig:
    router_mode: str = setting(
        "kv", ("kv", "least-loaded", "round-robin"), "kv weighs a worker's cache against its load"
    )
    disaggregation_strategy: str = setting(
        "decode_first", ("decode_first", "prefill_first"), "which worker computes a short prompt"
    )
    max_local_prefill_tokens: int = setting(128, whole(0), "uncached tokens that count as short")
    max_requests: int = setting(4096, whole(1), "running and queued requests per frontend")
    migration_limit: int = setting(3, whole(0), "how often a request may move off a dead worker")
    worker_wait_timeout: float = setting(60.0, positive, "the wait while a role has no worker")
    queue_timeout: float = setting(600.0, positive, "the wait for room on a worker")
    worker_silence_timeout: float = setting(10.0, positive, "the silence that means a freeze")
