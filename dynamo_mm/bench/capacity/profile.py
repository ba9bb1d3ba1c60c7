"""What one worker's steps cost on this hardware, at the lengths of a load's requests."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from dynamo_mm.bench.capacity.traffic import Specimen
from dynamo_mm.engine.assets import MissingAssets
from dynamo_mm.engine.cache.memory import PAGE_ROWS, manage
from dynamo_mm.engine.loading import Loaded
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.runner import ModelRunner
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Chunk
from dynamo_mm.engine.sequence import Sequence as Running
from dynamo_mm.engine.tiles.embedding_arena import EmbeddingArena
from dynamo_mm.engine.tiles.embedding_cache import EmbeddingCache
from dynamo_mm.errors import StartupError
from dynamo_mm.protocol.messages import Compute
from dynamo_mm.protocol.request import Generate, Prompt, Sampling

_LEAST_REPEATS, _LEAST_SECONDS = 3, 0.5  # for each size
# Larger steps are taken to cost in proportion.
_LONGEST_STEP_SECONDS = 0.25

Curve = dict[PositiveInt, PositiveFloat]


class StepProfile(BaseModel):
    subject: dict[str, str]  # all that it holds for
    hardware: str
    decode: Curve = Field(min_length=1)  # a step's seconds, by its streams
    prefill: Curve = Field(min_length=1)  # by its tokens
    seconds_per_value: float = 0.0  # of the tower, for each value of a tile's pixels
    tower_pieces: PositiveInt = 1
    frontend_seconds: list[float]  # by specimen
    pools: list[tuple[PositiveInt, PositiveInt]]  # pages, and the bytes of each
    embedding_pages: int
    max_seq_len: int

    def step_seconds(self, streams: int, prompt_tokens: int) -> float:
        decode, prefill = _read_off(self.decode, streams), _read_off(self.prefill, prompt_tokens)
        # Together they read the weights once, which is what a lone stream's step takes.
        return max(decode, prefill, decode + prefill - min(self.decode.values()))

    def save(self, path: Path) -> None:
        try:
            path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise StartupError(f"Cannot write {path}: {error.strerror}") from error

    @classmethod
    def load(cls, path: Path, subject: dict[str, str]) -> "StepProfile":
        try:
            profile = cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise StartupError(f"{path} is not a profile that plan has written") from error
        for name, value in subject.items():
            if (theirs := profile.subject.get(name)) != value:
                raise StartupError(
                    f"{path} was measured with {name} {theirs}, not {value}. Name another file"
                )
        return profile


def _read_off(curve: Curve, size: int) -> float:
    low, seconds = 0, 0.0
    for high, longer in curve.items():
        if size <= high:
            return seconds + (longer - seconds) * (size - low) / (high - low)
        low, seconds = high, longer
    return seconds * size / low


@torch.inference_mode()
def measure_profile(
    loaded: Loaded, specimens: Sequence[Specimen], output_tokens: int, subject: dict[str, str]
) -> StepProfile:
    longest = max(each.prompt.length for each in specimens) + output_tokens
    if longest > loaded.max_seq_len:
        raise StartupError(
            f"a request has {longest} tokens, and a worker takes {loaded.max_seq_len}"
        )
    length = max(2, round(fmean(each.prompt.length for each in specimens)))

    def streams(count: int) -> list[Chunk]:
        return _chunks(loaded, count, length + output_tokens // 2, 1)

    def prompts(tokens: int) -> list[Chunk]:
        count = math.ceil(tokens / length)
        return _chunks(loaded, count, (length - tokens // count) // 2, tokens // count)

    cache = EmbeddingCache(0, PAGE_ROWS, MissingAssets(Reporter()), Reporter())
    runner = ModelRunner(loaded, cache, EmbeddingArena(loaded.embeddings))
    config = loaded.config
    profile = StepProfile(
        subject=subject,
        hardware=_hardware(loaded),
        decode=dict(_curve(runner, streams, config.max_batch_size)),
        prefill=dict(_curve(runner, prompts, config.max_num_tokens)),
        frontend_seconds=[each.seconds for each in specimens],
        pools=[(len(pool), pool[0].nbytes) for pool in loaded.pools],
        embedding_pages=len(loaded.embeddings),
        max_seq_len=loaded.max_seq_len,
    )
    tiles = max((each.tiles.values() for each in specimens), key=len)
    # As many as a worker encodes at once.
    pixels = [tile.pixels for tile in tiles if tile.pixels is not None][
        : 32 if loaded.on_gpu else 1
    ]
    if pixels and (tower := loaded.tower):

        def encode() -> None:
            profile.tower_pieces = sum(1 for _ in tower(pixels)) or 1
            if loaded.on_gpu:
                torch.cuda.synchronize()

        profile.seconds_per_value = _seconds(encode) / sum(each.size for each in pixels)
    return profile


def _hardware(loaded: Loaded) -> str:
    threads = torch.get_num_threads()
    device = f"{threads} {'thread' if threads == 1 else 'threads'}"
    return (
        f"{torch.cuda.get_device_name() if loaded.on_gpu else device}, {loaded.kernels.description}"
    )


def _curve(
    runner: ModelRunner, step_of: Callable[[int], list[Chunk]], largest: int
) -> Iterator[tuple[int, float]]:
    """Sizes double until a step is long, or the KV pool is full."""
    for power in range(largest.bit_length()):
        chunks = step_of(2**power)
        seconds = _seconds(partial(_run, runner, chunks))
        yield (size := sum(chunk.end - chunk.start for chunk in chunks)), seconds
        if seconds > _LONGEST_STEP_SECONDS or size < 2**power * 0.6:
            return


def _run(runner: ModelRunner, chunks: list[Chunk]) -> None:
    runner.launch(chunks, None).result()


def _chunks(loaded: Loaded, count: int, context: int, tokens: int) -> list[Chunk]:
    """A step of up to `count` sequences, which are taken to have computed their `context`."""
    config, reporter = loaded.config, Reporter()
    groups = manage(loaded.model.shape.caches, loaded.pools, config, reporter)
    cache = EmbeddingCache(0, PAGE_ROWS, MissingAssets(reporter), reporter)
    scheduler, random = Scheduler(config, groups, cache, reporter), np.random.default_rng(0)
    for job in map(str, range(count)):
        # Tokens differ, so that they choose different experts.
        ids = random.integers(loaded.model.shape.vocab_size, size=context + tokens, dtype=np.int32)
        command = Compute(job, job, Prompt(ids, salt=job), task := Generate(Sampling(1)))
        sequence = Running(command, config.tokens_per_block, share_blocks=False)
        sequence.sampling = task.sampling
        scheduler.queue(sequence)
    for sequence in scheduler.admit():
        # Block by block, because a window has room for no more than a chunk.
        while sequence.computed < context:
            end = min(sequence.computed + config.tokens_per_block, context)
            for group, table in scheduler.tables(sequence):
                group.prepare(sequence, table, end)
            sequence.computed = end
        sequence.resume_points = []
    chunks = scheduler.schedule(math.inf)
    for chunk in chunks:
        # Memory that was never written is one page of zeros, which would be read from a cache.
        for pool, table in zip(loaded.pools, chunk.sequence.tables, strict=True):
            pool[[block for block in table.blocks if block >= 0]] = 0
    return chunks


def _seconds(work: Callable[[], None]) -> float:
    """A mean, because queues grow with slow steps too."""
    work()
    started, repeats = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < _LEAST_SECONDS or repeats < _LEAST_REPEATS:
        work()
        repeats += 1
    return spent / repeats
