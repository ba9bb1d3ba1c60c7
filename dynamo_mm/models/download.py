"""Finds a model's files on disk, or downloads them by name: some mirrors serve no listing.

A model that is on disk is found without torch or transformers.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dynamo_mm.errors import StartupError
from dynamo_mm.models.loading import snapshots
from dynamo_mm.models.loading.files import CONFIG, INDEX, MODULES, WHOLE, module_files, weight_files
from dynamo_mm.models.sources import ollama
from dynamo_mm.models.sources.folder import derived_folder
from dynamo_mm.models.sources.hub import HubGguf
from dynamo_mm.models.sources.local_files import NO_MMPROJ, GgufModel, existing_file, find_beside

_FILES_AT_ONCE = 8


def fetch_model(
    name_or_dir: str,
    revision: str | None = None,
    mmproj: str | None = None,
    *,
    settings_only: bool = False,
    bar: Any = None,
) -> Path:
    """The folder that holds a model, or that stands for one in GGUF.

    An unsupported checkpoint is refused before its weights come. `settings_only` is `open_model`'s.
    `bar` is a class like tqdm, for the weights.
    """
    if is_gguf(name_or_dir, mmproj):
        return derived_folder(_find_gguf(name_or_dir, revision, mmproj, bar))
    if folder := _local_folder(name_or_dir, revision):
        return folder
    with explaining(name_or_dir, revision):
        folder = _with_settings(name_or_dir, revision, settings_only)
        if _missing(folder, weight_files(folder)):
            _fetch_weights(name_or_dir, folder, bar)
        return folder


def pin_model(
    name_or_dir: str, revision: str | None = None, *, settings_only: bool = False
) -> tuple[str, str | None]:
    """Arguments with which `fetch_model` gives every host the same files, even if a branch moves.

    It refuses the checkpoints that `fetch_model` would, but fetches no weights.
    """
    if is_gguf(name_or_dir):
        if remote := _on_hub(name_or_dir):
            with explaining(name_or_dir, revision):
                return name_or_dir, remote.commit(revision)
        in_ollama = name_or_dir.startswith(ollama.PREFIX)
        return name_or_dir if in_ollama else str(existing_file(name_or_dir)), revision
    if folder := _local_folder(name_or_dir, revision):
        return str(folder), None
    with explaining(name_or_dir, revision):
        return name_or_dir, _with_settings(name_or_dir, revision, settings_only).name


def is_gguf(name: str, mmproj: str | None = None) -> bool:
    path = Path(name).expanduser()
    is_named = name.startswith(ollama.PREFIX) or name.lower().endswith(".gguf") or _on_hub(name)
    found = path.is_file() or (bool(is_named) and not path.is_dir())
    if mmproj and not found:
        raise StartupError(f"--mmproj is for a model in GGUF, which {name!r} is not")
    return found


def fetch_adapter(name_or_dir: str, files: Sequence[str]) -> Path:
    """The folder that holds those of an adapter's files that exist. The first must."""
    from huggingface_hub import hf_hub_download

    if folder := _local_folder(name_or_dir, None):
        return folder
    with explaining(name_or_dir, None):
        folder = Path(hf_hub_download(name_or_dir, files[0])).parent
        _fetch_those_there(name_or_dir, folder, files[1:])
        return folder


def _on_hub(name: str) -> HubGguf | None:
    return None if Path(name).exists() else HubGguf.parse(name)


def _find_gguf(name: str, revision: str | None, mmproj: str | None, bar: Any) -> GgufModel:
    if remote := _on_hub(name):
        with explaining(name, revision):
            model = find_beside(str(remote.fetch(revision, with_projector=not mmproj, bar=bar)))
    elif revision is not None:
        raise StartupError(f"--revision is for a model on the Hub, but {name!r} is not there")
    elif name.startswith(ollama.PREFIX):
        model = ollama.find_in_ollama(name.removeprefix(ollama.PREFIX))
    else:
        model = find_beside(name)
    if not mmproj:
        return model
    named = () if mmproj == NO_MMPROJ else (existing_file(mmproj),)
    return replace(model, projectors=named, needs_projector=True)


def _local_folder(name_or_dir: str, revision: str | None) -> Path | None:
    folder = Path(name_or_dir).expanduser()
    if not folder.is_dir():
        if name_or_dir.startswith(("/", ".", "~")) or folder.exists():
            raise StartupError(f"model {name_or_dir!r} is not a folder")
        return None
    if revision is not None:
        raise StartupError(f"--revision is for a model on the Hub, but {name_or_dir!r} is a folder")
    return folder.resolve()


def _with_settings(name: str, revision: str | None, settings_only: bool) -> Path:
    """Returns the cache's folder, which is named after the commit that all files come from."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if isinstance(config := try_to_load_from_cache(name, CONFIG, revision=revision), str):
        folder = Path(config).parent
        parts = _missing(folder, [*module_files(folder), *weight_files(folder)])
        if not (parts or snapshots.unsettled(folder)):
            return folder
        try:  # once, where a download would try again for minutes
            get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=folder.name))
            # Weights that are here are kept, though their branch may have moved.
            revision = revision if _missing(folder, weight_files(folder)) else folder.name
        except Exception as error:
            if not _is_not_found(error):  # a mirror may have only the latest commit
                _require_whole(name, folder, error)
                return folder
    return _fetch_settings(name, revision, settings_only)


def files_in_doubt(snapshot: Path) -> list[str]:
    """Those that a folder of the Hub's cache may lack, and that could change its answers."""
    from dynamo_mm.models.registry import read_config

    family = read_config(snapshot, settings_only=True)[1]
    parts = _missing(snapshot, [*module_files(snapshot), *weight_files(snapshot)])
    return parts + snapshots.deciding(
        snapshot, is_decoder=not family.pooling, takes_media=bool(family.modalities)
    )


def _require_whole(name: str, folder: Path, error: Exception) -> None:
    if lacking := files_in_doubt(folder):
        raise StartupError(
            f"model {name!r} may be only partly in the cache, and the rest could not be downloaded "
            f"({_cause(error)}). Without {', '.join(lacking)}, if it has those, its answers could "
            f"be wrong. Start it once online, or, if the copy is whole, give its folder: {folder}"
        ) from error


def _fetch_settings(name: str, revision: str | None, settings_only: bool) -> Path:
    from huggingface_hub import hf_hub_download

    from dynamo_mm.models.registry import open_model, read_config

    folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
    read_config(folder, settings_only=settings_only)
    asked = _fetch_those_there(name, folder, snapshots.unsettled(folder))
    # Those may name further files.
    named = [file for file in snapshots.unsettled(folder) if file not in asked]
    _fetch_those_there(name, folder, named + _missing(folder, module_files(folder)))
    if lacking := _missing(folder, module_files(folder)):
        raise StartupError(f"model {name!r} lacks {lacking[0]}, which its {MODULES} needs")
    # Towers and decoders check the rest of the settings as they are built.
    open_model(folder, random_weights=True, settings_only=settings_only)
    return folder


def _fetch_weights(name: str, folder: Path, bar: Any) -> None:
    if not (_fetch_if_there(name, folder, WHOLE, bar) or _fetch_if_there(name, folder, INDEX)):
        raise StartupError(
            f"model {name!r} has no weights in safetensors files; "
            f"for a GGUF file, name its type, as in {name}:Q4_K_M"
        )
    _fetch_those_there(name, folder, _missing(folder, weight_files(folder)), bar)
    if lacking := _missing(folder, weight_files(folder)):
        raise StartupError(f"model {name!r} lacks {lacking[0]}, which its {INDEX} needs")


def _missing(folder: Path, paths: Iterable[Path]) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in paths if not path.exists()]


def _fetch_those_there(
    name: str, folder: Path, files: Sequence[str], bar: Any = None
) -> dict[str, bool]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        found = pool.map(partial(_fetch_if_there, name, folder, bar=bar), files)
        return dict(zip(files, found, strict=True))


def _fetch_if_there(name: str, folder: Path, file: str, bar: Any = None) -> bool:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file, revision=folder.name, tqdm_class=bar)
    except Exception as error:
        if not _is_not_found(error):
            raise OSError(f"{file}: {_cause(error)}") from error
        snapshots.note_absence(folder, file)
        return False
    return True


def _is_not_found(error: Exception) -> bool:
    return _status(error) == 404


def _status(error: Exception) -> int | None:
    # A mirror's answer may lack the Hub's error code, and is then the cause of another error.
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return None if response is None else response.status_code


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def explaining(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        at = f" at revision {revision!r}" if revision else ""
        cause = _cause(error)
        # The Hub hides whether a name exists. A plain OSError is ours, about a later file.
        if type(error) is not OSError and (status := _status(error)) in (401, 403, 404):
            cause = (
                f"the Hub answered {status}. Check the spelling, and that it holds a model. If it "
                "is private or gated, set HF_TOKEN to a token that may read it"
            )
        raise StartupError(
            f"model {name!r} is not a folder and could not be downloaded{at}: {cause}"
        ) from error
