"""A server and its models, from flags and the files of `--config`, or from a request."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.engine import KV_LIMITS
from dynamo_mm.config.flags import FLAGS, KEYWORDS, read_deployment
from dynamo_mm.config.setting import settings_of
from dynamo_mm.config.spellings import OFF, ON, TAKES_VALUE, GivenFlag, flag_named, texts_of
from dynamo_mm.config.values import boolean, suggestion
from dynamo_mm.config.yaml_file import YamlKey, read_yaml
from dynamo_mm.errors import StartupError

_MODELS = "models"
SERVER_WIDE = frozenset(
    {
        *("host", "port", "api_key", "api_keys", "ssl_certfile", "ssl_keyfile", "allowed_origins"),
        *("max_connections", "request_memory_mb", "max_body_size_mb"),
        *("response_store_mb", "response_store_seconds", "state_dir", "state_size_gb"),
        *("allowed_local_media_path", "allowed_media_domains"),
        *("ray_address", "frontends", "frontend_labels", "drain_timeout"),
        *("log_level", "log_format", "otlp_traces_endpoint", "otel_variables"),
    }
)
# Of the whole server too, but a model may name its own share.
_MEDIA_CACHE = "mm_processor_cache_gb"
# By a flag's name without its dashes.
ModelTexts = Mapping[str, Sequence[str]]
# By typed setting, the others in a file that would contradict it.
_DISPLACES: dict[str, Sequence[str]] = {
    **dict.fromkeys(KV_LIMITS, KV_LIMITS),
    **dict.fromkeys(("prefill", "decode"), ("workers",)),
    "workers": ("prefill", "decode"),
    "text_only": ("modality",),
    "modality": ("text_only",),
    "--runner": ("task",),
    "task": ("--runner", "--convert"),
}


def read_files(
    files: Iterable[Path], typed: Sequence[GivenFlag]
) -> tuple[dict[str, Any], list[YamlKey]]:
    """The texts of the files' flags under the typed ones, and the files' lists of models."""
    beaten = {name for each in typed for name in (each.setting, *_DISPLACES.get(each.setting, ()))}
    stored, lists = list[GivenFlag](), list[YamlKey]()
    for file in files:
        keys = read_yaml(file, lambda name: name if name == _MODELS else _setting_of(name))
        lists += [keys.pop(_MODELS)] if _MODELS in keys else []
        stored += _flags({name: key for name, key in keys.items() if name not in beaten})
    return texts_of([*stored, *typed]), lists


def read_server(texts: Mapping[str, Any], lists: Sequence[YamlKey]) -> DeploymentConfig:
    """As `read_deployment`, with the models of these lists."""
    server = read_deployment(texts)
    if not lists:
        return server
    for name in FLAGS.keys() - SERVER_WIDE - {_MEDIA_CACHE}:
        if texts.get(name) is not None:
            raise lists[0].error(f"lists the models, so give {FLAGS[name].flag} under each")
    models: list[DeploymentConfig] = []
    for place, keys in (item for each in lists for item in each.items(_setting_of)):
        flags = _flags(keys)
        try:
            models.append(_read_model(texts_of(flags), server))
        except StartupError as error:
            raise StartupError(f"{place}: {error}") from None
    return replace(models[0], others=tuple(models[1:]))


def read_requested_model(
    name: str, given: ModelTexts, server: DeploymentConfig
) -> DeploymentConfig:
    """From a request, which may neither run code on the server nor have its files read out."""
    flags: dict[str, GivenFlag] = {}
    for key, values in given.items():
        if (each := KEYWORDS.get(key.replace("-", "_"))) is None:
            raise StartupError(f"{key[:80]} is not a setting of a model{suggestion(key, KEYWORDS)}")
        if each.name in flags:
            raise StartupError(f"{key} takes one value")
        flags[each.name] = GivenFlag(each.flag, values)
    texts = texts_of(list(flags.values()))
    if "runtime_env" in texts:
        raise StartupError("runtime_env can be given only when the server starts")
    if "{" not in texts.get("chat_template", "{"):
        raise StartupError("chat_template must be the template itself, not a file's name")
    if texts.setdefault("served_model_name", name) != name:
        raise StartupError("served_model_name differs from the name in the path")
    return _read_model(texts, server)


def _setting_of(name: str) -> str:
    return GivenFlag(flag_named(name)[0], ()).setting


def _flags(keys: Mapping[str, YamlKey]) -> list[GivenFlag]:
    flags = []
    for key in keys.values():
        flag, is_negated = flag_named(key.name)
        if key.is_null:
            continue
        if not TAKES_VALUE[flag]:
            flags.append(GivenFlag(flag, OFF if key.read(boolean) == is_negated else ON))
        else:
            given = GivenFlag(flag, key.texts())
            flags.append(moved := _starting_at(key.path.parent.absolute(), given))
            if moved != given and given.setting == "model":  # it keeps the name that it was given
                flags.insert(0, GivenFlag("--served-model-name", given.values))
    return flags


def _starting_at(folder: Path, given: GivenFlag) -> GivenFlag:
    """A file's paths start at its own folder, wherever the server is started."""

    def moved(text: str, *, is_path: bool = False) -> str:
        if not text or text.startswith("~") or "{" in text:
            return text
        is_path = is_path or text.startswith(".") or os.path.exists(folder / text)  # noqa: PTH110
        return str(folder / text) if is_path else text

    ours = FLAGS.get(given.setting)
    if ours is None or folder.samefile("."):
        return given
    if ours.name == "lora_modules":
        adapters = ours.read(given.values).items()
        return given._replace(
            values=[json.dumps({"name": n, "path": moved(p)}) for n, p in adapters]
        )
    if ours.form.startswith(("FILE", "DIR", "MODEL")):
        is_path = ours.form in ("FILE", "DIR")  # the others may also be names
        return given._replace(values=[moved(text, is_path=is_path) for text in given.values])
    return given


def _read_model(texts: dict[str, Any], server: DeploymentConfig) -> DeploymentConfig:
    for name in texts.keys() & SERVER_WIDE:
        raise StartupError(f"{name} is a setting of the whole server, not of one model")
    if "model" not in texts:
        raise StartupError("it needs a model")
    texts.setdefault(_MEDIA_CACHE, str(server.frontend.mm_processor_cache_gb))
    return within(server, read_deployment(texts | {"ray_address": server.ray_address}))


def within(server: DeploymentConfig, own: DeploymentConfig) -> DeploymentConfig:
    """The model, with this server's settings of the whole server."""

    def shared(config: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(config).items() if name in SERVER_WIDE}

    media = replace(own.frontend.media, **shared(server.frontend.media))
    frontend = replace(own.frontend, **shared(server.frontend), media=media)
    return replace(own, **shared(server), frontend=frontend)


def chosen_settings(config: DeploymentConfig) -> dict[str, Any]:
    """Those that are not at their defaults. One in which roles differ is named `role:setting`."""

    def chosen(*parts: Any) -> dict[str, Any]:
        values = ((each, getattr(part, each.name)) for part in parts for each in settings_of(part))
        return {each.name: value for each, value in values if value != each.default}

    settings = chosen(config, config.frontend, config.frontend.media, config.router)
    roles = {name: chosen(role, role.engine) for name, role in config.roles.items()}
    for role, own in roles.items():
        for name, value in own.items():
            is_common = all(other.get(name) == value for other in roles.values())
            settings[name if is_common else f"{role}:{name}"] = value
    return settings


def check_names(names: Iterable[str]) -> None:
    """Of all models, their aliases and their adapters."""
    for name, count in Counter(names).items():
        if count > 1:
            raise StartupError(f"two models or adapters would both be named {name!r}")
