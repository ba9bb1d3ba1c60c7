"""What the router and a worker say to each other.

A job is one attempt at one stage of a request. The router makes its id; clients never do.
"""

from dynamo_mm.protocol.codec import message
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.protocol.request import Asset, Findings, Prompt, Task, Tile, Token
from dynamo_mm.protocol.status import WorkerStats

# Router to worker.


@message
class Compute:
    job: str
    request: str  # the same for all jobs of a request
    prompt: Prompt
    task: Task
    output: tuple[int, ...] = ()  # what an earlier worker generated
    loan: bytes = b""  # another worker's answer to `Lend`


@message
class Lend:
    """Offer what is cached of these blocks and tiles. It stays on offer until `Cancel`, at most."""

    job: str
    request: str
    hashes: tuple[bytes, ...]
    tiles: tuple[bytes, ...]


@message
class Encode:
    """Offer one tile's embedding, and hold it until `Cancel`."""

    job: str
    request: str
    tile: Tile
    standing: Standing = Standing()


@message
class Supply:
    job: str
    asset: Asset


@message
class SupplyOffer:
    """Answers `NeedAssets` with the offer of the worker that encoded the tile."""

    job: str
    key: bytes
    handoff: bytes


@message
class Cancel:
    """End a job and its lease. Harmless for a job that has ended."""

    job: str


# Both ways: the router passes a prefill worker's offers on without opening them.


@message
class Offer:
    job: str
    handoff: bytes
    last: bool = True


# Worker to router.


@message
class Started:
    job: str
    queue_seconds: float
    cached_tokens: int
    cached_tiles: int
    fetched: tuple[tuple[str, int], ...] = ()  # the parts of those two that `FETCHED` names


@message
class Advanced:
    """The job's prompt or media was worked on since the last heartbeat."""

    job: str


@message
class NeedAssets:
    """Workers ask for what they lack, so that nobody has to mirror their caches."""

    job: str
    keys: tuple[bytes, ...]


@message
class MediaReady:
    job: str
    seconds: float  # since the job arrived


@message
class Received:
    """The job is done with a lease, whether or not its read succeeded."""

    job: str
    key: bytes | None = None  # a tile's, or None for the KV


@message
class Inspected:
    """Answers an `Inspection`, before the job's first offer or token."""

    job: str
    findings: Findings


@message
class Drafted:
    job: str
    source: str
    drafted: int
    accepted: int


@message
class Output:
    job: str
    token: Token


@message
class Failed:
    """The job has ended. With status 503, another attempt may succeed."""

    job: str
    reason: str
    status: int


@message
class Report:
    """A step's events. An idle or slow worker sends one each second, as its heartbeat."""

    events: tuple["JobEvent", ...]
    stats: WorkerStats | None = None
    # KV block hashes and tile keys.
    stored: tuple[bytes, ...] = ()
    evicted: tuple[bytes, ...] = ()
    disk_stored: tuple[bytes, ...] = ()
    disk_evicted: tuple[bytes, ...] = ()
    # By tier, the time to read a prompt's KV over the time to compute it.
    read_costs: tuple[tuple[str, float], ...] = ()


Command = Compute | Encode | Lend | Supply | SupplyOffer | Offer | Cancel
PromptEvent = Started | Advanced | NeedAssets | MediaReady | Offer | Received | Inspected
JobEvent = PromptEvent | Drafted | Output | Failed
