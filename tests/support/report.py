"""A born-digital report whose places are known."""

import io

from reportlab.lib.utils import ImageReader

from tests.support.media import image_bytes, picture
from tests.support.pdfs import pdf_bytes

SIZE = 600, 800
SENTENCES = {
    "Parking": "Visitors may park behind the town hall for two hours.",
    "Library hours": "On Saturdays the library closes at noon.",
    "Waste": "Glass and paper are collected on the first Monday.",
}
FIGURE = 100, 300, 300, 200  # on the first page: left, bottom, width and height


def _page(number, title, sentence):
    def paint(canvas):
        canvas.setFont("Helvetica", 8)
        canvas.drawString(60, 775, "The town's yearbook")
        canvas.drawString(295, 20, str(number))
        canvas.setFont("Helvetica-Bold", 18)
        canvas.drawString(60, 700, title)
        canvas.setFont("Helvetica", 12)
        canvas.drawString(60, 660, sentence)
        if number == 1:
            canvas.drawImage(ImageReader(io.BytesIO(image_bytes(picture()))), *FIGURE)

    return paint


def report_pdf(*more, **sentences):
    """`more` are painters of further pages."""
    pages = enumerate((SENTENCES | sentences).items(), 1)
    return pdf_bytes(*(_page(number, *each) for number, each in pages), *more, size=SIZE)


def holds(box, left, bottom):
    """Whether it holds the point that is that far from the page's left and bottom."""
    x, y = left / SIZE[0], 1 - bottom / SIZE[1]
    return box[0] < x < box[2] and box[1] < y < box[3]
