"""What a checkpoint is for, and how it pools. sentence-transformers' files say most of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json, ModelConfig, read_json, require
from dynamo_mm.models.loading import files
from dynamo_mm.models.pooling.kinds import check_modules

_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean"}


@dataclass(frozen=True)
class Dense:
    folder: Path
    inputs: int
    outputs: int
    bias: bool
    activation: str  # the name of a class of torch.nn


@dataclass(frozen=True)
class PoolingSettings:
    task: str  # embed or rerank
    method: str  # cls, mean or lasttoken
    skips_prompt: bool  # the prompt's own tokens are left out of the pool
    dense: tuple[Dense, ...]
    classifies: bool  # with the checkpoint's own head
    answers: tuple[int, ...]  # for a language model that scores: the ids of yes and, perhaps, no
    normalizes: bool
    sigmoid: bool  # on a score
    similarity: str  # of two vectors: cosine, dot, euclidean or manhattan
    dimensions: int | None
    max_tokens: int | None
    lower_case: bool
    prompts: Mapping[str, str]
    default_prompt: str
    templated: bool  # even a bare text goes through the chat template
    flat_messages: bool  # which reads strings, and not lists of parts
    template_options: Json


def read_pooling(config: ModelConfig, task: str, own_method: str | None) -> PoolingSettings | None:
    """None for a model that generates. `own_method` is that of a family that cannot."""
    directory, top = config.directory, config.top
    modules = files.list_modules(directory)
    folders = dict(modules)
    architecture = next(iter(top.get("architectures") or ()), "")
    classifies = architecture.endswith("ForSequenceClassification")
    shared = read_json(directory / "config_sentence_transformers.json")
    if task in ("auto", "pool"):
        scores = classifies or "LogitScore" in folders or shared.get("model_type") == "CrossEncoder"
        embeds = own_method or modules or re.search("(?<!LMHead)Model$", architecture)
        task = "rerank" if scores else "embed" if embeds or task == "pool" else "generate"
    if task == "generate":
        if own_method:
            raise StartupError(f"{architecture or 'this model'} cannot generate text")
        return None
    check_modules(directory, pools_itself=task == "rerank" or bool(own_method and config.vision))
    own = files.read_transformer_settings(directory)
    similarity = shared.get("similarity_fn_name") or "cosine"
    require("similarity_fn_name", similarity, "cosine", "dot", "euclidean", "manhattan")
    if not own_method:
        require("is_causal", config.text.settings.get("is_causal", True), True)
    pooling = read_json(folders["Pooling"] / "config.json") if "Pooling" in folders else {}
    classifies &= task == "rerank"
    dense = tuple(_dense(folder) for kind, folder in modules if kind == "Dense")
    method = _method(pooling) if pooling else own_method or "lasttoken"
    answers: tuple[int, ...] = ()
    if classifies:
        require("count of labels", len(top.get("id2label") or range(top.get("num_labels", 2))), 1)
        method = "cls" if own_method else "lasttoken"
    elif task == "rerank" and not (dense and dense[-1].outputs == 1):
        if own_method:
            raise StartupError(f"{architecture or 'this model'} has no head that scores a pair")
        answers, dense, method = _answers(directory, folders.get("LogitScore")), (), "lasttoken"
    prompts = {name: text or "" for name, text in (shared.get("prompts") or {}).items()}
    messages = (own.get("modality_config") or {}).get("message")
    return PoolingSettings(
        task=task,
        method=method,
        skips_prompt=not pooling.get("include_prompt", True),
        dense=dense,
        classifies=classifies,
        answers=answers,
        normalizes=task == "embed" and ("Normalize" in folders or not pooling),
        sigmoid=task == "rerank" and _activation(shared, top) == "Sigmoid",
        similarity=similarity,
        dimensions=shared.get("truncate_dim"),
        max_tokens=own.get("max_seq_length"),
        lower_case=bool(own.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(shared.get("default_prompt_name") or "", ""),
        templated=messages is not None or bool(answers),
        flat_messages=messages.get("format") == "flat" if messages else not config.vision,
        template_options=files.template_options(directory),
    )


def _method(pooling: Json) -> str:
    old = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if on is True]
    modes = pooling.get("pooling_mode") or [
        _OLD_MODES.get(m, m) for m in old if m != "include_prompt"
    ]
    method = modes if isinstance(modes, str) else "+".join(modes) or "mean"
    require("pooling", method, "cls", "mean", "lasttoken")
    return method


def _dense(folder: Path) -> Dense:
    given = read_json(folder / "config.json")
    if "in_features" not in given:
        raise StartupError(f"{folder} lacks the config.json of its dense layer")
    activation = given.get("activation_function", "Tanh").rpartition(".")[2]
    require("dense activation", activation, "Identity", "Tanh", "GELU", "ReLU")
    if given.get("module_input_name") == "token_embeddings":
        raise StartupError(f"{folder} is not supported: it projects each token")
    require("use_residual", given.get("use_residual", False), False)
    return Dense(
        folder, given["in_features"], given["out_features"], given.get("bias", True), activation
    )


def _answers(directory: Path, module: Path | None) -> tuple[int, ...]:
    if module:
        given = read_json(module / "config.json")
        ids = given.get("true_token_id"), given.get("false_token_id")
        return tuple(each for each in ids if each is not None)
    vocabulary = read_json(directory / "tokenizer.json").get("model", {}).get("vocab", {})
    if "yes" not in vocabulary or "no" not in vocabulary:
        raise StartupError("this model cannot rerank: its tokenizer.json has no tokens yes and no")
    return vocabulary["yes"], vocabulary["no"]


def _activation(shared: Json, top: Json) -> str:
    named = shared.get("activation_fn") or (top.get("sentence_transformers") or {}).get(
        "activation_fn"
    )
    name = (named or top.get("sbert_ce_default_activation_function") or "Sigmoid").rpartition(".")[
        2
    ]
    require("activation of scores", name, "Sigmoid", "Identity")
    return name
