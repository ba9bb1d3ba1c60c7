"""One request of a batch, wherever it came from, and its row in the results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

ID_PREFIX = "batch_req_"
CHAT = "/v1/chat/completions"
MEDIA_FIELDS = ("image_url", "video_url", "audio_url", "file_url", "file_data", "image")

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
    affinity: bytes = b""  # as in order.py


class LineReply(Protocol):
    @property
    def status(self) -> int: ...
    @property
    def request_id(self) -> str | None: ...
    @property
    def body(self) -> Any: ...


def result_row(
    request: BatchRequest, reply: LineReply | None, error: tuple[str, str] | None
) -> dict[str, Any]:
    """`error` is a code and a message."""
    return {
        "id": request.id,
        "custom_id": request.custom_id,
        "response": reply
        and {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body},
        "error": error and {"code": error[0], "message": error[1], "line": request.number},
    }
