"""Several models in one server: which settings each has of its own, and how they are read."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.engine_file import read_entries
from dynamo_mm.config.flags import FLAGS, KEYWORDS, read_deployment
from dynamo_mm.config.values import suggestion
from dynamo_mm.errors import StartupError

SECTION = "models"
SERVER_WIDE = frozenset(
    {
        *("host", "port", "api_key", "api_keys", "ssl_certfile", "ssl_keyfile", "allowed_origins"),
        *("max_connections", "request_memory_mb", "max_body_size_mb"),
        *("response_store_mb", "response_store_seconds"),
        *("allowed_local_media_path", "allowed_media_domains"),
        *("ray_address", "frontends", "frontend_labels", "drain_timeout"),
        *("log_level", "log_format", "otlp_traces_endpoint", "otel_variables"),
    }
)
# By a flag's name without its dashes.
ModelTexts = Mapping[str, Sequence[str]]


def read_model(given: ModelTexts, server: DeploymentConfig) -> DeploymentConfig:
    """Nothing but the settings of the whole server comes from `server`."""
    texts: dict[str, Any] = {}
    for key, values in given.items():
        if (flag := KEYWORDS.get(key.replace("-", "_"))) is None:
            raise StartupError(f"{key[:80]} is not a setting of a model{suggestion(key, KEYWORDS)}")
        if flag.name in SERVER_WIDE:
            raise StartupError(f"{key} is a setting of the whole server, not of one model")
        if flag.name in texts or (len(values) != 1 and not (flag.repeats or flag.per_role)):
            raise StartupError(f"{key} takes one value")
        texts[flag.name] = values if flag.repeats or flag.per_role else values[0]
    if "model" not in texts:
        raise StartupError("it needs a model")
    own = read_deployment(texts | {"ray_address": server.ray_address})

    def shared(config: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(config).items() if name in SERVER_WIDE}

    media = replace(own.frontend.media, **shared(server.frontend.media))
    frontend = replace(own.frontend, **shared(server.frontend), media=media)
    return replace(own, **shared(server), frontend=frontend)


def read_requested_model(
    name: str, given: ModelTexts, server: DeploymentConfig
) -> DeploymentConfig:
    """From a request, which may neither run code on the server nor have its files read out."""
    given = {key.replace("-", "_"): values for key, values in given.items()}
    if "runtime_env" in given:
        raise StartupError("runtime_env can be given only when the server starts")
    if any("{" not in text for text in given.get("chat_template", ())):
        raise StartupError("chat_template must be the template itself, not a file's name")
    if list(given.get("served_model_name", [name])) != [name]:
        raise StartupError("served_model_name differs from the name in the path")
    return read_model({**given, "served_model_name": [name]}, server)


def read_server(texts: Mapping[str, Any], files: Sequence[Path]) -> DeploymentConfig:
    """As `read_deployment`, with the models that these files of `--config` list."""
    sections = [e for file in files for e in read_entries(file) if e.name == SECTION]
    server = read_deployment(texts)
    if not sections:
        return server
    for name in FLAGS.keys() - SERVER_WIDE:
        if texts.get(name) is not None:
            raise sections[0].error(f"lists the models, so give {FLAGS[name].flag} under each")
    models: list[DeploymentConfig] = []
    for place, entries in (item for section in sections for item in section.items()):
        given = {entry.name: entry.texts() for entry in entries if not entry.is_null}
        if len({entry.name for entry in entries}) < len(entries):
            raise StartupError(f"{place}: a key is given twice; does a model lack its dash?")
        try:
            models.append(read_model(given, server))
        except StartupError as error:
            raise StartupError(f"{place}: {error}") from None
    if not models:
        raise sections[0].error("lists none")
    return replace(models[0], others=tuple(models[1:]))


def check_names(names: Iterable[str]) -> None:
    """Of all models, their aliases and their adapters."""
    for name, count in Counter(names).items():
        if count > 1:
            raise StartupError(f"two models or adapters would both be named {name!r}")
