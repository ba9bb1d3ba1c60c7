"""Settings of the HTTP frontend and of the media that it accepts."""

import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any

from dynamo_mm.config import values
from dynamo_mm.config.chat_template import read_template
from dynamo_mm.config.setting import setting
from dynamo_mm.config.values import boolean, json_object, one_of, positive, refuse, whole
from dynamo_mm.errors import StartupError

MB = 1024 * 1024
API_KEY_VARIABLE = "DYNAMO_MM_API_KEY"


def api_key_variable() -> str:
    """Ours, unless only vLLM's is set: ignoring that would leave a moved server open."""
    return next(filter(os.environ.get, (API_KEY_VARIABLE, "VLLM_API_KEY")), API_KEY_VARIABLE)


def find_api_key(given: str | None) -> str | None:
    if given is not None:
        return values.read_value("--api-key", read_api_key, given)
    text = os.environ.get(name := api_key_variable())
    return values.read_value(name, read_api_key, text) if text else None


def read_api_key(text: str) -> str:
    """The key stays out of the message. A secret read from a file often ends in a newline."""
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise ValueError("must be visible ASCII characters, at least one, with no spaces")
    return text.strip()


def existing_folder(text: str) -> Path | None:
    path = values.path(text)
    return path and (path.resolve() if path.is_dir() else refuse(text, "a folder that exists"))


def _host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.:%-]+", host) or host.count(":") == 1:
        refuse(text, "a host name or an IP address, without a scheme or a port")
    return host


def _domains(text: str) -> tuple[str, ...]:
    if not (domains := tuple(text.replace(",", " ").split())):
        raise ValueError("is empty, which would allow every public host")
    return domains


def _names(text: str) -> tuple[str, ...]:
    return tuple(map(values.word, text.split(",")))


def _origins(text: str) -> tuple[str, ...]:
    """vLLM takes them as a JSON list, and a person may copy one with its last slash."""
    origins = [each.strip("[]\"' /").lower() for each in text.replace(",", " ").split()]
    for origin in origins:
        if not re.fullmatch(r"\*?|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
            refuse(origin, "* or origins without a path, as in https://example.com:8443")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o) for o in origins if o)


def _collector(text: str) -> str:
    """vLLM's examples write grpc:// or no scheme, and mean no TLS."""
    if not (found := re.fullmatch(r"(?:(https?|grpc)://)?([\w.:\[\]-]+(/[^\s/]\S*|/)?)", text)):
        refuse(text, "a collector's address, as in http://127.0.0.1:4317")
    return f"{'https' if found[1] == 'https' else 'http'}://{found[2]}"


def absolute_path(text: str) -> Path:
    return Path(values.word(text)).expanduser().absolute()


def _counts(text: str) -> dict[str, int]:
    if text.lstrip().startswith("{"):
        # Beside a count, vLLM takes the sizes that it measures its memory with.
        given = json_object(text).items()
        pairs = [(name, str(n.get("count") if isinstance(n, dict) else n)) for name, n in given]
    else:
        pairs = [item.partition("=")[::2] for item in text.split(",")]
    return {one_of("image", "video", "audio")(name): whole(0)(count) for name, count in pairs}


def _budget(text: str) -> str | int:
    for read in (one_of("off", "auto"), whole(1)):
        with suppress(ValueError):
            return read(text)
    return refuse(text, "off, auto or a number of pixels")


_rate = values.number("a number of 0 or more and below 1", lambda value: 0 <= value < 1)


@dataclass(frozen=True)
class MediaPolicy:
    """Where media may come from and how large it may be."""

    allowed_local_media_path: Path | None = setting(
        None, existing_folder, "a folder whose files requests may name (default: none)", form="DIR"
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (), _domains, "what links may reach (default: any public host)", form="HOST", repeats=True
    )
    max_file_size_mb: float = setting(1024, positive, "of one file")
    media_fetch_timeout: float = setting(120.0, positive, "for a download")
    media_decode_timeout: float = setting(300.0, positive, "for decoding")
    max_decoded_media_mb: float = setting(2048, positive, "a request's pixels and embeddings")
    max_image_pixels: int = setting(300_000_000, whole(1), "of one image")
    max_video_pixels: int = setting(40_000_000, whole(1), "of one frame")
    max_video_seconds: float = setting(4 * 3600, positive, "of one clip")
    max_video_frames: int = setting(1024, whole(1), "sampled from one clip")
    max_audio_seconds: float = setting(4 * 3600, positive, "of one clip")
    enable_mm_embeds: bool = setting(False, boolean, "take precomputed embeddings in requests")
    limit_mm_per_prompt: Mapping[str, int] = setting(
        {}, _counts, "per request, also as JSON (default: any)", form="image=N,video=N,audio=N"
    )


@dataclass(frozen=True)
class FrontendConfig:
    served_model_name: str = setting(MISSING, values.word, "its name in the API (default: --model)")
    model_aliases: tuple[str, ...] = setting(
        (), _names, "more names that it answers to", form="NAME", repeats=True
    )
    chat_template: str | None = setting(
        None, read_template, "Jinja, in place of the model's own", form="FILE"
    )
    default_chat_template_kwargs: Mapping[str, Any] = setting(
        {}, json_object, "defaults for requests"
    )
    host: str = setting("127.0.0.1", _host, "the address to listen on", form="HOST")
    port: int = setting(8000, whole(0, 65535), "0 picks a free one")
    api_key: str | None = setting(
        None,
        read_api_key,
        f"the bearer token (default: ${API_KEY_VARIABLE})",
        form="KEY",
        secret=True,
    )
    api_keys: Path | None = setting(
        None, absolute_path, "YAML of keys, with their tenants and limits", form="FILE"
    )
    max_connections: int = setting(16_384, whole(1), "that a frontend keeps open")
    request_memory_mb: float = setting(2048, positive, "a frontend's bodies and decoded media")
    ssl_certfile: Path | None = setting(
        None, absolute_path, "serve HTTPS with this PEM chain", form="FILE"
    )
    ssl_keyfile: Path | None = setting(
        None, absolute_path, "its key, unless it holds that", form="FILE"
    )
    allowed_origins: tuple[str, ...] = setting(
        (), _origins, "web pages that may call the API, or *", form="ORIGIN", repeats=True
    )
    response_store_mb: float = setting(512, values.not_negative, "responses that the server keeps")
    response_store_seconds: float = setting(24 * 3600, positive, "how long it keeps one")
    state_size_gb: float = setting(20, positive, "all that the server stores")
    otlp_traces_endpoint: str | None = setting(
        None, _collector, "an OpenTelemetry collector for traces", form="URL"
    )
    # Those of the starting process, for frontends on other hosts. They may hold a secret.
    otel_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    text_only: bool = setting(
        False, boolean, "the same as --modality text", flags=["--*", "--language-model-only"]
    )
    # The default holds the largest file, as base64.
    max_body_size_mb: float = setting(1536, positive, "the largest request body")
    mm_processor_cache_gb: float = setting(0.5, values.not_negative, "decoded media to keep")
    image_budget: str | int = setting(
        "off", _budget, "where detail is auto, tile an image by its size", form="off|auto|PIXELS"
    )
    video_pruning_rate: float = setting(0.0, _rate, "the share of a video's tokens to drop")
    mm_processor_kwargs: Mapping[str, Any] = setting({}, json_object, "defaults for requests")
    media_io_kwargs: Mapping[str, Any] = setting({}, json_object, "defaults for requests")
    media: MediaPolicy = field(default_factory=MediaPolicy)

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.api_keys)

    @property
    def state_bytes(self) -> int:
        return int(self.state_size_gb * 1024 * MB)

    @property
    def response_room(self) -> int:
        return min(int(self.response_store_mb * MB), self.state_bytes // 4)

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys((self.served_model_name, *self.model_aliases)))

    def tls_context(self) -> ssl.SSLContext | None:
        if self.ssl_certfile is None:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # Without a password, OpenSSL would ask the terminal for one.
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
        except OSError as error:
            files = " and ".join(str(f) for f in (self.ssl_certfile, self.ssl_keyfile) if f)
            wanted = "a PEM certificate and its own key, with no password, are needed"
            cause = wanted if isinstance(error, ssl.SSLError) else error.strerror
            raise StartupError(f"cannot serve HTTPS with {files}: {cause}") from None
        return context
