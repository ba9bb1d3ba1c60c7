"""What a run needs of the place that its requests come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dynamo_mm.client.batch.window import FIRST_SIZE
from dynamo_mm.client.connection import Connection, HttpReply

if TYPE_CHECKING:
    from dynamo_mm.client.batch.results import ResultFile

ID_PREFIX = "batch_req_"
CHAT = "/v1/chat/completions"

CustomId = str | int


@dataclass(frozen=True)
class BatchRequest:
    number: int
    id: str  # of the content, so that an answer is never taken for an edited request's
    custom_id: CustomId | None = None
    route: str = CHAT
    body: bytes = b""
    fault: str | None = None  # why it cannot be sent
    model: str | None = None  # None for the server's choice
    media: tuple[Path | str, ...] = ()  # our files, and the links and paths that the server reads
    gist: str | None = None  # as the id, without a file's date and the model's name


class Source(ABC):
    unit: str  # what one request is to the user
    ids: list[str]
    first_window = FIRST_SIZE  # how many requests it starts with

    @abstractmethod
    def requests(self) -> Iterator[BatchRequest]:
        """All of them, for what they depend on. They need no bodies."""

    def begin(self, results: "ResultFile") -> None:  # noqa: B027
        """The answers that are kept are known."""

    @abstractmethod
    def remaining(self, kept: Mapping[str, CustomId]) -> Iterator[BatchRequest]:
        """`kept` is as in `ResultFile`."""

    @abstractmethod
    def name(self, request: BatchRequest) -> str: ...

    async def send(self, connection: Connection, request: BatchRequest) -> HttpReply:
        """As `Connection.call`. It may be repeated."""
        return await connection.call(request.route, request.body)

    def ended(self, request: BatchRequest) -> None:  # noqa: B027
        """Its result has been written."""

    def fault_of(self, reply: HttpReply) -> str | None:
        """Why this is no answer. Raises StartupError for what every request would get."""
        return str(reply.error) if reply.error else None
