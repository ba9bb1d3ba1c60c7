"""A PDF's pages look as they do in a viewer, and are drawn only when they are asked for."""

import io
import os
import signal
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pypdf
import pypdfium2
import pytest

from dynamo_mm.errors import RequestError
from dynamo_mm.media.data_url import read_data_url
from dynamo_mm.media.documents import files
from tests.support.media import data_url
from tests.support.pdfs import block, coloured_pdf, endless, in_absent_font, pdf_bytes
from tests.support.tiny_models import IMAGE_FAMILIES

RED, WHITE = [255, 0, 0], [255, 255, 255]


def drawn(content, checkpoint=lambda: None):
    document = files.open_document(read_data_url(data_url(content), 99), 10**7, lambda: None)
    return np.asarray(document.draw(0, document.size(0, 0, 72), checkpoint))


def changed(content, change):
    document, file = pypdfium2.PdfDocument(content), io.BytesIO()
    change(document)
    document.save(file)
    return file.getvalue()


def choosing(**options):
    return {"media_io_kwargs": {"document": options}}


def test_rotation_and_the_crop_box_apply():
    upright = pdf_bytes(block())
    page = drawn(upright)
    assert page.shape == (100, 200, 3)
    assert (page[75, 50].tolist(), page[25, 50].tolist()) == (RED, WHITE)
    assert np.array_equal(
        drawn(changed(upright, lambda d: d[0].set_rotation(90))), np.rot90(page, -1)
    )
    cropped = drawn(changed(upright, lambda d: d[0].set_cropbox(50, 0, 150, 80)))
    assert np.array_equal(cropped, page[20:, 50:150])


@pytest.mark.parametrize("password", [None, ""])
def test_a_dpi_counts_in_the_pages_own_unit(password):
    writer, file = pypdf.PdfWriter(clone_from=io.BytesIO(coloured_pdf(2))), io.BytesIO()
    writer.pages[1][pypdf.generic.NameObject("/UserUnit")] = pypdf.generic.FloatObject(2.5)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file)
    blob = read_data_url(data_url(file.getvalue()), 9)
    document = files.open_document(blob, 10**7, lambda: None)
    assert [document.size(page, 0, 144) for page in (0, 1)] == [(400, 200), (1000, 500)]
    assert document.size(1, 64, None) == (64, 32)


def test_a_font_that_is_not_embedded_is_drawn_or_named():
    assert drawn(in_absent_font("é")).min() < 50
    for mode in (3, 7):
        assert drawn(in_absent_font("ก", mode=mode)).min() == 255
    for content in (in_absent_font("ก"), in_absent_font("ก", annotation=True)):
        with pytest.raises(RequestError, match=r"Page 1 .* font 'Absent'.* fonts embedded"):
            drawn(content)


@pytest.mark.skipif(not any(Path("/usr/share/fonts").rglob("DejaVuSans.ttf")), reason="no DejaVu")
@pytest.mark.parametrize("letter", "čşЖ≤")
def test_a_european_letter_is_drawn_in_the_hosts_font(letter):
    assert drawn(in_absent_font(letter)).min() < 50
    assert drawn(in_absent_font(letter).replace(b"Absent", b"Arial ")).min() < 50


@pytest.mark.parametrize(
    ("member", "content", "kind"),
    [
        ("word/document.xml", "", "a Word document"),
        ("ppt/presentation.xml", "", "a PowerPoint presentation"),
        ("xl/workbook.xml", "", "an Excel workbook"),
        ("mimetype", "application/epub+zip", "an EPUB book"),
        ("mimetype", "application/vnd.oasis.opendocument.text", "an OpenDocument file"),
        ("a.pdf", "%PDF-1.4", "a ZIP archive"),
    ],
)
def test_an_archive_is_refused_as_what_it_is(client, member, content, kind):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(member, content)
    client.refusal(file.getvalue(), match=f"It looks like {kind}")


def test_annotations_and_filled_forms_are_shown():
    def form(value):
        style = {"x": 10, "y": 10, "width": 150, "height": 30, "borderWidth": 0}
        return lambda canvas: canvas.acroForm.textfield(name="a", value=value, **style)

    assert (drawn(pdf_bytes(form("PAID"))) != drawn(pdf_bytes(form("")))).sum() > 300
    marked = drawn(pdf_bytes(lambda canvas: canvas.highlightAnnotation("", (0, 0, 100, 50))))
    assert marked[75, 50].tolist() != WHITE == marked[25, 150].tolist()


def test_a_file_with_bytes_around_it_or_only_an_owners_password_is_read():
    from reportlab.lib.pdfencrypt import StandardEncryption

    plain = pdf_bytes(block())
    guarded = pdf_bytes(block(), encrypt=StandardEncryption("", "owner", canCopy=0))
    for content in (b"\xef\xbb\xbf\r\n" + plain, plain + b"\0" * 9_000_000, guarded):
        assert np.array_equal(drawn(content), drawn(plain))


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_a_page_has_the_tiles_of_its_picture(start, family):
    client, content, file = start(family), pdf_bytes(block()), io.BytesIO()
    pypdfium2.PdfDocument(content)[0].render(1).to_pil().save(file, "PNG")
    budget = start(family, image_budget=2**62)
    assert client.pixels(content, **choosing(dpi=72)) == budget.pixels(file.getvalue())


def test_pages_are_chosen_and_drawn_once_when_they_are_wanted(client):
    content = coloured_pdf(5)
    items = client.items(content)
    assert len({item.identifier for item in items}) == 5 and not client.pipeline.pages_drawn
    for pages, numbers in (
        ("2-3, 1", [1, 2, 0]),
        ([5], [4]),
        (2, [1]),
        ("4-", [3, 4]),
        ("4-99,4", [3, 4]),
    ):
        chosen = client.items(content, **choosing(pages=pages))
        assert [item.identifier for item in chosen] == [items[n].identifier for n in numbers]
    for _ in range(2):
        client.pixels(content, **choosing(pages=2))
    assert client.pipeline.pages_drawn == 1
    for other in ({"salt": "a"}, choosing(dpi=10)):
        assert client.items(content, **other)[0].identifier != items[0].identifier


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (pdf_bytes(block(), encrypt="secret"), {}, "encrypted"),
        (b"%PDF-1.7\nnothing", {}, "damaged"),
        (coloured_pdf(5)[:-700], {}, "cut short"),
        (changed(coloured_pdf(1), lambda d: d.del_page(0)), {}, "no pages"),
        (coloured_pdf(9), {"max_tokens": 250}, "4 of the document's 9 pages fit"),
        (coloured_pdf(2), choosing(pages="3"), "no page 3: the document has 2"),
        (coloured_pdf(2), choosing(pages="2-1"), "document.pages must be"),
        (coloured_pdf(2), choosing(dpi="high"), "document.dpi must be"),
        (pdf_bytes(block(), size=(9000, 9000)), choosing(dpi=300), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(client, content, options, cause):
    client.refusal(content, match=cause, **options)


def test_a_page_that_hangs_or_crashes_its_reader_is_refused(monkeypatch):
    content = pdf_bytes(endless)

    def crash():
        for child in psutil.Process().children():
            if "pdfium_program" in " ".join(child.cmdline()):
                os.kill(child.pid, signal.SIGSEGV)

    with pytest.raises(RequestError, match="Page 1 of the PDF is damaged"):
        drawn(content, crash)
    document = files.open_document(read_data_url(data_url(content), 9), 10**7, lambda: None)
    monkeypatch.setattr(files, "PDFIUM_SECONDS", 0.5)
    with pytest.raises(RequestError, match="could not be read within"):
        document.draw(0, (200, 100), lambda: None)
