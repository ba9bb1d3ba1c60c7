"""What the frontend may ask of the router. Every call is made on the frontend's event loop."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.request import AssetSource, Findings, Inspection, Prompt, Sampling, Token
from dynamo_mm.protocol.status import WorkerStatus


class QueueTimeoutError(RequestError):
    """Nothing is wrong with the request or the workers, which had too much else to do."""


@dataclass
class Move:
    """Its times are those of `time.perf_counter`: of the fault, and of the next token."""

    cause: str
    began: float
    ended: float | None = None
    worker_id: str = ""

    def arrive(self, worker_id: str) -> None:
        self.ended, self.worker_id = time.perf_counter(), worker_id


@dataclass
class Trace:
    """Where a request went and what each stage cost. Complete once the first token is out."""

    prefill_worker_id: str | None = None
    decode_worker_id: str | None = None
    encode_worker_ids: list[str] = field(default_factory=list)
    cached_tokens: int = 0
    cached_tiles: int = 0
    fetched: dict[str, int] = field(default_factory=dict)  # parts of those, named as in `FETCHED`
    # These grow until the end.
    moves: list[Move] = field(default_factory=list)
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    # These four add up to the time from `submit` to the first token.
    queue_seconds: float = 0.0
    encode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    transfer_seconds: float = 0.0

    @property
    def migrations(self) -> int:
        return len(self.moves)


class Generation(Protocol):
    """A running request. Its owner must call `close`."""

    trace: Trace
    findings: Findings | None  # of its inspection, from the first token on

    def __aiter__(self) -> AsyncIterator[list[tuple[int, Token]]]:
        """Yield the (choice, token) pairs that have arrived, until every choice has ended.

        Raises `RequestError`. A refusal by a worker comes before the first token.
        """

    def stop(self, choice: int) -> None:
        """End one choice early. Pairs of it that were already queued may still be yielded."""

    def close(self) -> None:
        """Free everything that the request holds. Safe to repeat."""


class Backend(Protocol):
    @property
    def ready(self) -> bool:
        """Whether a request can be served now."""

    @property
    def max_seq_len(self) -> int:
        """The most prompt and output tokens, together, that every worker can hold.

        Raises `RequestError` with 503 until a worker has started.
        """

    @property
    def towers_on_gpu(self) -> bool:
        """Whether every worker that encodes media does so on a GPU."""

    def workers(self) -> list[WorkerStatus]: ...

    def submit(
        self,
        prompt: Prompt,
        assets: Mapping[bytes, AssetSource],
        choices: Sequence[Sampling],
        written: Sequence[int] = (),
        inspection: Inspection | None = None,
    ) -> Generation:
        """Start a request. `assets` has every tile and adapter that the prompt names.

        Each choice goes on after the `written` tokens.

        A prompt that is pooled has no choices, and its generation ends with its findings.

        Raises `RequestError` with 429 when the queue is full.
        """
