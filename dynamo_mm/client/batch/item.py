"""One request of a batch, wherever it came from."""

from dataclasses import dataclass
from pathlib import Path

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
