"""What one run sends, and what comes back."""

import math
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from dynamo_mm.bench.results import ServerInfo

Message = dict[str, Any]

WARM_UP_TOKENS = 8
WARM_UP_ARRIVALS = 3
GIVEN_UP = "its run was given up"


@dataclass(frozen=True)
class Query:
    messages: list[Message]
    max_tokens: int
    fields: dict[str, Any] = field(default_factory=dict)  # more of the body
    # Makes its `prediction` from the server's own answer, which is asked for beforehand.
    revise: Callable[[str], str] | None = None
    adapter: int | None = None  # counts round those that the server lists, if it has any
    route = "chat/completions"

    @property
    def may_end(self) -> bool:
        return self.fields.get("ignore_eos") is False


def ask(parts: list[dict[str, Any]], max_tokens: int, **fields: Any) -> Query:
    return Query([{"role": "user", "content": parts}], max_tokens, fields)


@dataclass(frozen=True)
class WholeQuery:
    """A request that is no chat, and whose answer comes in one piece."""

    route: str  # after /v1/
    fields: dict[str, Any]
    # Its figures, from the answer's JSON and the seconds that it took.
    score: Callable[[Any, float], dict[str, float]]
    file: tuple[str, bytes] | None = None  # its name and content. With one, the body is a form


@dataclass(frozen=True)
class User:
    """Arrives at `start_s` and sends its requests one after another."""

    requests: Sequence[Query | WholeQuery]
    start_s: float = 0.0
    # Background users disturb the others, and stay out of the others' latency figures.
    background: bool = False
    tenant: str = ""
    # Where idle time is skipped, so is a user who is known to take this long, and meets nobody.
    alone_s: float = math.inf


class Patience(NamedTuple):
    """A run is given up as soon as more replies than this, finished or not, are no good."""

    is_good: Callable[["TimedReply"], bool]
    misses: int


@dataclass(frozen=True)
class BatchLoad:
    route: str  # after /v1/
    bodies: Sequence[dict[str, Any]]


# Gives its own figures, from an HTTP session, the API's URL and a way to weigh the server.
Script = Callable[[Any, str, Callable[[], int]], Awaitable[dict[str, float]]]


@dataclass(frozen=True)
class LoadPlan:
    users: list[User]
    # How many users are served at once. With None, nobody waits for anybody.
    concurrency: int | None = None
    # Sent before the clock starts, to fill the server's caches.
    primer: "LoadPlan | None" = None
    # The warm-up, where shorter answers would save no time.
    brief: Query | WholeQuery | Script | None = None
    # What is done to the server's processes, which only a suite can do. Unlike a restart, the time
    # to reopen does not count.
    upset: Literal["restart", "reopen", "kill", "suspend"] | None = None
    # When nobody is being served, the next user comes at once. They must be in order of arrival.
    skips_idle_time: bool = False
    patience: Patience | None = None
    batch: BatchLoad | None = None  # goes through /v1/batches, beside any users
    script: Script | None = None  # in place of users
    note: str = ""  # for the line that shows progress

    @property
    def num_requests(self) -> int:
        return sum(len(user.requests) for user in self.users)

    def shortened(self) -> "LoadPlan":
        """A quick plan with the same kinds of request and batch sizes, to warm a server up."""
        if self.batch:
            return LoadPlan(
                [], batch=replace(self.batch, bodies=self.batch.bodies[-WARM_UP_ARRIVALS:])
            )
        if callable(self.brief):
            return LoadPlan([], script=self.brief)
        if self.brief:
            return LoadPlan([User([self.brief])])
        at_once = [user for user in self.users if not user.start_s][: self.concurrency]
        later = [user for user in self.users if user.start_s][:WARM_UP_ARRIVALS]
        users = [
            User([_shorten(request) for request in user.requests[:2]]) for user in at_once + later
        ]
        return replace(self, users=users, upset=None)


def _shorten(request: Query | WholeQuery) -> Query | WholeQuery:
    if isinstance(request, WholeQuery):
        return request
    return replace(request, max_tokens=min(request.max_tokens, WARM_UP_TOKENS))


@dataclass
class TimedReply:
    """Times are seconds on `time.perf_counter`. With an error, the tokens are not used."""

    max_tokens: int  # 0 where the answer may end before them
    background: bool = False
    sent: float = 0.0
    finished: float = 0.0
    error: str | None = None
    # When each chunk that carried a token arrived.
    token_times: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: dict[str, int] = field(default_factory=dict)  # of the prompt, by tier
    text: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # those that no timing gives


# It chooses each plan from the replies to the last, and ends with those that count and its figures.
Dialogue = Generator[LoadPlan, list[TimedReply], tuple[list[TimedReply], dict[str, float]]]


class Contender(Protocol):
    info: ServerInfo
    # Whether it takes only one request at a time, and no video.
    is_baseline: bool

    def run(self, plan: LoadPlan, on_reply: Callable[[], None]) -> list[TimedReply]:
        """Send the plan without its primer. A failed request is a reply with an error."""
