"""The playground's conversion, in headless Chromium."""

import json

from playwright.sync_api import expect

from tests.api.scripted import scripted_server
from tests.api.test_playground import MARKUP, browser, opened, send  # noqa: F401
from tests.support.office import word_file
from tests.support.pdfs import block
from tests.support.report import SENTENCES, SIZE, report_pdf

NOON = SENTENCES["Library hours"]


def add(page, name, content):
    page.locator("#files").set_input_files({"name": name, "mimeType": "", "buffer": content})


def saved(page):
    with page.expect_download() as download:
        page.get_by_text("Save").click()
    return download.value.path().read_text()


def test_each_page_lies_beside_its_result(browser, checkpoint):  # noqa: F811
    with scripted_server(checkpoint("lighton_ocr")) as server, opened(browser, server) as page:
        server.backend.say("**Scanned**")
        page.get_by_role("button", name="Convert").click()
        expect(page.locator("#failure")).to_contain_text("Add a PDF")
        add(page, "a.pdf", report_pdf(block(box=(0, 0, 600, 700)), Waste=MARKUP))
        page.get_by_role("button", name="Convert").click()
        expect(page.locator(".conversion .status")).to_have_text("4 pages")
        expect(page.locator(".result strong")).to_have_text("Scanned")
        expect(page.locator(".result").nth(2)).to_contain_text(MARKUP)
        assert page.locator(".result img").evaluate("image => image.naturalWidth") > 100

        page.get_by_text(NOON).hover()
        sheet, box, text = (
            each.bounding_box()
            for each in (
                page.get_by_alt_text("Page 2"),
                page.locator(".box.marked"),
                page.get_by_text(NOON),
            )
        )
        assert sheet["x"] + sheet["width"] < text["x"]
        scale = sheet["width"] / SIZE[0]
        assert abs((box["x"] - sheet["x"]) / scale - 60) < 3
        assert box["y"] < sheet["y"] + (SIZE[1] - 664) * scale < box["y"] + box["height"]

        assert NOON in (text := saved(page)) and "![](data:image/" in text
        page.get_by_label("View").select_option("Chunks")
        expect(page.locator(".chunk b").nth(1)).to_have_text("Library hours")
        assert json.loads(saved(page).splitlines()[1])["pages"] == [2]
        page.get_by_label("View").select_option("JSON")
        assert len(json.loads(saved(page))["pages"]) == 4
        page.get_by_label("OCR").select_option("never")
        expect(page.locator(".note")).to_contain_text("needs a model")


def test_a_word_file_is_converted_and_asked_about(browser, scripted):  # noqa: F811
    with opened(browser, scripted) as page:
        add(page, "a.docx", word_file())
        page.get_by_role("button", name="Convert").click()
        expect(page.locator(".result td").last).to_have_text("a|b")
        page.get_by_text("Close").click()
        scripted.backend.say("Yes")
        send(page, "Did it rise?")
        expect(page.locator(".answer .text")).to_have_text("Yes")
        prompt = scripted.backend.generations[-1].prompt
        assert "Turnover rose." in scripted.backend.tokenizer.decode(prompt.token_ids)
