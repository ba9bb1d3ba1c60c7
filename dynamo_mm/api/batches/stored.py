"""One batch in the store. Each method is a transaction, so a crash leaves it at one of its steps.

A line is a row of `batch_lines` until it has a result, and then one of `batch_results`. It moves
in one step, so however many frontends have run it, it has exactly one result.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dynamo_mm.api.batches.survey import BatchFault, fault
from dynamo_mm.api.files.desk import (
    BATCH_SECONDS,
    CONTENT,
    FILES,
    FileLabel,
    add_file,
    require_share,
)
from dynamo_mm.api.files.listing import Listing
from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.serving.batch.item import BatchRequest, result_row
from dynamo_mm.serving.batch.order import Place
from dynamo_mm.state.store import Spool
from dynamo_mm.state.transaction import Transaction

BATCHES = Listing("batch", "batches", "batch_")
INPUT, _MODEL = "input", "model/"  # its parts
ROWS_AT_ONCE = 512  # and about a megabyte, so that other work on the store never waits for long
MOMENTS = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
_NEVER_RUN = {
    "cancelled": "The batch was cancelled before this request was answered.",
    "expired": "This request was not answered within the batch's completion_window.",
    "failed": "The batch failed before this request was answered.",
}


class Terms(NamedTuple):
    """What its maker chose."""

    input_file_id: str
    endpoint: str
    completion_window: str
    window_seconds: int
    metadata: Mapping[str, str] | None
    output_seconds: int


class LineResult(NamedTuple):
    number: int
    row: bytes
    has_failed: bool
    asked_model: str  # as the line names it
    model: str
    usage: Mapping[str, Any]  # as a chat's


@dataclass(frozen=True)
class StoredBatch:
    id: str

    def create(self, db: Transaction, standing: Standing, caller: str, terms: Terms) -> Any:
        file = FILES.find(db, standing.tenant, terms.input_file_id, "input_file_id")
        if file["purpose"] != "batch":
            raise RequestError(
                "The file must be uploaded with purpose=batch.", param="input_file_id"
            )
        now = int(time.time())
        reply = {
            "id": self.id,
            "object": "batch",
            "endpoint": terms.endpoint,
            "input_file_id": terms.input_file_id,
            "completion_window": terms.completion_window,
            "metadata": terms.metadata,
            "status": "validating",
            "created_at": now,
            "expires_at": now + terms.window_seconds,
            **dict.fromkeys(f"{moment}_at" for moment in MOMENTS),
            **dict.fromkeys(("model", "errors", "output_file_id", "error_file_id")),
            "output_bytes": 0,
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            "usage": {
                **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
        require_share(db, standing, 1)
        db.add(self.id, BATCHES.kind, standing)
        row = self.id, json.dumps(reply), caller, terms.output_seconds
        db.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", *row)
        db.share(self.id, INPUT, terms.input_file_id, CONTENT)
        return reply

    def read(self, db: Transaction) -> Any:
        return BATCHES.read(db, self.id)

    def add_lines(self, db: Transaction, first: int, places: Sequence[Place]) -> None:
        """A survey that a crash cut short gives the same rows again."""
        db.executemany(
            "INSERT OR IGNORE INTO batch_lines VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (self.id, p.number, turn, p.start, p.size, p.id, json.dumps(p.custom_id))
                for turn, p in enumerate(places, first)
            ),
        )

    def begin(self, db: Transaction, total: int) -> None:
        if (reply := self.read(db))["status"] == "validating":
            reply["request_counts"]["total"] = total
            self._save(db, reply, "in_progress")

    def next_lines(self, db: Transaction, after: int) -> list[tuple[int, int, int, int]]:
        """The turn, number, start and size of some that have no result."""
        query = "SELECT turn, number, start, size FROM batch_lines WHERE id = ? AND turn > ?"
        rows = db.execute(f"{query} ORDER BY turn LIMIT {ROWS_AT_ONCE // 8}", self.id, after)
        return list(_a_megabyte_of((row[-1], row) for row in rows.fetchall()))

    def models(self, db: Transaction) -> dict[str, str]:
        """Those that have answered, by the name that lines give, which may be empty."""
        names = db.names(self.id, _MODEL)
        return {name.removeprefix(_MODEL): db.read(self.id, name).decode() for name in names}

    def record(self, db: Transaction, standing: Standing, results: Sequence[LineResult]) -> bool:
        """Returns whether it is still in progress. It waits for a disk, but not for its share."""
        db.require_room(0)
        if (reply := self.read(db))["status"] != "in_progress":
            return False
        counts = reply["request_counts"]
        for number, row, has_failed, asked_model, model, usage in results:
            line = self.id, number
            if db.execute("DELETE FROM batch_lines WHERE (id, number) = (?, ?)", *line).rowcount:
                db.execute("INSERT INTO batch_results VALUES (?, ?, ?, ?)", *line, has_failed, row)
                counts["failed" if has_failed else "completed"] += 1
                reply["output_bytes"] += len(row)
                if not has_failed:
                    reply["model"] = reply["model"] or model
                    _add_usage(reply["usage"], usage)
                    if not db.part(self.id, _MODEL + asked_model):
                        db.attach(self.id, _MODEL + asked_model, model.encode())
        is_whole = counts["completed"] + counts["failed"] == counts["total"]
        self._save(db, reply, "finalizing" if is_whole else None)
        try:
            require_share(db, standing, 1, reply["output_bytes"])
        except RequestError as error:
            self.stop(db, "finalizing", [fault("insufficient_storage", str(error))])
            return False
        return not is_whole

    def stop(self, db: Transaction, status: str, faults: Sequence[BatchFault] = ()) -> Any:
        """It takes no more results. One that has stopped already stays as it is."""
        if (reply := self.read(db))["status"] in ("validating", "in_progress"):
            reply["errors"] = {"object": "list", "data": faults} if faults else None
            self._save(db, reply, status)
        return reply

    def rows(self, db: Transaction, after: int) -> list[tuple[int, bool, bytes]]:
        """The number of some lines, whether they failed, and their rows, in the input's order."""
        reply = self.read(db)
        ending = _ending(reply)
        found = db.execute(
            "SELECT number, has_failed, result, '', '' FROM batch_results"
            " WHERE id = ? AND number > ?"
            " UNION ALL SELECT number, 1, NULL, request_id, custom_id FROM batch_lines"
            f" WHERE id = ? AND number > ? AND ? ORDER BY number LIMIT {ROWS_AT_ONCE}",
            *(self.id, after, self.id, after, reply["request_counts"]["total"]),
        )

        def never_run(number: int, request_id: str, custom_id: str) -> bytes:
            request = BatchRequest(number, request_id, json.loads(custom_id))
            error = f"batch_{ending}", _NEVER_RUN[ending]
            return json.dumps(result_row(request, None, error)).encode()

        rows = ((n, failed, row or never_run(n, *names)) for n, failed, row, *names in found)
        taken = list(_a_megabyte_of((len(row[-1]), row) for row in rows))
        found.close()
        return taken

    def end(self, db: Transaction, standing: Standing, output: Spool, errors: Spool) -> None:
        reply = self.read(db)
        seconds = db.value("SELECT output_seconds FROM batches WHERE id = ?", self.id)
        for name, spool in (("output", output), ("error", errors)):
            if spool.size:
                label = FileLabel(f"{self.id}_{name}.jsonl", "batch_output", seconds)
                reply[f"{name}_file_id"] = add_file(db, standing, label, spool)["id"]
        ending, counts = _ending(reply), reply["request_counts"]
        counts["failed"] = counts["total"] - counts["completed"]
        self._save(db, reply, ending)
        db.detach(self.id, INPUT)

    def sweep(self, db: Transaction) -> bool:
        """Removes some rows of one that has ended. Returns whether there may be more."""
        for table in ("batch_lines", "batch_results"):
            some = f"SELECT number FROM {table} WHERE id = ? LIMIT {ROWS_AT_ONCE // 4}"
            query = f"DELETE FROM {table} WHERE id = ? AND number IN ({some})"
            if db.execute(query, self.id, self.id).rowcount:
                return True
        db.execute("UPDATE batches SET caller = NULL WHERE id = ?", self.id)
        db.expire_in(self.id, BATCH_SECONDS)
        return False

    def _save(self, db: Transaction, reply: dict[str, Any], status: str | None) -> None:
        if status:
            reply |= {"status": status, f"{status}_at": int(time.time())}
        db.execute("UPDATE batches SET reply = ? WHERE id = ?", json.dumps(reply), self.id)


def _ending(reply: Mapping[str, Any]) -> str:
    if reply["cancelling_at"] or reply["errors"]:
        return "failed" if reply["errors"] else "cancelled"
    counts = reply["request_counts"]
    return "completed" if counts["completed"] + counts["failed"] == counts["total"] else "expired"


def _add_usage(total: dict[str, Any], usage: Mapping[str, Any]) -> None:
    total["total_tokens"] += usage["total_tokens"]
    for ours, theirs in (
        ("input_tokens", "prompt_tokens"),
        ("output_tokens", "completion_tokens"),
    ):
        total[ours] += usage[theirs]
        for name in total[f"{ours}_details"]:
            total[f"{ours}_details"][name] += usage[f"{theirs}_details"][name]


def _a_megabyte_of(sized: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    total = 0
    for size, row in sized:
        yield row
        if (total := total + size) >= MB:
            return
