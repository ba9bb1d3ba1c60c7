"""The files to convert, and where each one's result goes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dynamo_mm.client.batch.folder import find_files, report_skipped
from dynamo_mm.client.convert.outputs import FIGURES, SUFFIXES
from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.office import OFFICE_SUFFIXES
from dynamo_mm.media.lanes import Checkpoint
from dynamo_mm.serving.documents.conversion import Opened, open_file

MAX_PIXELS = MediaPolicy().max_image_pixels


class Input(NamedTuple):
    path: Path
    output: Path


def find_inputs(
    sources: Sequence[Path], output: Path, suffix: str
) -> tuple[list[Input], list[Path]]:
    """With what the folders hold besides.

    One file may go to a file. Otherwise `output` is a folder, laid out as the sources are.
    """
    skipped: list[Path] = []
    for source in sources:
        if not (source.is_file() or source.is_dir()):
            raise StartupError(f"{source} is not a file or a folder")
    if goes_to_file(sources, output):
        inputs = [Input(sources[0], output)]
        if output.exists() and (not output.is_file() or output.samefile(sources[0])):
            raise StartupError(f"the output must be a regular file, and not the input: {output}")
    elif not output.is_dir() and (output.exists() or output.suffix.lower() in SUFFIXES.values()):
        raise StartupError(f"the output for these inputs must be a folder, which {output} is not")
    else:
        inputs, others = _named(sources, output, suffix)
        own = {each.output.resolve() for each in inputs}
        skipped = [path for path in others if path.resolve() not in own]
        report_skipped(skipped, "a document or an image")
    if not inputs:
        raise StartupError(f"there is no document or image in {', '.join(map(str, sources))}")
    return inputs, skipped


def goes_to_file(sources: Sequence[Path], output: Path) -> bool:
    is_one = len(sources) == 1 and sources[0].is_file()
    return is_one and bool(output.suffix) and not output.is_dir()


def open_input(path: Path, checkpoint: Checkpoint = lambda: None) -> Opened:
    try:
        blob = Blob(path.open("rb"), path.stat().st_size, b"")
    except OSError as error:
        raise RequestError(f"The file cannot be read: {error.strerror}.") from None
    if not blob.size:
        raise RequestError("The file is empty.")
    return open_file(blob, MAX_PIXELS, checkpoint)


def _named(sources: Sequence[Path], output: Path, suffix: str) -> tuple[list[Input], list[Path]]:
    names: dict[Path, Path] = {}
    skipped = []
    for source in sources:
        if source.is_file():
            names[source] = Path(source.name)
        else:
            base = Path(source.resolve().name if sources[1:] else "")
            paths, others = find_files(source, ["image"])
            skipped += others
            paths += [path for path in others if _is_office(path) and path.is_file()]
            # An earlier run's figures may lie among the inputs.
            paths = [
                path for path in paths if path.parent.suffix != FIGURES or path.parent == source
            ]
            names |= {path: base / path.relative_to(source) for path in sorted(paths)}
    # Not every file system tells capitals apart.
    stem_of = {path: str(name.with_suffix("")).casefold() for path, name in names.items()}
    stems = Counter(stem_of.values())
    # A PDF is often saved beside the Word file that it was made from, and gets the plain name.
    paged_stems = Counter(stem for path, stem in stem_of.items() if not _is_office(path))
    inputs: dict[str, Input] = {}
    for path, name in names.items():
        is_alone = (stems if _is_office(path) else paged_stems)[stem_of[path]] == 1
        each = Input(path, output / f"{name.with_suffix('') if is_alone else name}{suffix}")
        if (other := inputs.setdefault(str(each.output).casefold(), each)) is not each:
            raise StartupError(f"{other.path} and {path} would both be written to {each.output}")
    return list(inputs.values()), [path for path in skipped if path not in names]


def _is_office(path: Path) -> bool:
    """Office keeps a lock file beside each open one."""
    return path.suffix[1:].lower() in OFFICE_SUFFIXES and not path.name.startswith("~$")
