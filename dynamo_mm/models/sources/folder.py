"""The folder that stands for a GGUF model: its settings, and where its tensors lie.

It is made once, in the user's cache, so no later start or worker parses the vocabulary.
"""

import hashlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json, cache_folder, read_json
from dynamo_mm.models.loading.files import weight_files
from dynamo_mm.models.sources.local_files import GgufModel

MANIFEST, _CHECKSUMS = "gguf.json", "checksums.json"
_LONGEST_WAIT_S = 300


def derived_folder(model: GgufModel) -> Path:
    try:
        stamps = stamps_of((*model.parts, *model.projectors))
        # With this code itself, since another release may translate the same files otherwise.
        code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        folder = cache_folder() / "gguf" / _name(repr((model, stamps)).encode(), *code)
        if not _is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock", _LONGEST_WAIT_S):
                if not _is_whole(folder):
                    _make(model, folder, stamps)
    except OSError as error:
        raise StartupError(
            f"cannot keep the settings of {model.parts[0]} in {cache_folder()}, "
            f"which DYNAMO_MM_CACHE moves: {error}"
        ) from error
    return folder


def is_derived(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> Json:
    """Empty for any other folder."""
    return read_json(folder / MANIFEST)


def files_of_weights(folder: Path) -> list[Path]:
    """Of any model's folder."""
    return list(map(Path, read_manifest(folder).get("files", ()))) or weight_files(folder)


def stamps_of(paths: Iterable[Path]) -> dict[str, list[int]]:
    """Hashing gigabytes would take longer than the rest of a start.

    Fine-tunes have one size, and archives and image builders set the time of modification. No
    program can set the time of change.
    """
    states = {str(path): path.stat() for path in paths}
    return {path: [s.st_size, s.st_mtime_ns, s.st_ino, s.st_ctime_ns] for path, s in states.items()}


def _name(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:32]


def _checksums(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _CHECKSUMS)
    return {str(path.relative_to(folder)): zlib.crc32(path.read_bytes()) for path in files}


def _is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder)
    return False


def _make(model: GgufModel, folder: Path, stamps: dict[str, list[int]]) -> None:
    from dynamo_mm.models.sources.contents import translate  # it imports numpy

    files, manifest = translate(model)
    manifest["files"] = {path: stamps[path] for path in manifest["files"]}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        made = Path(scratch) / folder.name
        for name, content in (files | {MANIFEST: json.dumps(manifest).encode()}).items():
            (made / name).parent.mkdir(parents=True, exist_ok=True)
            (made / name).write_bytes(content)
        (made / _CHECKSUMS).write_text(json.dumps(_checksums(made)))
        shutil.rmtree(folder, ignore_errors=True)
        made.rename(folder)
