"""What goes into the folder that stands for a GGUF model."""

import copy
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from gguf import LlamaFileType

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.loading.files import MODULES
from dynamo_mm.models.sources.configs import text_config
from dynamo_mm.models.sources.file_tensor import FileTensor
from dynamo_mm.models.sources.gguf_file import GgufFile
from dynamo_mm.models.sources.local_files import GgufModel
from dynamo_mm.models.sources.ollama_form import respell_ollama
from dynamo_mm.models.sources.projectors import add_projector
from dynamo_mm.models.sources.tensor_names import text_tensors
from dynamo_mm.models.sources.translation import Translated, Translation
from dynamo_mm.models.sources.vocabulary import GgufVocabulary

_COMPUTED = "computed.f32"
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {key: key for key in ("top_p", "top_k", "min_p")}
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_NO_POOLING, _SCORES = 0, 4
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


def translate(given: GgufModel) -> tuple[dict[str, bytes], Json]:
    """The folder's files, and its manifest."""
    file = GgufFile(given.parts)
    with _blaming(file.path):
        notes = respell_ollama(file)
        model = _text_model(file, given)
    used = [*given.parts]
    for path in given.projectors:
        try:
            model = _with_projector(model, path)
        except StartupError as error:
            if given.needs_projector:
                raise
            notes.append(f"no vision, since {error}")
        else:
            used, notes = [*used, path], []
            break
    computed = bytearray()
    manifest = {
        "architecture": file.architecture,
        "file_type": _FILE_TYPES.get(file.get("general.file_type", None), ""),
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        "files": [*map(str, used)],
        "notes": notes[:1],
        "tensors": {name: _places(tensor, computed) for name, tensor in model.tensors.items()},
    }
    files = model.files | {
        "config.json": model.config,
        "tokenizer_config.json": model.tokenizer_config,
    }
    texts = {name: c if isinstance(c, str) else json.dumps(c) for name, c in files.items()}
    encoded = {name: text.encode() for name, text in texts.items()}
    return encoded | {_COMPUTED: bytes(computed)}, manifest


def _text_model(file: GgufFile, given: GgufModel) -> Translation:
    config = text_config(file)
    vocabulary = GgufVocabulary(file)
    ids = {f"{name}_token_id": vocabulary.named.get(name) for name in ("bos", "eos", "pad")}
    stated = {ours: file.get(f"general.sampling.{key}", None) for ours, key in _SAMPLING.items()}
    # Rounding takes float32's noise off a decimal.
    sampling = {key: round(value, 6) for key, value in stated.items() if value is not None}
    files = {
        "tokenizer.json": vocabulary.tokenizer(),
        "generation_config.json": sampling
        | given.sampling
        | {"eos_token_id": vocabulary.end_ids()},
        **vocabulary.templates(given.system),
        **_pooling(file),
    }
    return Translation(file, text_tensors(file, config), files, ids | config, vocabulary.settings())


def _pooling(file: GgufFile) -> Json:
    """As sentence-transformers says it. llama.cpp gives vectors of length 1, and so does this."""
    if (kind := file.own("pooling_type", _NO_POOLING)) in (_NO_POOLING, _SCORES):
        return {}
    require("pooling_type", kind, *_POOLING)
    steps = {"Transformer": "", "Pooling": "pooling", "Normalize": "normalize"}
    modules = [{"type": f"sentence_transformers.{k}", "path": path} for k, path in steps.items()]
    return {MODULES: modules, "pooling/config.json": {"pooling_mode": _POOLING[kind]}}


def _with_projector(text: Translation, path: Path) -> Translation:
    projector = GgufFile([path])
    if projector.architecture != "clip":
        raise StartupError(f"{path} is not an mmproj file")
    settings = copy.deepcopy((text.files, text.config, text.tokenizer_config))
    model = Translation(text.file, dict(text.tensors), *settings)
    with _blaming(path):
        add_projector(model, projector)
    return model


def _places(tensor: Translated, computed: bytearray) -> list[Json]:
    if isinstance(tensor, np.ndarray | np.generic):
        data = tensor.astype(np.float32).tobytes()
        tensor = FileTensor(_COMPUTED, len(computed), len(data), "F32", tensor.shape)
        computed += data
    return [vars(part) for part in (tensor if isinstance(tensor, tuple) else (tensor,))]


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # a key of the wrong kind; `tokenizers` raises the base class
        raise StartupError(f"{path} is malformed: {error!r}") from error
