"""Word, PowerPoint, Excel, OpenDocument, RTF, EPUB and HTML: files that need no model."""

import base64
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.blocks import Block
from dynamo_mm.media.documents.pdfium_program import MEMORY_BYTES, REFUSED

OFFICE_SUFFIXES = frozenset(
    {"doc", "docm", "docx", "odt", "rtf"}
    | {"odp", "pps", "ppsx", "ppt", "pptm", "pptx"}
    | {"ods", "xls", "xlsb", "xlsm", "xlsx"}
    | {"epub", "htm", "html", "xhtml"}
)
_SECONDS = 60


@dataclass(frozen=True)
class OfficeFile:
    pages: list[list[Block]]  # slides, sheets or chapters, or else one for the whole file


def read_office(blob: Blob) -> OfficeFile:
    """Slow. Raises `RequestError`."""
    # The process's own limit is a backstop, so it comes later.
    command = [sys.executable, "-P", "-m", f"{__name__}_program", str(2 * _SECONDS)]
    try:
        with blob.as_file() as file:
            done = subprocess.run(
                command,
                stdin=file,
                capture_output=True,
                timeout=_SECONDS,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # or a terminal's interrupt would look like a crash
            )
    except subprocess.TimeoutExpired:
        raise RequestError(f"The file could not be read within {_SECONDS} seconds.") from None
    if done.returncode == REFUSED:
        raise RequestError(f"The file {done.stdout.decode()}.")
    if done.returncode < 0:
        raise RequestError(f"The file is damaged, or takes over {MEMORY_BYTES >> 30} GiB to read.")
    if done.returncode:
        raise RuntimeError(f"the Office reader failed: {done.stderr[-500:]!r}")
    encoded, pages = json.loads(done.stdout)
    pictures = dict(enumerate(map(_decoded, encoded)))

    def block(page: int, fields: dict[str, Any]) -> Block:
        rows, image = tuple(map(tuple, fields.get("rows", ()))), fields.get("image", -1)
        fields |= {"rows": rows, "image": pictures.get(image, b"")}
        return Block(page=page, box=None, read_by="text", **fields)

    return OfficeFile([[block(n, each) for each in page] for n, page in enumerate(pages, 1)])


def _decoded(picture: str) -> bytes:
    """A web page's own base64 may be broken."""
    try:
        return base64.b64decode(picture + "==")
    except ValueError:
        return b""
