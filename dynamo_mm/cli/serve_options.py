"""From the command line to a deployment's settings. It imports nothing heavy, so it is instant."""

import argparse
import logging
import os
from dataclasses import MISSING, fields
from typing import Any

from dynamo_mm.cli.serve_flags import API_KEY_VARIABLE, FLAGS, GROUPS, Flag, api_key, read_flag
from dynamo_mm.cli.trtllm_options import trtllm_engines
from dynamo_mm.config.deployment import DEFAULT_MODEL, ROLES, DeploymentConfig, RoleConfig
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.engine_file import read_engine_file
from dynamo_mm.config.frontend import FrontendConfig, MediaPolicy
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.errors import StartupError

logger = logging.getLogger(__name__)

_PER_ROLE = ("gpus", "devices", "threads", "labels", "max_workers")
_DEFAULTS = {
    field.name: field.default
    for config in (DeploymentConfig, EngineConfig, FrontendConfig, MediaPolicy, RouterConfig)
    for field in fields(config)
    if field.default not in (MISSING, None, ()) and not isinstance(field.default, bool)
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Values stay text until `deployment_config`, which reports a mistake without the usage."""
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            options: dict[str, Any] = {"metavar": flag.metavar}
            if not flag.metavar:
                options = {"action": "store_const", "const": "true"}
            elif flag.repeats:
                options |= {"action": "extend", "nargs": "+"}
            group.add_argument(*flag.names, dest=flag.field, help=_help(flag), **options)


def given_flags(args: argparse.Namespace) -> list[str]:
    return [flag.names[0] for name, flag in FLAGS.items() if getattr(args, name) is not None]


def given_api_key(args: argparse.Namespace) -> str | None:
    if args.api_key is not None:
        return read_flag("--api-key", api_key, args.api_key)
    text = os.environ.get(API_KEY_VARIABLE)
    return read_flag(API_KEY_VARIABLE, api_key, text) if text else None


def deployment_config(args: argparse.Namespace) -> DeploymentConfig:
    """Raises StartupError for a mistake, and logs a warning for what has no effect."""
    given = {
        name: read_flag(flag.names[0], flag.read, getattr(args, name))
        for name, flag in FLAGS.items()
        if not flag.repeats and getattr(args, name) is not None
    }
    given.setdefault("served_model_name", given.setdefault("model", DEFAULT_MODEL))
    given["api_key"] = given_api_key(args)
    given["allowed_media_domains"] = _domains(args)
    counts = _counts(given)
    given["text_only"] = _is_text_only(given, counts)
    engines = _engines(given, counts)
    placements = _placements(args, counts)
    for role, placement in placements.items():
        _check_ranks(role, engines[role].tensor_parallel_size, placement)
    _check_cluster_flags(given, counts, placements)
    media = MediaPolicy(**_fields(MediaPolicy, given))
    return DeploymentConfig(
        frontend=FrontendConfig(media=media, **_fields(FrontendConfig, given)),
        roles={
            role: RoleConfig(n, engines[role], **placements[role]) for role, n in counts.items()
        },
        router=RouterConfig(**_fields(RouterConfig, given)),
        **_fields(DeploymentConfig, given),
    )


def _help(flag: Flag) -> str:
    default = _DEFAULTS.get(flag.field)
    if default is None:
        return flag.help
    return f"{flag.help} (default: {format(default, 'g' if type(default) is float else '')})"


def _fields(config: Any, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(config) if field.name in given}


def _domains(args: argparse.Namespace) -> tuple[str, ...]:
    if (texts := args.allowed_media_domains) is None:
        return ()
    domains = tuple(host for text in texts for host in FLAGS["allowed_media_domains"].read(text))
    if not domains:
        raise StartupError("--allowed-media-domains is empty, which would allow every public host")
    return domains


def _counts(given: dict[str, Any]) -> dict[str, int]:
    counts = {"encode": given["encode"]} if given.get("encode") else {}
    if "prefill" not in given and "decode" not in given:
        return counts | {"aggregated": given.get("workers", 1)}
    if "workers" in given:
        raise StartupError(
            "--workers starts aggregated workers, so it cannot go with --prefill or --decode"
        )
    return counts | {role: given.get(role, 1) for role in ("prefill", "decode")}


def _is_text_only(given: dict[str, Any], counts: dict[str, int]) -> bool:
    text_only = "text_only" in given or given.get("modality") == "text"
    if text_only and given.get("modality") == "multimodal":
        raise StartupError("--text-only contradicts --modality multimodal")
    if text_only and "encode" in counts:
        raise StartupError("--encode starts workers for media, which --modality text refuses")
    return text_only


def _require_role(flag: str, role: str, counts: dict[str, int]) -> None:
    if role not in ROLES:
        raise StartupError(f"{flag}: {role!r} is not a role; the roles are {', '.join(ROLES)}")
    if role not in counts:
        raise StartupError(f"{flag} is for {role} workers, but there are none")


def _engines(given: dict[str, Any], counts: dict[str, int]) -> dict[str, EngineConfig]:
    for role in ("encode", "prefill", "decode"):
        if given.get(f"{role}_engine_args"):
            _require_role(f"--{role}-engine-args", role, counts)
    if given.get("engine_name") == "trtllm":
        return trtllm_engines(given, counts)
    if "runtime_env" in given:
        raise StartupError("--runtime-env needs --engine trtllm")
    flags = _fields(EngineConfig, given)
    settings = {role: dict(flags) for role in counts}
    ignored: dict[str, None] = {}
    for scope in ("extra", "encode", "prefill", "decode"):
        if (path := given.get(f"{scope}_engine_args")) is None:
            continue
        file = read_engine_file(path)
        ignored |= dict.fromkeys(file.ignored)
        for name, value in file.settings.items():
            if flags.get(name, value) != value:
                logger.warning("%s overrides %s with %s", path, FLAGS[name].names[0], value)
        for role in counts if scope == "extra" else (scope,):
            settings[role] |= file.settings
    # The vision tower is never divided.
    settings.get("encode", {}).pop("tensor_parallel_size", None)
    engines = {role: EngineConfig(**values) for role, values in settings.items()}
    _check_agreement(engines)
    if ignored:
        logger.warning("These keys do not apply to this engine: %s", ", ".join(ignored))
    return engines


def _check_agreement(engines: dict[str, EngineConfig]) -> None:
    """Workers would refuse each other anyway, but only after loading the model."""
    shared: dict[str, dict[str, Any]] = {
        "dtype": {role: engine.dtype for role, engine in engines.items() if engine.dtype != "auto"},
        "kv_cache_config.tokens_per_block": {
            role: engine.tokens_per_block for role, engine in engines.items() if role != "encode"
        },
        "cache_transceiver_config.backend": {
            role: engine.transfer_backend
            for role, engine in engines.items()
            if engine.transfer_backend != "DEFAULT"
        },
    }
    for key, by_role in shared.items():
        if len(set(by_role.values())) > 1:
            found = " and ".join(f"{value} for {role}" for role, value in by_role.items())
            raise StartupError(f"{key} must be the same for all workers, but it is {found}")


def _check_ranks(role: str, ranks: int, placement: dict[str, Any]) -> None:
    wanted = f"{role} workers have a tensor_parallel_size of {ranks}, and each rank needs a GPU"
    if ranks > 1 and placement.get("gpus") not in (None, 0, ranks):
        raise StartupError(f"{wanted}: --gpus must be {ranks}, or 0 for the CPU")
    devices = placement.get("devices")
    if devices not in (None, "", "-1") and len(set(devices.split(","))) < ranks:
        raise StartupError(f"{wanted}: --devices lists too few")


def _check_cluster_flags(
    given: dict[str, Any], counts: dict[str, int], placements: dict[str, dict[str, Any]]
) -> None:
    for role, count in counts.items():
        if placements[role].get("max_workers", count) < count:
            raise StartupError(f"--max-workers is below the {count} {role} workers to start with")
    if not any("max_workers" in placement for placement in placements.values()):
        for name in filter(lambda name: name.startswith("planner_"), given):
            raise StartupError(f"{FLAGS[name].names[0]} needs --max-workers, the planner's bound")
    if "frontend_labels" in given and not (
        "ray_address" in given and given.get("host") in ("0.0.0.0", "::")
    ):
        raise StartupError("--frontend-labels needs --ray-address and --host 0.0.0.0")


def _placements(args: argparse.Namespace, counts: dict[str, int]) -> dict[str, dict[str, Any]]:
    placements: dict[str, dict[str, Any]] = {role: {} for role in counts}
    for name in _PER_ROLE:
        # A value for one role beats a value for all, whatever their order.
        for text in sorted(getattr(args, name) or (), key=lambda text: ":" in text):
            role, colon, rest = text.partition(":")
            if colon:
                _require_role(f"{FLAGS[name].names[0]} {text}", role, counts)
            value = read_flag(FLAGS[name].names[0], FLAGS[name].read, rest if colon else text)
            for placement in [placements[role]] if colon else placements.values():
                placement[name] = placement.get(name, {}) | value if name == "labels" else value
    return placements
