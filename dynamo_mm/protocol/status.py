"""What workers report about themselves."""

from dynamo_mm.protocol.codec import message

# Where a hit may come from, besides a worker's own pools. Embeddings are in host memory anyway.
TIERS = ("peer", "host", "disk")
FETCHED_TOKENS = tuple(f"cached_tokens_{tier}" for tier in TIERS)
FETCHED = (*FETCHED_TOKENS, "cached_tiles_peer", "cached_tiles_disk")


@message
class WorkerStats:
    """Live gauges, then counters that run from the worker's start."""

    running: int = 0
    waiting: int = 0
    leases: int = 0
    kv_blocks_used: int = 0
    kv_blocks_total: int = 0
    embedding_pages_used: int = 0
    embedding_pages_total: int = 0
    pages_unwritten: int = 0

    steps: int = 0
    busy_seconds: float = 0.0
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    prompt_tokens_received: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    adapters_loaded: int = 0
    preemptions: int = 0
    tiles_encoded: int = 0
    embedding_cache_hits: int = 0
    embedding_cache_misses: int = 0
    kv_bytes_received: int = 0
    embedding_bytes_received: int = 0
    transfer_seconds: float = 0.0
    failed_reads: int = 0
    prompt_tokens_from_peer: int = 0
    prompt_tokens_from_host: int = 0
    prompt_tokens_from_disk: int = 0
    tiles_from_peer: int = 0
    tiles_from_disk: int = 0
    host_bytes_written: int = 0
    disk_bytes_written: int = 0
    failed_fetches: int = 0


GAUGES = (
    "running",
    "waiting",
    "leases",
    "kv_blocks_used",
    "kv_blocks_total",
    "embedding_pages_used",
    "embedding_pages_total",
    "pages_unwritten",
)


@message
class WorkerStatus:
    """One row of `GET /workers`."""

    id: str
    role: str  # aggregated, encode, prefill or decode
    state: str  # starting, ready, unreachable, draining or dead
    node: str = ""
    pid: int = 0
    threads: int = 0
    transport: str = ""  # nixl or ray; empty where nothing is transferred
    network: str = ""  # rdma or tcp: what the transport has between hosts
    stats: WorkerStats = WorkerStats()


@message
class EngineInfo:
    """What a loaded engine can hold, and what must be equal for two engines to work together."""

    fingerprint: tuple[tuple[str, str], ...]
    max_seq_len: int  # 0 without a decoder
    block_size: int
    shares_blocks: bool  # between requests
    has_tower: bool
    transport: str
    description: str
    notes: tuple[str, ...] = ()
    modalities: tuple[str, ...] = ()  # that its tower takes
    on_gpu: bool = False
    cache_bytes: int = 0  # of its host's memory, which it takes only as its caches fill
    mapped_files: tuple[tuple[str, int], ...] = ()  # of weights, each with its size
    disk: str = ""  # equal for workers that find each other's pages there
    lends_by: str = ""  # the transport over which it lends and borrows pages


@message
class WorkerAddress:
    """How to reach a loaded worker."""

    host: str
    port: int
    secret: bytes
    engine: EngineInfo
    network: str = ""


@message
class Member:
    """A worker as the supervisor knows it."""

    status: WorkerStatus
    endpoint: WorkerAddress | None = None


@message
class ModelState:
    """One start of a model, as the supervisor knows it. Its replacement has another number."""

    number: int
    members: tuple[Member, ...]
    is_serving: bool  # it takes the requests for its names
    identity: str
    numerics: str = ""  # its workers' settings that change answers
    is_awaited: bool = False  # the server's start has yet to see it ready


@message
class Idleness:
    """Of a model, at one frontend."""

    seconds: float  # since its last request
    keep_seconds: float  # after which it is unloaded, as a client has asked


@message
class WantedModel:
    """One of this machine's models, which a request has named."""

    name: str
    source: str
    revision: str | None
    context: int
    takes_media: bool
    size: int
