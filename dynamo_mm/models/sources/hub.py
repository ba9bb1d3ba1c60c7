"""Chooses and downloads the GGUF files that `owner/repo:TAG` stands for."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from dynamo_mm.errors import StartupError
from dynamo_mm.models.loading import snapshots
from dynamo_mm.models.sources.local_files import PART, is_projector, part_names

_NAME = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+)(?::([\w./-]+))?")
_TYPE = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*)(?=\.gguf$)", re.IGNORECASE)
_LATEST, _PROJECTOR = "latest", "mmproj"


class HubGguf(NamedTuple):
    repo: str
    tag: str  # a type, or a file's whole name

    @classmethod
    def parse(cls, name: str) -> "HubGguf | None":
        found = _NAME.fullmatch(name)
        if found and (found[2] or found[1].lower().endswith(("-gguf", "_gguf"))):
            return cls(found[1], found[2] or _LATEST)
        return None

    def commit(self, revision: str | None) -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if self._cached(revision) and (snapshot := _snapshot(self.repo, revision)):
            return snapshot.name
        url = hf_hub_url(self.repo, self._choose_from(self._listing(revision)), revision=revision)
        return get_hf_file_metadata(url).commit_hash or revision or "main"

    def fetch(self, revision: str | None, *, with_projector: bool, bar: Any = None) -> Path:
        """The first part. `bar` is a class like tqdm."""
        from huggingface_hub import hf_hub_download

        cached, snapshot = self._cached(revision), _snapshot(self.repo, revision)
        if cached and snapshot:
            is_known = any(map(is_projector, _files(snapshot))) or not with_projector
            if is_known or snapshots.is_absent(snapshot, _PROJECTOR):
                return cached
        try:
            listed = self._listing(revision)
        except Exception:
            if cached:  # another program fetched it, and only its mmproj is in doubt
                return cached
            raise
        first = self._choose_from(listed)
        projectors = _projectors(listed, first)
        # The mmproj comes first, so that a download that broke off never looks whole.
        for name in projectors[:with_projector] + part_names(first):
            path = Path(hf_hub_download(self.repo, name, revision=revision, tqdm_class=bar))
            snapshot = path.parents[name.count("/")]
            revision = snapshot.name  # though its branch may move meanwhile
        assert snapshot
        if not projectors and listed != part_names(self.tag):
            snapshots.note_absence(snapshot, _PROJECTOR)
        return snapshot / first

    def _cached(self, revision: str | None) -> Path | None:
        snapshot = _snapshot(self.repo, revision)
        name = snapshot and self._choose(_files(snapshot))
        return snapshot / name if snapshot and name else None

    def _listing(self, revision: str | None) -> list[str]:
        from huggingface_hub import HfApi

        try:
            return HfApi().list_repo_files(self.repo, revision=revision)
        except Exception:
            if not _is_gguf(self.tag):
                raise
            return part_names(self.tag)  # some mirrors serve no listing

    def _choose_from(self, listed: list[str]) -> str:
        if not (name := self._choose(listed)):
            tags = ", ".join(_tags(listed)) or "none"
            raise StartupError(f"{self.repo} has no GGUF file for {self.tag!r}; it has {tags}")
        return name

    def _choose(self, files: Collection[str]) -> str | None:
        models = _models(files)
        for tag in ("Q4_K_M", "Q4_0", "") if self.tag == _LATEST else (self.tag,):
            exact = (f for f in models if tag.lower() in (_tag(f).lower(), f.lower()))
            pattern = rf"(?<![a-z0-9]){re.escape(tag)}[.-]" if tag else ""
            partly = (f for f in models if re.search(pattern, f, re.IGNORECASE))
            if found := next(exact, None) or next(partly, None):
                return found
        return None


def list_models() -> list[tuple[str, Path, int]]:
    """The name, first part and bytes of each whole one in the Hub's cache."""
    from huggingface_hub import constants

    found = []
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/")
        if snapshot := _snapshot(repo, None):
            for tag, name in _tags(_files(snapshot)).items():
                size = sum((snapshot / part).stat().st_size for part in part_names(name))
                found.append((f"{repo}:{tag}", snapshot / name, size))
    return found


def _snapshot(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    branch = folder / "refs" / (revision or "main")
    commit = branch.read_text().strip() if branch.is_file() else revision
    return folder / "snapshots" / commit if commit else None


def _files(snapshot: Path) -> list[str]:
    paths = sorted(filter(Path.is_file, snapshot.rglob("*.gguf")))
    return [path.relative_to(snapshot).as_posix() for path in paths]


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _projectors(files: Collection[str], model: str) -> list[str]:
    """The nearest folder's first, and there the smallest that is not rounded to integers."""
    folders = Path(model).parents[:2]
    near = (f for f in files if _is_gguf(f) and is_projector(f) and Path(f).parent in folders)
    return sorted(near, key=lambda f: (-f.count("/"), "16" not in _tag(f), "B" in _tag(f), f))


def _models(files: Collection[str]) -> list[str]:
    """The first part of each that is whole."""
    others = re.compile(r"mmproj|imatrix[^/-]*$|(^|/)mtp-", re.IGNORECASE)
    firsts = dict.fromkeys(part_names(f)[0] for f in files if _is_gguf(f) and not others.search(f))
    return [name for name in firsts if all(part in files for part in part_names(name))]


def _tag(name: str) -> str:
    found = _TYPE.search(PART.sub("", name))
    return found[0] if found else name


def _tags(files: Collection[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in _models(files):
        found[name if _tag(name) in found else _tag(name)] = name
    return found
