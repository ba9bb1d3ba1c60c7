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


def in_absent_font(letter, mode=0, annotation=False):
    """One letter in a font that no host has. Mode 3 hides it, as a scan's text layer is hidden."""
    font = (
        "<</Font<</F<</Type/Font/Subtype/TrueType/BaseFont/Absent/FirstChar 65/LastChar 65"
        "/Widths[700]/FontDescriptor<</Flags 32>>/Encoding<</BaseEncoding/WinAnsiEncoding"
        f"/Differences[65/uni{ord(letter):04X}]>>>>>>>>"
    )
    text = f"BT /F 20 Tf {mode} Tr 9 9 Td (A) Tj ET"
    form = f"/Subtype/Form/BBox[0 0 99 99]/Resources{font}/Length {len(text)}"
    shown = "/Annots[<</Subtype/Stamp/Rect[0 0 99 99]/AP<</N 4 0 R>>>>]"
    objects = (
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Count 1/Kids[3 0 R]>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]/Resources{font}"
        f"{shown if annotation else '/Contents 4 0 R'}>>",
        f"<<{form}>>stream\n{text}\nendstream",
    )
    body = "".join(f"{n} 0 obj{each} endobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()
