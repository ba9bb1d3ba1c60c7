"""What a run needs of the place that its requests come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from dynamo_mm.client.batch.results import ResultFile
from dynamo_mm.client.connection import Connection, HttpReply
from dynamo_mm.serving.batch.item import BatchRequest, CustomId
from dynamo_mm.serving.batch.window import FIRST_SIZE


class Source(ABC):
    unit: str  # what one request is to the user
    ids: list[str]
    first_window = FIRST_SIZE  # how many requests it starts with

    @abstractmethod
    def requests(self) -> Iterator[BatchRequest]:
        """All of them, for what they depend on. They need no bodies."""

    def begin(self, results: ResultFile) -> None:  # noqa: B027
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
