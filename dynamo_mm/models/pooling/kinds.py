"""Refuses retrieval models that do not give one dense vector, however their files say so."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json, read_json, require
from dynamo_mm.models.loading import files

_LATE = "a late-interaction model (ColBERT, ColPali), which gives a vector for each token"
_SPARSE = "a sparse encoder (SPLADE), which gives a weight for each word"
_BY_TYPE = {"ColBERT": _LATE, "MultiVectorEncoder": _LATE, "SparseEncoder": _SPARSE}
_MODULES = ("Transformer", "CLIPModel", "Pooling", "Dense", "Normalize", "LogitScore", "Dropout")
_ORDER = r"(Transformer|CLIPModel)( Pooling| LogitScore)?( Dense)*( Normalize)?"
_TOKEN_PROJECTIONS = ("linear", "colbert_linear", "custom_text_proj", "embedding_proj_layer")
# Left from pre-training.
_IDLE_HEADS = ("cls", "lm_head", "mtp", "pooler")
_MOST_TENSORS_IN_A_HEAD = 8


def check_architecture(config: Json) -> None:
    for name in config.get("architectures") or ():
        if re.search("ColBERT|^Col[A-Z]|ForRetrieval$", name):
            raise _refusal(_LATE, f"its architecture is {name}")


def check_modules(directory: Path, *, pools_itself: bool) -> None:
    """`pools_itself` is for a model that needs no Pooling module: a dual encoder or a scorer."""
    modules = files.list_modules(directory)
    kind = read_json(directory / "config_sentence_transformers.json").get("model_type")
    if kind in _BY_TYPE:
        raise _refusal(_BY_TYPE[kind], f"its model_type is {kind}")
    require("kind", kind or "SentenceTransformer", "SentenceTransformer", "CrossEncoder")
    for module in modules:
        if re.search("^pylate|^MultiVector|Splade|Sparse|MLM", module.kind):
            what = _LATE if module.kind.startswith(("pylate", "Multi")) else _SPARSE
            raise _refusal(what, f"it has the module {module.kind}")
        require("sentence-transformers module", module.kind, *_MODULES)
    for path in files.module_files(directory):
        if not path.exists():
            raise StartupError(f"{path} is missing, which the model's {files.MODULES} needs")
    if not modules:
        return
    order = " ".join(module.kind for module in modules if module.kind != "Dropout")
    if not (pools_itself or "Pooling" in order):
        raise _refusal("a model that gives a vector for each token", "it has no Pooling module")
    if not re.fullmatch(_ORDER, order):
        raise StartupError(f"modules in this order are not supported: {order}")
    if modules[0].folder != directory:
        raise StartupError(f"a model in a subfolder is not supported: {modules[0].folder}")
    own = files.read_transformer_settings(directory)
    for name in ("query_length", "document_length", "query_expansion"):
        require(name, own.get(name), None)


def check_heads(
    shapes: Mapping[str, tuple[int, ...]], read: Collection[str], *, guesses_pooling: bool
) -> None:
    """Refuses a head in the weights that no answer would pass through.

    A model that generates or says how it pools may have others, left from its training.
    """
    parts = defaultdict(list)
    for name, shape in shapes.items():
        parts[name.partition(".")[0]].append(len(shape))
    for head in sorted(parts.keys() - {name.partition(".")[0] for name in read} - {*_IDLE_HEADS}):
        if head in _TOKEN_PROJECTIONS:
            raise _refusal(_LATE, f"its weights have the projection {head!r}")
        if guesses_pooling and 2 in parts[head] and len(parts[head]) <= _MOST_TENSORS_IN_A_HEAD:
            raise StartupError(
                f"the head {head!r} in this model's weights is not supported: "
                f"it has no {files.MODULES} that says how to use it"
            )


def _refusal(what: str, sign: str) -> StartupError:
    return StartupError(f"{what}, is not supported: {sign}")
