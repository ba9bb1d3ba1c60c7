"""Pages of text for tests to read. Places are points from the top left of a letter page."""

import tempfile
import textwrap

from reportlab.lib.utils import ImageReader

from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.files import open_document
from tests.support.media import picture
from tests.support.pdfs import pdf_bytes

WIDTH, HEIGHT = 612, 792


def prose(name):
    return (
        f"{name} tells how the ferry leaves the harbour at dawn, calls at both of the islands, and "
        "is back before the shops have opened, unless the wind has turned to the north."
    )


def text(x, y, words, font="Times-Roman", size=10, mode=0, letters=200):
    """Wrapped after that many letters."""

    def paint(canvas):
        lines = canvas.beginText(x, HEIGHT - y)
        lines.setFont(font, size, 1.2 * size)
        lines.setTextRenderMode(mode)
        for line in words.splitlines():
            for part in textwrap.wrap(line, letters):
                lines.textLine(part)
        canvas.drawText(lines)

    return paint


def column(x, y, name, **style):
    return text(x, y, prose(name), letters=50, **style)


def rule(x, y, x_end, y_end):
    return lambda canvas: canvas.line(x, HEIGHT - y, x_end, HEIGHT - y_end)


def photo(x, y, width, height, image=None):
    shown = ImageReader(image or picture())
    return lambda canvas: canvas.drawImage(shown, x, HEIGHT - y - height, width, height, "auto")


def matrix(x, y):
    """A displayed formula with a over b, which only a model can read."""
    return page(
        text(x, y, "y =", "Times-Italic"),
        text(x + 20, y - 7, "a", "Times-Italic"),
        text(x + 20, y + 7, "b", "Times-Italic"),
        text(x + 31, y, "+ 2"),
    )


def fraction(x, y):
    return page(matrix(x, y), rule(x + 18, y - 3, x + 28, y - 3))


def page(*parts):
    def paint(canvas):
        for part in parts:
            canvas.saveState()
            part(canvas)
            canvas.restoreState()

    return paint


def opened(content):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.flush()
    return open_document(Blob(file, len(content), b""), 10**8, lambda: None)


def document(*pages):
    return opened(pdf_bytes(*pages, size=(WIDTH, HEIGHT)))


def layers(*pages):
    return document(*pages).layers(range(len(pages)), lambda: None)
