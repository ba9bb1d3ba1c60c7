"""Finds the models on this machine, with neither torch nor the network."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dynamo_mm.errors import StartupError
from dynamo_mm.models.loading.files import CONFIG, weight_files
from dynamo_mm.models.sources import hub, ollama


class LocalModel(NamedTuple):
    name: str
    source: str  # for `fetch_model`, which then has nothing to download
    version: object  # changes with its files
    commit: str | None = None  # of a snapshot, whose small files may be only partly here


def plain_name(name: str) -> str:
    """Without what Ollama's clients add to a name."""
    return name.removeprefix("ollama:").removeprefix("hf.co/").removesuffix(":latest")


def find_local_models() -> list[LocalModel]:
    """Their weights are whole, but they may be of kinds that we cannot serve."""
    found = [
        *_snapshots(),
        *(
            LocalModel(name, str(file), file.parent.stat().st_mtime_ns)
            for name, file, _ in hub.list_models()
        ),
        *(
            LocalModel(each.name.removesuffix(":latest"), f"ollama:{each.name}", each.digest)
            for each in ollama.list_models()
        ),
    ]
    return sorted({plain_name(each.name): each for each in reversed(found)}.values(), key=_by_name)


def meant_by(name: str, models: Sequence[LocalModel]) -> LocalModel | None:
    """Ollama's names have no case, and a repository's name alone means its usual file."""
    wanted = plain_name(name).casefold()
    by_name = {plain_name(each.name).casefold(): each for each in models}
    tagged = [each for each in by_name if "/" in wanted and each.startswith(f"{wanted}:")]
    return next(filter(None, map(by_name.get, (wanted, f"{wanted}:q4_k_m", *tagged))), None)


def _by_name(model: LocalModel) -> str:
    return model.name.casefold()


def _snapshots() -> Iterator[LocalModel]:
    """The library's own scan reads every file's link, and drops a model for one that is broken."""
    from huggingface_hub.constants import HF_HUB_CACHE

    for repository in Path(HF_HUB_CACHE).glob("models--*"):
        with suppress(OSError, ValueError, LookupError, StartupError):
            whole = [
                config.parent
                for config in repository.glob(f"snapshots/*/{CONFIG}")
                if all(file.exists() for file in weight_files(config.parent))
            ]
            main = repository / "refs" / "main"
            commit = main.read_text().strip() if main.exists() else ""
            folder = max(whole, key=lambda each: (each.name == commit, each.stat().st_mtime))
            name = repository.name.removeprefix("models--").replace("--", "/")
            yield LocalModel(name, str(folder), folder.stat().st_mtime_ns, folder.name)


def hub_name(name: str) -> str:
    """Raises `StartupError` unless it names a model on the Hub, and not a path."""
    plain = plain_name(name)
    if (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", plain, re.ASCII)
        and not Path(plain).exists()
    ):
        return plain
    if re.fullmatch(r"\w[\w.-]*(:[\w.-]+)?", plain, re.ASCII):
        raise StartupError(
            f"Ollama's own registry is not supported. Run `ollama pull {plain}`, and the model is "
            "served from Ollama's folder; or name one on Hugging Face, as in owner/repo:Q4_K_M."
        )
    raise StartupError(f"{name[:80]!r} is no name on Hugging Face, as in owner/repo:Q4_K_M.")
