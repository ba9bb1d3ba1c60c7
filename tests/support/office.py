"""Office files and books that tests write for themselves, with the usual libraries."""

import datetime
import io
import zipfile

import docx
import openpyxl
import pptx

from tests.support.media import image_bytes


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def word_file(text="Turnover rose."):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Confidential"
    document.add_heading("Results", 1)
    paragraph = document.add_paragraph(f"{text} It was ")
    paragraph.add_run("not ").bold = True
    paragraph.add_run("<b>*small*")
    for item in ("First", "Second"):
        document.add_paragraph(item, "List Number")
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Year"
    table.cell(1, 0).text, table.cell(1, 1).text = "2024", "a|b"
    document.add_picture(io.BytesIO(image_bytes()))
    return saved(document)


def slides(*titles):
    """An empty title makes an empty slide."""
    deck = pptx.Presentation()
    for title in titles:
        deck.slides.add_slide(deck.slide_layouts[5]).shapes.title.text = title
    deck.slides[0].notes_slide.notes_text_frame.text = "Smile."
    return saved(deck)


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Day", "Share"])
    book.active.append([datetime.date(2024, 2, 29), 0.25])
    book.active["B2"].number_format = "0%"
    book.create_sheet("東京").append(["only"])
    return saved(book)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def epub(*chapters):
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{n}" href="{n}.xhtml"/>' for n in numbers)
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfile full-path="a.opf"/></container>',
        "a.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
    }
    pages = {f"{n}.xhtml": f"<html><body>{text}</body></html>" for n, text in enumerate(chapters)}
    return zipped(members | pages)
