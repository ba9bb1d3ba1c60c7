"""What a run needs of the place that its requests come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dynamo_mm.client.batch.window import FIRST_SIZE
from dynamo_mm.client.connection import Connection, Reply

ID_PREFIX = "batch_req_"

CustomId = str | int


@dataclass(frozen=True)
class Request:
    number: int
    id: str  # of the content, so that an answer is never taken for an edited request's
    custom_id: CustomId | None = None
    route: str = ""
    body: bytes = b""
    fault: str | None = None  # why it cannot be sent


class Source(ABC):
    unit: str  # what one request is to the user
    ids: list[str]
    first_window = FIRST_SIZE  # how many requests it starts with

    @abstractmethod
    def remaining(self, kept: Mapping[str, CustomId]) -> Iterator[Request]:
        """`kept` is as in `Results`."""

    @abstractmethod
    def name(self, request: Request) -> str: ...

    async def send(self, connection: Connection, request: Request) -> Reply:
        """As `Connection.call`. It may be repeated."""
        return await connection.call(request.route, request.body)

    def ended(self, request: Request) -> None:  # noqa: B027
        """Its result has been written."""

    def fault_of(self, reply: Reply) -> str | None:
        """Why this is no answer. Raises StartupError for what every request would get."""
        return str(reply.error) if reply.error else None
