"""The table of workers that the commands print."""

from collections.abc import Sequence

from dynamo_mm.cli.remote import Worker
from dynamo_mm.client.terminal import columns, printable

_TEXT_COLUMNS = ("WORKER", "STATE", "NODE", "TRANSFER")
_NUMBER_COLUMNS = ("RUNNING", "WAITING", "KV USED", "PREFIX HITS", "TILES", "TOKENS")


def table(workers: Sequence[Worker], earlier: Sequence[Worker] = (), seconds: float = 0.0) -> str:
    """With the workers of `seconds` ago, it has a column of speeds too."""
    before = {(worker["id"], worker["pid"]): worker["generated_tokens"] for worker in earlier}
    models = list(dict.fromkeys(worker.get("model") for worker in workers))
    has_several = len(models) > 1
    rows = [
        [*["MODEL"] * has_several, *_TEXT_COLUMNS, *_NUMBER_COLUMNS, *["TOKENS/S"] * bool(seconds)]
    ]
    for worker in sorted(
        workers, key=lambda w: (models.index(w.get("model")), _in_pipeline_order(w))
    ):
        cached, tokens = worker["prompt_tokens_cached"], worker["generated_tokens"]
        row = [
            *[worker.get("model")] * has_several,
            *(worker[name] or "-" for name in ("id", "state", "node", "transport")),
            worker["running"],
            worker["waiting"],
            _share(worker["kv_blocks_used"], worker["kv_blocks_total"]),
            _share(cached, cached + worker["prompt_tokens_computed"]),
            worker["tiles_encoded"],
            tokens,
        ]
        if seconds:
            # An unreachable worker reports zeros, which are no base for a speed.
            base = before.get((worker["id"], worker["pid"])) or tokens
            row.append(round(max(0, tokens - base) / seconds))
        rows.append([printable(str(cell)) for cell in row])
    return columns(rows, has_several + len(_TEXT_COLUMNS))


def _in_pipeline_order(worker: Worker) -> tuple[bool, bool, int, str]:
    return worker["role"] != "encode", worker["role"] != "prefill", len(worker["id"]), worker["id"]


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"
