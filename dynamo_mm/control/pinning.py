"""Fixes which files a model's name stands for."""

from dataclasses import replace

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.trtllm import TrtllmConfig
from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import fetch_model, is_gguf, pin_model
from dynamo_mm.models.sources.local_files import NO_MMPROJ, existing_file
from dynamo_mm.models.voices import is_voice, open_voice


def is_trtllm(config: DeploymentConfig) -> bool:
    return any(isinstance(role.engine, TrtllmConfig) for role in config.roles.values())


def with_models_pinned(config: DeploymentConfig) -> DeploymentConfig:
    config = replace(config, others=tuple(map(with_models_pinned, config.others)))
    any_format = is_trtllm(config)  # it reads the weights itself
    if is_voice(config.model):
        return _with_voice_pinned(config)
    if is_gguf(config.model, config.mmproj) and any_format:
        raise StartupError(f"--engine trtllm does not read GGUF, which {config.model!r} is")
    if config.ray_address is None:
        folder = fetch_model(config.model, config.revision, config.mmproj, settings_only=any_format)
        return replace(config, model=str(folder), revision=None, mmproj=None)
    # A cluster's other hosts have caches of their own, and each fetches a model by its name.
    model, commit = pin_model(config.model, config.revision, settings_only=any_format)
    if config.mmproj and config.mmproj != NO_MMPROJ:
        config = replace(config, mmproj=str(existing_file(config.mmproj)))
    return replace(config, model=model, revision=commit)


def _with_voice_pinned(config: DeploymentConfig) -> DeploymentConfig:
    ranks = {name: role.engine.tensor_parallel_size for name, role in config.roles.items()}
    if ranks != {"aggregated": 1} or is_trtllm(config):
        raise StartupError("a voice runs whole on each of its --workers, and on our own engine")
    voice = open_voice(config.model, config.revision)
    if voice.commit and config.ray_address:
        return replace(config, revision=voice.commit)
    return replace(config, model=str(voice.file), revision=None)
