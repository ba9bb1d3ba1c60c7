"""The result file."""

import json
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import BaseModel, ValidationError

from dynamo_mm.errors import StartupError

FORMAT_VERSION = 1

Headline = Literal[
    "decode_tokens_per_s",
    "output_tokens_per_s",
    "requests_per_s",
    "goodput_per_s",
    "first_token_p50_ms",
    "first_token_mean_ms",
    "first_token_p99_ms",
    "gap_p999_ms",
    "gap_max_ms",
    "prefill_tokens_per_s",
    "lines_per_s",
    "texts_per_s",
    "sound_s_per_s",
    "transcript_ms",
    "question_ms",
    "perplexity",
    "pages_per_s",
    "highest_rate_per_s",
    "hit_percent",
    "storing_ms",
]


class ServerInfo(BaseModel):
    label: str
    address: str
    model: str
    context: int | None = None  # if it lists one


class SweepPoint(BaseModel):
    axis: Literal["rate", "concurrency"]
    value: float


class WorkloadInfo(BaseModel):
    name: str
    headline: Headline
    point: SweepPoint | None = None
    settings: dict[str, int | float] = {}


class Targets(BaseModel):
    """A request counts towards goodput if its first token and its longest gap meet these."""

    first_token_ms: float
    gap_ms: float


class Trial(BaseModel):
    """One run of one workload on one server. Repeat 0 is the warm-up, and has no figures."""

    workload: str
    server: str
    repeat: int
    requests: int
    failures: dict[str, int]
    figures: dict[str, float]


class Results(BaseModel):
    version: int = FORMAT_VERSION
    started: str
    client: str
    seed: int
    targets: Targets
    servers: list[ServerInfo]
    workloads: list[WorkloadInfo] = []
    trials: list[Trial] = []

    def series(self, workload: WorkloadInfo, server: ServerInfo) -> "Series":
        key = (workload.name, server.label)
        return Series([trial for trial in self.trials if (trial.workload, trial.server) == key])

    def save(self, path: Path) -> None:
        try:
            path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise StartupError(f"Cannot write {path}: {error.strerror}") from error

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read results from {path}: {error}") from error
        if not isinstance(fields, dict) or fields.get("version") != FORMAT_VERSION:
            raise StartupError(f"{path} is not a result file of version {FORMAT_VERSION}")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise StartupError(f"{path}: {where}: {first['msg']}") from error


class Series:
    """The repeats of one workload on one server."""

    def __init__(self, trials: list[Trial]) -> None:
        self.trials = trials
        self.requests = sum(trial.requests for trial in trials)
        self.failures = sum((Counter(trial.failures) for trial in trials), Counter[str]())

    def values(self, figure: str) -> list[float]:
        return [trial.figures[figure] for trial in self.trials if figure in trial.figures]

    def median(self, figure: str) -> float | None:
        values = self.values(figure)
        return median(values) if values else None

    def advantage_over(self, other: "Series", figure: str) -> float | None:
        """Above 1 if this one is better. None after a failure, since failing can be quick."""
        ours, theirs = self.median(figure), other.median(figure)
        if ours is None or theirs is None or self.failures or other.failures:
            return None
        numerator, denominator = (theirs, ours) if lower_is_better(figure) else (ours, theirs)
        return numerator / denominator if denominator else None


def lower_is_better(figure: str) -> bool:
    return not figure.endswith(("_per_s", "hit_percent", "right_percent"))
