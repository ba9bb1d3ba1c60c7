"""A PDF's pages look as they do in a viewer, and are drawn only when they are asked for."""

import io
import os
import signal

import numpy as np
import psutil
import pypdfium2
import pytest

from dynamo_mm.errors import RequestError
from dynamo_mm.media.data_url import read_data_url
from dynamo_mm.media.documents import files
from tests.support.media import data_url
from tests.support.pdfs import block, coloured_pdf, endless, pdf_bytes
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
