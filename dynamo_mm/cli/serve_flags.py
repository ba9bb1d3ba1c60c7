"""The table of flags that describe a deployment: each one's reader and its line of help."""

import argparse
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.config.engine import DTYPES
from dynamo_mm.config.engine_keys import SETTINGS
from dynamo_mm.config.router import ROUTER_MODES, STRATEGIES
from dynamo_mm.config.values import (
    Reader,
    json_object,
    not_negative,
    number,
    one_of,
    positive,
    refuse,
    whole,
    word,
)
from dynamo_mm.errors import StartupError

API_KEY_VARIABLE = "DYNAMO_MM_API_KEY"


@dataclass(frozen=True)
class Flag:
    field: str
    metavar: str  # empty for a switch
    read: Reader
    help: str
    spellings: tuple[str, ...] = ()  # where the field's name with dashes is not the only one
    repeats: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return self.spellings or ("--" + self.field.replace("_", "-"),)


def api_key(text: str) -> str:
    """The key stays out of the message. A secret read from a file often ends in a newline."""
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise ValueError("must be visible ASCII characters, at least one, with no spaces")
    return text.strip()


def _path(text: str) -> Path | None:
    """An empty path is no path, as in Dynamo."""
    return Path(text).expanduser() if text else None


def _folder(text: str) -> Path | None:
    path = _path(text)
    return path and (path.resolve() if path.is_dir() else refuse(text, "a folder that exists"))


def _host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.:%-]+", host) or host.count(":") == 1:
        refuse(text, "a host name or an IP address, without a scheme or a port")
    return host


def _media_limits(text: str) -> dict[str, int]:
    if text.lstrip().startswith("{"):
        pairs = [(name, str(count)) for name, count in json_object(text).items()]
    else:
        pairs = [item.partition("=")[::2] for item in text.split(",")]
    return {one_of("image", "video", "audio")(name): whole(0)(count) for name, count in pairs}


def _image_budget(text: str) -> str | int:
    for read in (one_of("off", "auto"), whole(1)):
        with suppress(ValueError):
            return read(text)
    return refuse(text, "off, auto or a number of pixels")


def _devices(text: str) -> str:
    devices = text.replace(" ", "")
    if not re.fullmatch(r"(-1|(\d+|(GPU|MIG)-[\w/-]+)(,(\d+|(GPU|MIG)-[\w/-]+))*)?", devices):
        refuse(text, "a value for CUDA_VISIBLE_DEVICES, as in 0,1 or decode:1")
    return devices


def _label(text: str) -> dict[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        refuse(text, "KEY=VALUE, as in zone=a or decode:zone=a")
    return {key.strip(): value.strip()}


def _engine(key: str, metavar: str, help: str, *spellings: str) -> Flag:
    name, read = SETTINGS[key]
    return Flag(name, metavar, read, help, spellings)


def _choice(field: str, names: tuple[str, ...], help: str) -> Flag:
    return Flag(field, "|".join(names), one_of(*names), help)


_gpus = number("from 0 to 1, or a whole number", lambda n: 0 <= n <= 1 or (n > 1 and n % 1 == 0))
_rate = number("a number of 0 or more and below 1", lambda value: 0 <= value < 1)

# fmt: off
GROUPS: Mapping[str, tuple[Flag, ...]] = {
    "model": (
        Flag("model", "NAME_OR_DIR", word, "a name on the Hugging Face Hub, or a folder "
             f"(default: {DEFAULT_MODEL})", ("--model", "--model-path")),
        Flag("revision", "REF", word, "its branch, tag or commit on the Hub (default: main)"),
        Flag("served_model_name", "NAME", word, "its name in the API (default: --model)"),
        _engine("dtype", "|".join(DTYPES), "auto is bfloat16 where that is faster"),
        _engine("quantization", "int8|int4|none", "rounded weights: faster, with other answers"),
        _choice("modality", ("text", "multimodal"), "text refuses media (default: the model's)"),
        Flag("text_only", "", bool, "the same as --modality text"),
    ),
    "server": (
        Flag("host", "HOST", _host, "the address to listen on"),
        Flag("port", "PORT", whole(0, 65535), "0 picks a free one"),
        Flag("api_key", "KEY", api_key, "the bearer token that clients must send "
             f"(default: ${API_KEY_VARIABLE})"),
        Flag("max_body_size_mb", "MB", positive, "the largest request body"),
        Flag("frontends", "N", whole(1), "HTTP frontends; with --host 0.0.0.0, spread over nodes"),
        Flag("frontend_labels", "KEY=VALUE", _label, "put one on each of N nodes with this label"),
        Flag("drain_timeout", "SECONDS", not_negative, "how long a stop waits for requests"),
        Flag("ray_address", "HOST:PORT", word, "an existing Ray cluster to run on "
             "(default: a private one on loopback)"),
    ),
    "workers": (
        Flag("workers", "N", whole(1), "aggregated workers, which do every stage (default: 1)"),
        Flag("prefill", "N", whole(1), "prefill workers (default: 1 with --decode)"),
        Flag("decode", "N", whole(1), "decode workers (default: 1 with --prefill)"),
        Flag("encode", "N", whole(0), "workers that run only the vision tower (default: 0)"),
        Flag("gpus", "[ROLE:]N", _gpus, "GPUs per worker, as in 0.5 or decode:1 "
             "(default: the cluster's, shared out)", repeats=True),
        Flag("devices", "[ROLE:]IDS", _devices, "CUDA_VISIBLE_DEVICES, in place of Ray's choice",
             repeats=True),
        Flag("threads", "[ROLE:]N", whole(1), "CPU threads per worker, reserved on a cluster "
             "(default: the host's cores, shared out)", repeats=True),
        Flag("labels", "[ROLE:]KEY=VALUE", _label, "run only on Ray nodes with this label",
             repeats=True),
    ),
    "planner": (
        Flag("max_workers", "[ROLE:]N", whole(1), "let the planner add workers, up to N per role "
             "(default: no planner)", repeats=True),
        Flag("planner_first_token_ms", "MS", positive, "its target for the mean first-token time"),
        Flag("planner_token_gap_ms", "MS", positive, "its target for the mean token gap"),
        Flag("planner_interval", "SECONDS", number("1 or more", lambda value: value >= 1),
             "the time between its decisions"),
    ),
    "engine": (
        Flag("engine_name", "torch|trtllm", one_of("torch", "trtllm"),
             "ours, or TensorRT-LLM (default: torch)", ("--engine",)),
        Flag("runtime_env", "JSON", json_object, "Ray's runtime environment for trtllm workers"),
        Flag("extra_engine_args", "FILE", _path, "YAML for all workers; it overrides flags"),
        *(Flag(f"{role}_engine_args", "FILE", _path, f"YAML on top of that, for {role} workers")
          for role in ("encode", "prefill", "decode")),
        _engine("tensor_parallel_size", "N", "devices that one worker's decoder is spread over"),
        _engine("max_batch_size", "N", "sequences that a worker runs at once"),
        _engine("max_num_tokens", "N", "tokens in one step"),
        _engine("max_seq_len", "N", "tokens of prompt and answer (default: the model's)"),
        _engine("kv_cache_config.tokens_per_block", "N", "tokens per KV block", "--kv-block-size"),
        _engine("kv_cache_config.free_gpu_memory_fraction", "SHARE",
                "how much of the free GPU memory holds KV"),
        _engine("token_gap_target_ms", "MS", "how long prompts may stall streams; 0 is no limit"),
        _engine("embedding_cache_gb", "GB", "image and video embeddings that a worker keeps"),
    ),
    "routing": (
        _choice("router_mode", ROUTER_MODES, "kv weighs what a worker has cached against its load"),
        _choice("disaggregation_strategy", STRATEGIES,
                "decode_first lets a decode worker compute short prompts itself"),
        Flag("max_local_prefill_tokens", "N", whole(0), "uncached tokens that count as short"),
        Flag("max_requests", "N", whole(1), "running and queued requests per frontend"),
        Flag("migration_limit", "N", whole(0), "how often a request may move off a dead worker"),
        Flag("worker_wait_timeout", "SECONDS", positive, "the wait while a role has no worker"),
        Flag("queue_timeout", "SECONDS", positive, "the wait for room on a worker"),
        Flag("worker_silence_timeout", "SECONDS", positive, "the silence that means a freeze"),
    ),
    "media": (
        Flag("allowed_local_media_path", "DIR", _folder, "a folder whose files requests may name "
             "(default: none)"),
        Flag("allowed_media_domains", "HOST[,HOST]", lambda text: text.replace(",", " ").split(),
             "the only hosts that links may reach (default: any public one)", repeats=True),
        Flag("enable_mm_embeds", "", bool, "take precomputed embeddings in requests"),
        Flag("image_budget", "off|auto|PIXELS", _image_budget,
             "where detail is auto, tile an image by its real size and the device"),
        Flag("mm_processor_kwargs", "JSON", json_object, "defaults for the request field"),
        Flag("media_io_kwargs", "JSON", json_object, "defaults for the request field"),
        Flag("video_pruning_rate", "SHARE", _rate, "the share of a video's tokens to drop"),
        Flag("mm_processor_cache_gb", "GB", not_negative, "decoded media that a frontend keeps"),
    ),
    "media limits": (
        Flag("limit_mm_per_prompt", "image=N,video=N,audio=N", _media_limits,
             "items per request, also as JSON (default: what fits the context)"),
        Flag("max_file_size_mb", "MB", positive, "of one file"),
        Flag("max_decoded_media_mb", "MB", positive, "resized pixels and embeddings per request"),
        Flag("max_image_pixels", "N", whole(1), "of one image"),
        Flag("max_video_pixels", "N", whole(1), "of one frame"),
        Flag("max_video_seconds", "SECONDS", positive, "of one clip"),
        Flag("max_video_frames", "N", whole(1), "sampled from one clip"),
        Flag("max_audio_seconds", "SECONDS", positive, "of one clip"),
        Flag("media_fetch_timeout", "SECONDS", positive, "for a download"),
        Flag("media_decode_timeout", "SECONDS", positive, "for decoding"),
    ),
}
# fmt: on

FLAGS: Mapping[str, Flag] = {flag.field: flag for group in GROUPS.values() for flag in group}


def argument_type(read: Reader) -> Reader:
    """For argparse, which would replace the reader's message with one of its own."""

    def parse(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def read_flag(name: str, read: Reader, text: str) -> Any:
    try:
        return read(text)
    except ValueError as error:
        raise StartupError(f"{name} {error}") from None
