"""From the texts of flags or keywords to a deployment. It imports nothing heavy, to be instant."""

import json
from collections.abc import Mapping
from typing import Any

from dynamo_mm.config.deployment import DEFAULT_MODEL, DeploymentConfig, RoleConfig
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.engine_choice import EngineChoice
from dynamo_mm.config.frontend import FrontendConfig, MediaPolicy, find_api_key
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.config.setting import pick, settings_of
from dynamo_mm.config.topology import Topology
from dynamo_mm.config.tracing import otel_variables
from dynamo_mm.config.values import suggestion
from dynamo_mm.errors import StartupError

GROUPS = {
    "deployment": DeploymentConfig,
    "topology": Topology,
    "workers": RoleConfig,
    "engine choice": EngineChoice,
    "engine": EngineConfig,
    "frontend": FrontendConfig,
    "media": MediaPolicy,
    "routing": RouterConfig,
}
FLAGS = {each.name: each for group in GROUPS.values() for each in settings_of(group) if each.flags}
KEYWORDS = {flag[2:].replace("-", "_"): each for each in FLAGS.values() for flag in each.flags}


def read_deployment(texts: Mapping[str, Any]) -> DeploymentConfig:
    """By setting, `texts` has one text, a list for a flag that repeats, or None.

    Raises StartupError for a mistake, and logs a warning for what has no effect.
    """
    given = {
        name: flag.read(texts[name])
        for name, flag in FLAGS.items()
        if not flag.per_role and texts.get(name) is not None
    }
    given.setdefault("served_model_name", given.get("model", DEFAULT_MODEL))
    if "api_keys" not in given:
        given["api_key"] = find_api_key(given.get("api_key"))
    elif "api_key" in given:
        raise StartupError("--api-key cannot go with --api-keys: list that key in the file")
    if given.keys() & {"lora_modules", "allowed_lora_path"}:
        given["enable_lora"] = True
    topology = Topology(**pick(Topology, given))
    given["text_only"] = topology.is_text_only(given.get("text_only", False))
    engines = EngineChoice(**pick(EngineChoice, given)).engines(given, topology)
    given["roles"] = roles = {
        role: RoleConfig(topology.counts[role], engines[role], **values)
        for role, values in _read_by_role(texts, topology).items()
    }
    for name, role in roles.items():
        _check_role(name, role)
    if not any(role.max_workers for role in roles.values()):
        for name in filter(lambda name: name.startswith("planner_"), given):
            raise StartupError(f"{FLAGS[name].flag} needs --max-workers, the planner's bound")
    is_reachable = "ray_address" in given and given.get("host") in ("0.0.0.0", "::")
    if "frontend_labels" in given and not is_reachable:
        raise StartupError("--frontend-labels needs --ray-address and --host 0.0.0.0")
    given["media"] = MediaPolicy(**pick(MediaPolicy, given))
    given["otel_variables"] = otel_variables(given.get("otlp_traces_endpoint"))
    given["frontend"] = FrontendConfig(**pick(FrontendConfig, given))
    if "ssl_keyfile" in given and "ssl_certfile" not in given:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    given["router"] = RouterConfig(**pick(RouterConfig, given))
    return DeploymentConfig(**pick(DeploymentConfig, given))


def read_keywords(keywords: Mapping[str, Any]) -> DeploymentConfig:
    """Python's values go the way that flags go, so that both get the same checks."""
    texts: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in KEYWORDS:
            raise TypeError(f"LLM has no setting {name}{suggestion(name, KEYWORDS)}")
        flag = KEYWORDS[name]
        if value is None:
            continue
        if flag.is_switch:
            if value not in (True, False):
                raise TypeError(f"{name} must be True or False")
            texts[flag.name] = str(bool(value))
        elif flag.repeats or flag.per_role:
            texts[flag.name] = _texts(value, "=" if name == "labels" else ":")
        else:
            texts[flag.name] = json.dumps(value) if isinstance(value, dict) else str(value)
    for name in texts.keys() & {"log_level", "log_format"}:
        raise TypeError(f"LLM has no setting {name}: it logs through the `logging` module")
    return read_own_deployment(texts)


def read_own_deployment(texts: Mapping[str, Any]) -> DeploymentConfig:
    """A program reaches its own server by an address that no certificate names."""
    config = read_deployment({"port": "0", **texts})
    if config.frontend.ssl_certfile:
        raise StartupError("--ssl-certfile is only for `dynamo-mm serve`")
    return config


def _texts(value: Any, joint: str) -> list[str]:
    if isinstance(value, Mapping):
        return [
            f"{key}{':' if isinstance(item, Mapping) else joint}{text}"
            for key, item in value.items()
            for text in _texts(item, joint)
        ]
    return [str(item) for item in (value if isinstance(value, (list, tuple, set)) else [value])]


def _read_by_role(texts: Mapping[str, Any], topology: Topology) -> dict[str, dict[str, Any]]:
    by_role: dict[str, dict[str, Any]] = {role: {} for role in topology.counts}
    for flag in settings_of(RoleConfig):
        # A value for one role beats a value for all, whatever their order.
        for text in sorted(texts.get(flag.name) or (), key=lambda text: ":" in text):
            role, colon, rest = text.partition(":")
            if colon:
                topology.require_role(f"{flag.flag} {text}", role)
            value = flag.read(rest if colon else text)
            for values in [by_role[role]] if colon else by_role.values():
                earlier = values.get(flag.name, {})
                values[flag.name] = earlier | value if isinstance(value, dict) else value
    return by_role


def _check_role(name: str, role: RoleConfig) -> None:
    ranks, devices = role.ranks, role.devices
    wanted = f"{name} workers have a tensor_parallel_size of {ranks}, and each rank needs a GPU"
    if ranks > 1 and role.gpus not in (None, 0, ranks):
        raise StartupError(f"{wanted}: --gpus must be {ranks}, or 0 for the CPU")
    if devices and devices != "-1" and len(set(devices.split(","))) < ranks:
        raise StartupError(f"{wanted}: --devices lists too few")
    if role.largest_count < role.count:
        raise StartupError(f"--max-workers is below the {role.count} {name} workers to start with")
