"""A file's pages: their sizes at once, and each one's pixels when they are wanted."""

import json
import math
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.media import images
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents import pdfium_program
from dynamo_mm.media.documents.blocks import Block
from dynamo_mm.media.lanes import Checkpoint
from dynamo_mm.media.signatures import is_pdf, is_tiff

Size = tuple[int, int]

PDFIUM_SECONDS = 60
_TEXT_SECONDS = 2  # a text only saves time, so it is not worth a longer wait
_POLL_SECONDS = 0.1
_POINTS_PER_INCH = 72


class Layer(NamedTuple):
    """What a page's own text gives."""

    blocks: Sequence[Block] = ()
    hard: Sequence[int] = ()  # those of the blocks that a model would read better
    doubt: str | None = "it has no text layer"  # why none of them can be trusted
    turn: int = 0  # that sets them upright, in degrees anticlockwise
    is_partial: bool = True  # whether the page may say more than they do


class Document(ABC):
    """Any thread may use it, and several at once."""

    inches: list[tuple[float, float]]  # of each page, upright

    def __init__(self, blob: Blob, max_pixels: int) -> None:
        self.blob = blob
        self._max_pixels = max_pixels

    def size(
        self, index: int, edge: int, dpi: float | None, checkpoint: Checkpoint = lambda: None
    ) -> Size:
        """In pixels. Without `dpi`, a page that has none of its own gets a long side of `edge`."""
        if dpi is None:
            return self._usual_size(index, edge)
        width, height = self._scaled(index, dpi * self._unit(index, checkpoint))
        if width * height > (limit := min(self._max_pixels, images.FULL_SIZE_PIXELS)):
            raise RequestError(
                f"Page {index + 1} would be {width} x {height} at {dpi:g} dpi, over the limit of "
                f"{limit:,} pixels."
            )
        return width, height

    @abstractmethod
    def draw(self, index: int, size: Size, checkpoint: Checkpoint) -> Image.Image: ...

    def texts(self, indexes: Sequence[int], checkpoint: Checkpoint) -> list[str]:
        """What the file says that these pages say, which may be nothing or wrong."""
        return [""] * len(indexes)

    def layers(self, indexes: Sequence[int], checkpoint: Checkpoint) -> list[Layer]:
        return [Layer()] * len(indexes)

    def trusted_texts(self, indexes: Sequence[int], checkpoint: Checkpoint) -> list[str]:
        """In reading order, and empty for a page whose text layer cannot be trusted."""
        layers = self.layers(indexes, checkpoint)
        return [
            "" if each.doubt else "\n".join(filter(None, map(_plain, each.blocks)))
            for each in layers
        ]

    def turn(self, index: int, checkpoint: Checkpoint) -> int | None:
        """The degrees anticlockwise that set a page's visible text upright, if it has any."""
        return None

    def _unit(self, index: int, checkpoint: Checkpoint) -> float:
        """How many times larger the page is than its `inches`."""
        return 1

    def _usual_size(self, index: int, edge: int) -> Size:
        return self._scaled(index, edge / max(self.inches[index]))

    def _scaled(self, index: int, dpi: float) -> Size:
        width, height = (max(1, round(side * dpi)) for side in self.inches[index])
        return width, height


def _plain(block: Block) -> str:
    return "\n".join(map(" | ".join, block.rows)) or f"{block.marker} {block.text}".strip()


def _layer(blocks: list[dict[str, Any]], **rest: Any) -> Layer:
    for each in blocks:
        each.update(box=tuple(each["box"]), rows=tuple(map(tuple, each["rows"])))
    return Layer([Block(**each) for each in blocks], **rest)


def open_document(blob: Blob, max_pixels: int, checkpoint: Checkpoint) -> Document | None:
    """None for a file of any other kind."""
    if is_pdf(blob):
        return _Pdf(blob, max_pixels, checkpoint)
    return _Tiff(blob, max_pixels) if is_tiff(blob) else None


class _Tiff(Document):
    def __init__(self, blob: Blob, max_pixels: int) -> None:
        super().__init__(blob, max_pixels)
        self._pages = images.survey_pages(blob, max_pixels)
        self.inches = [(page.size[0] / page.dpi, page.size[1] / page.dpi) for page in self._pages]

    def draw(self, index: int, size: Size, checkpoint: Checkpoint) -> Image.Image:
        try:
            image = images.decode_page(self.blob, self._pages[index].frame, self._max_pixels)
        except RequestError as error:
            raise RequestError(f"Page {index + 1}: {error}", error.status) from error
        return image if image.size == size else image.resize(size, Image.Resampling.LANCZOS)

    def _usual_size(self, index: int, edge: int) -> Size:
        return self._pages[index].size


class _Pdf(Document):
    _units: list[float] | None = None  # read only for a dpi, since that takes another parser

    def __init__(self, blob: Blob, max_pixels: int, checkpoint: Checkpoint) -> None:
        super().__init__(blob, max_pixels)
        sizes = json.loads(self._run("The PDF", checkpoint, "measure", images.MAX_PAGES))
        self.inches = [
            (width / _POINTS_PER_INCH, height / _POINTS_PER_INCH) for width, height in sizes
        ]
        for number, sides in enumerate(self.inches, 1):
            if not all(0 < side < math.inf for side in sides):
                raise RequestError(f"Page {number} of the PDF has no size.")

    def draw(self, index: int, size: Size, checkpoint: Checkpoint) -> Image.Image:
        pixels = self._run(f"Page {index + 1} of the PDF", checkpoint, "draw", index, *size)
        return Image.frombytes("RGB", size, pixels)

    def texts(self, indexes: Sequence[int], checkpoint: Checkpoint) -> list[str]:
        try:
            return json.loads(self._run("The PDF", checkpoint, "read", *indexes))
        except RequestError:
            return super().texts(indexes, checkpoint)

    def layers(self, indexes: Sequence[int], checkpoint: Checkpoint) -> list[Layer]:
        try:
            pages = json.loads(self._run("it", checkpoint, "lay", *indexes))
        except (RequestError, RuntimeError) as error:  # a model can still read its picture
            if not indexes[1:]:
                return [Layer(doubt=str(error).rstrip("."))]
            checkpoint()
            return [layer for index in indexes for layer in self.layers([index], checkpoint)]
        return [_layer(**page) for page in pages]

    def turn(self, index: int, checkpoint: Checkpoint) -> int | None:
        return json.loads(self._run(f"Page {index + 1} of the PDF", checkpoint, "turn", index))

    def _unit(self, index: int, checkpoint: Checkpoint) -> float:
        units = self._units = self._units or json.loads(self._run("The PDF", checkpoint, "units"))
        return units[index]

    def _run(self, subject: str, checkpoint: Checkpoint, verb: str, *job: int) -> bytes:
        seconds = _TEXT_SECONDS if verb == "read" else PDFIUM_SECONDS
        # The process's own limit is a backstop, so it comes later.
        numbers = map(str, (2 * math.ceil(seconds), *job))
        command = [sys.executable, "-P", pdfium_program.__file__, verb, *numbers]
        deadline, output = time.monotonic() + seconds, None
        with (
            self.blob.as_file() as file,
            # Its own session keeps a terminal's interrupt from looking like a crash.
            subprocess.Popen(
                command, stdin=file, stdout=subprocess.PIPE, start_new_session=True
            ) as process,
        ):
            try:
                while output is None and time.monotonic() < deadline:
                    checkpoint()
                    with suppress(subprocess.TimeoutExpired):
                        output, _ = process.communicate(timeout=_POLL_SECONDS)
            finally:
                process.kill()
        if output is None:
            raise RequestError(f"{subject} could not be read within {seconds} seconds.")
        if process.returncode == pdfium_program.REFUSED:
            raise RequestError(f"{subject} {output.decode()}.")
        if process.returncode < 0:
            limit = f"{pdfium_program.MEMORY_BYTES >> 30} GiB"
            raise RequestError(f"{subject} is damaged, or takes over {limit} to read.")
        if process.returncode:
            raise RuntimeError(f"the PDF reader ended with status {process.returncode}")
        return output
