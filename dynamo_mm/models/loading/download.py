"""Finds a model's files on disk, or downloads them by name: some mirrors serve no listing.

A model that is on disk is found without torch or transformers.
"""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dynamo_mm.errors import StartupError

_CONFIG, _WHOLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_MODULES = "modules.json"  # sentence-transformers' list of what follows the model
# A model has only some of these.
_SMALL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "hf_quant_config.json",
    "merges.txt",
    _MODULES,
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quant_config.json",
    "quantize_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)
_FILES_AT_ONCE = 8


def fetch_model(
    name_or_dir: str, revision: str | None = None, *, settings_only: bool = False
) -> Path:
    """The folder that holds a model, given as a folder or as a name on the Hugging Face Hub.

    An unsupported model is refused before its weights come. `settings_only` is `open_model`'s.
    """
    if folder := _local_folder(name_or_dir, revision):
        return folder
    with _explaining(name_or_dir, revision):
        folder = _cached(name_or_dir, revision)
        if folder is None:
            folder = _fetch_settings(name_or_dir, revision, settings_only)
            # Weights come last, so that an interrupted download never looks complete.
            _fetch_weights(name_or_dir, folder)
        return folder


def pin_model(
    name_or_dir: str, revision: str | None = None, *, settings_only: bool = False
) -> tuple[str, str | None]:
    """Arguments with which `fetch_model` gives every host the same files, even if a branch moves.

    It refuses what `fetch_model` would, but fetches no weights.
    """
    if folder := _local_folder(name_or_dir, revision):
        return str(folder), None
    with _explaining(name_or_dir, revision):
        folder = _cached(name_or_dir, revision)
        return name_or_dir, (folder or _fetch_settings(name_or_dir, revision, settings_only)).name


def fetch_adapter(name_or_dir: str, files: Sequence[str]) -> Path:
    """The folder that holds those of an adapter's files that exist. The first must."""
    from huggingface_hub import hf_hub_download

    if folder := _local_folder(name_or_dir, None):
        return folder
    with _explaining(name_or_dir, None):
        folder = Path(hf_hub_download(name_or_dir, files[0])).parent
        for file in files[1:]:
            _fetch_if_there(name_or_dir, folder.name, file)
        return folder


def weight_files(directory: Path) -> list[Path]:
    """The safetensors files that a checkpoint should have."""
    whole, index = directory / _WHOLE, directory / _INDEX
    if whole.exists() or not index.exists():
        return [whole]
    names = json.loads(index.read_bytes())["weight_map"].values()
    return [directory / name for name in sorted(set(names))]


def list_modules(directory: Path) -> list[tuple[str, Path]]:
    """Each sentence-transformers module's class and folder, in order."""
    path = directory / _MODULES
    try:
        entries = json.loads(path.read_bytes()) if path.exists() else []
        return [(each["type"].rpartition(".")[2], directory / each["path"]) for each in entries]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error!r}") from error


def _module_files(directory: Path) -> Iterator[Path]:
    for kind, folder in list_modules(directory):
        if kind in ("Pooling", "Dense", "LogitScore"):
            yield folder / _CONFIG
        if kind == "Dense":
            yield folder / _WHOLE


def _local_folder(name_or_dir: str, revision: str | None) -> Path | None:
    folder = Path(name_or_dir).expanduser()
    if not folder.is_dir():
        if name_or_dir.startswith(("/", ".", "~")) or folder.exists():
            raise StartupError(f"model {name_or_dir!r} is not a folder")
        return None
    if revision is not None:
        raise StartupError(f"--revision is for a model on the Hub, but {name_or_dir!r} is a folder")
    return folder.resolve()


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import is_offline_mode, try_to_load_from_cache

    config = try_to_load_from_cache(name, _CONFIG, revision=revision)
    if not (isinstance(config, str) and _is_complete(Path(config).parent)):
        return None
    # transformers alone caches an embedder without the files that say how it pools.
    architectures = json.loads(Path(config).read_bytes()).get("architectures") or ()
    may_pool = (
        any(re.search("(?<!LMHead)Model$", each) for each in architectures)
        and not is_offline_mode()
    )
    is_unknown = try_to_load_from_cache(name, _MODULES, revision=revision) is None
    return None if may_pool and is_unknown else Path(config).parent


def _is_complete(folder: Path) -> bool:
    """Another program may have cached only the part of a model that it needed."""
    config = json.loads((folder / _CONFIG).read_bytes())
    takes_media = any(key in config for key in ("vision_config", "audio_config", "num_mel_bins"))
    if takes_media and not any(folder.glob("*processor_config.json")):
        return False
    needed = [folder / "tokenizer_config.json", *weight_files(folder), *_module_files(folder)]
    return all(path.exists() for path in needed)


def _fetch_settings(name: str, revision: str | None, settings_only: bool) -> Path:
    """Returns the cache's folder, which is named after the commit that all files come from."""
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(name, _CONFIG, revision=revision)).parent

    from dynamo_mm.models.registry import open_model, read_config

    read_config(folder, settings_only=settings_only)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(partial(_fetch_if_there, name, folder.name), _SMALL_FILES))
    for path in _module_files(folder):
        if not _fetch_if_there(name, folder.name, file := path.relative_to(folder).as_posix()):
            raise StartupError(f"model {name!r} lacks {file}, which its {_MODULES} needs")
    # Towers and decoders check the rest of the settings as they are built.
    open_model(folder, random_weights=True, settings_only=settings_only)
    return folder


def _fetch_weights(name: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    if _fetch_if_there(name, folder.name, _WHOLE):
        return
    if not _fetch_if_there(name, folder.name, _INDEX):
        raise StartupError(f"model {name!r} has no weights in safetensors files")
    shards = [path.relative_to(folder).as_posix() for path in weight_files(folder)]
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(partial(hf_hub_download, name, revision=folder.name), shards))


def _fetch_if_there(name: str, commit: str, file: str) -> bool:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        hf_hub_download(name, file, revision=commit)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        # A mirror's 404 may lack the Hub's error code, and is then the cause of another error.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is None or response.status_code != 404:
            raise
        return False
    return True


@contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        at = f" at revision {revision!r}" if revision else ""
        raise StartupError(
            f"model {name!r} is not a folder and could not be downloaded{at}: {cause}"
        ) from error
