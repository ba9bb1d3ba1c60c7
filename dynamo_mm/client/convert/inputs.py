"""The files to convert, their pages, and where each one's Markdown goes."""

import io
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image

from dynamo_mm.client.batch.folder import find_files, report_skipped
from dynamo_mm.config.extras import require_extra
from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media import images
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.files import Document, open_document
from dynamo_mm.media.lanes import Checkpoint
from dynamo_mm.media.page_choice import PageChoice

_MAX_PIXELS = MediaPolicy().max_image_pixels


@dataclass
class Input:
    path: Path
    output: Path
    pages: list[int] = field(default_factory=lambda: [0])  # indexes
    fault: str | None = None  # why it has none


def find_inputs(
    sources: Sequence[Path], output: Path, choice: PageChoice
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
    elif not output.is_dir() and (output.exists() or output.suffix.lower() == ".md"):
        raise StartupError(f"the output for these inputs must be a folder, which {output} is not")
    else:
        inputs, others = _named(sources, output)
        own = {each.output.resolve() for each in inputs}
        skipped = [path for path in others if path.resolve() not in own]
        report_skipped(skipped, "a PDF or an image")
    if not inputs:
        raise StartupError(f"there is no PDF or image in {', '.join(map(str, sources))}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_count_pages, choice), inputs))
    return inputs, skipped


def goes_to_file(sources: Sequence[Path], output: Path) -> bool:
    is_one = len(sources) == 1 and sources[0].is_file()
    return is_one and bool(output.suffix) and not output.is_dir()


def open_input(path: Path, checkpoint: Checkpoint = lambda: None) -> Document | Blob:
    """A blob is a picture."""
    require_extra("convert", "converting pages")
    try:
        blob = Blob(path.open("rb"), path.stat().st_size, b"")
    except OSError as error:
        raise RequestError(f"The file cannot be read: {error.strerror}.") from None
    if not blob.size:
        raise RequestError("The file is empty.")
    if document := open_document(blob, _MAX_PIXELS, checkpoint):
        return document
    images.count_pixels(blob, _MAX_PIXELS)  # refuses any other kind of file
    return blob


def page_of(
    opened: Document | Blob, index: int, edge: int, dpi: float | None, checkpoint: Checkpoint
) -> tuple[bytes, str] | None:
    """Its picture, upright, and its text layer if it has one. None for a blank page."""
    from dynamo_mm.client.convert.marks import find_marks

    if isinstance(opened, Blob):
        picture = images.decode_page(opened, 0, _MAX_PIXELS)
    else:
        picture = opened.draw(index, opened.size(index, edge, dpi, checkpoint), checkpoint)
    is_blank, turn = find_marks(picture)
    if isinstance(opened, Blob):
        return None if is_blank else (_png(picture, turn) if turn else opened.open().read(), "")
    layer = opened.texts([index], checkpoint)[0] if picture.getcolors(1) is None else ""
    if layer and (is_blank or turn is None):
        turn = opened.turn(index, checkpoint)
        is_blank &= turn is None
    if is_blank:
        return None
    return _png(picture, turn or 0), layer


def _png(picture: Image.Image, turn: int) -> bytes:
    file = io.BytesIO()
    picture.rotate(turn, expand=True).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _named(sources: Sequence[Path], output: Path) -> tuple[list[Input], list[Path]]:
    names: dict[Path, Path] = {}
    skipped = []
    for source in sources:
        if source.is_file():
            names[source] = Path(source.name)
        else:
            base = Path(source.resolve().name if sources[1:] else "")
            paths, others = find_files(source, ["image"])
            skipped += others
            names |= {path: base / path.relative_to(source) for path in paths}
    # Not every file system tells capitals apart.
    stems = Counter(str(name.with_suffix("")).casefold() for name in names.values())
    inputs: dict[str, Input] = {}
    for path, name in names.items():
        stem = name.with_suffix("")
        each = Input(path, output / f"{stem if stems[str(stem).casefold()] == 1 else name}.md")
        if (other := inputs.setdefault(str(each.output).casefold(), each)) is not each:
            raise StartupError(f"{other.path} and {path} would both be written to {each.output}")
    return list(inputs.values()), [path for path in skipped if path not in names]


def _count_pages(choice: PageChoice, each: Input) -> None:
    try:
        opened = open_input(each.path)
        each.pages = choice.indexes(1 if isinstance(opened, Blob) else len(opened.inches))
    except RequestError as error:
        each.fault = str(error)
