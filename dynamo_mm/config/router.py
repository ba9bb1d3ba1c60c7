"""Settings of the router."""

from dataclasses import dataclass

ROUTER_MODES = ("kv", "least-loaded", "round-robin")
STRATEGIES = ("decode_first", "prefill_first")


@dataclass(frozen=True)
class RouterConfig:
    router_mode: str = "kv"
    disaggregation_strategy: str = "decode_first"
    # With decode_first, a decode worker computes a prompt itself up to this many uncached tokens.
    max_local_prefill_tokens: int = 128
    max_requests: int = 4096  # running and queued, at one frontend
    migration_limit: int = 3
    worker_wait_timeout: float = 60.0  # seconds that a request waits while a role has no worker
    queue_timeout: float = 600.0  # seconds that a request waits for room on a worker
    worker_silence_timeout: float = 10.0  # seconds without a heartbeat that mean a freeze
