"""PDFs that tests draw for themselves."""

import io

from reportlab.pdfgen.canvas import Canvas

COLOURS = ("red", "green", "blue", "orange", "purple")


def pdf_bytes(*painters, size=(200, 100), **options):
    """Each painter takes the canvas, and makes one page."""
    file = io.BytesIO()
    canvas = Canvas(file, size, invariant=True, **options)
    for paint in painters:
        paint(canvas)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def block(colour="red", box=(0, 0, 100, 50)):
    """By default it fills the lower left quarter."""

    def paint(canvas):
        canvas.setFillColor(colour)
        canvas.rect(*box, stroke=0, fill=1)

    return paint


def coloured_pdf(pages):
    return pdf_bytes(*(block(COLOURS[n % 5], (n // 5 * 9, 0, 100, 50)) for n in range(pages)))


def endless(canvas):
    """Forms within forms: a few kilobytes that would take years to draw."""
    for depth in range(12):
        canvas.beginForm(f"form{depth}")
        for _ in range(30):
            canvas.doForm(f"form{depth - 1}") if depth else block()(canvas)
        canvas.endForm()
    canvas.doForm("form11")
