"""The table of workers that the commands print."""

from collections.abc import Sequence

from dynamo_mm.cli.remote import Worker
from dynamo_mm.client.terminal import columns, printable

_TEXT_COLUMNS = ("WORKER", "STATE", "NODE", "TRANSFER")
_NUMBER_COLUMNS = ("RUNNING", "WAITING", "KV USED", "PREFIX HITS", "TILES", "TOKENS")
_RATES = ("generated_tokens", "busy_seconds")


def table(workers: Sequence[Worker], earlier: Sequence[Worker] = (), seconds: float = 0.0) -> str:
    """With the workers of `seconds` ago, it shows speeds, and the busy share of that time."""
    before = {(worker["id"], worker["pid"]): worker for worker in earlier}
    models = list(dict.fromkeys(worker.get("model") for worker in workers))
    has_several = len(models) > 1
    timed = ("TOKENS/S", "BUSY") if seconds else ("BUSY",)
    rows = [[*["MODEL"] * has_several, *_TEXT_COLUMNS, *_NUMBER_COLUMNS, *timed]]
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
            base = before.get((worker["id"], worker["pid"]), worker)
            speed, busy = (_gain(worker, base, name) / seconds for name in _RATES)
            row += [round(speed), f"{min(busy, 1):.0%}"]
        else:
            row.append(f"{worker['busy_seconds']:.1f}s")
        rows.append([printable(str(cell)) for cell in row])
    return columns(rows, has_several + len(_TEXT_COLUMNS))


def _in_pipeline_order(worker: Worker) -> tuple[bool, bool, int, str]:
    return worker["role"] != "encode", worker["role"] != "prefill", len(worker["id"]), worker["id"]


def _gain(worker: Worker, base: Worker, counter: str) -> float:
    # An unreachable worker reports zeros, which are no base for a speed.
    return max(0, worker[counter] - (base[counter] or worker[counter]))


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"
