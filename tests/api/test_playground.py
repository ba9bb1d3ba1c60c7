"""The playground, in headless Chromium."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pillow_heif
import pytest
from playwright.sync_api import expect, sync_playwright

from dynamo_mm.errors import RequestError
from dynamo_mm.models.download import fetch_model
from tests.api.batches.jobs import begin, chat_body
from tests.api.client import image_part, picture, text_part, user
from tests.api.scripted import HANG, scripted_server
from tests.support.local import local_deployment
from tests.support.media import clip_bytes, clip_frames, image_bytes
from tests.support.pdfs import coloured_pdf

# Playwright itself turns background networking off. No name resolves either.
_LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_DROP = """([name, type, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
SPEECH = Path(__file__).with_name("speech") / "german.ogg"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &"


@contextmanager
def launched(*flags):
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("no browser: install Debian's chromium, or name one in $CHROMIUM")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_LOOPBACK_ONLY, *flags])


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@contextmanager
def opened(browser, server):
    """Fails on a script error, on anything that the page's policy blocks, and on other hosts."""
    faults, addresses = [], []
    url = getattr(server, "url", None) or server.client.url
    with browser.new_page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
        page.goto(url)
        yield page
    assert not faults
    assert all(address.startswith((url + "/", "data:")) for address in addresses)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_with_media_streams_and_shows_its_stages(browser, scripted):
    with opened(browser, scripted) as page:
        expect(page.locator("#model")).to_have_text("tiny")
        expect(page.locator(".worker")).to_contain_text("KV blocks 0 of 7")
        expect(page.locator(".worker")).not_to_contain_text("false")
        page.evaluate(_DROP, ["a.png", "image/png", list(image_bytes(picture(1)))])
        scripted.backend.say(" One ", HANG, "東京.")
        send(page, "What?")
        expect(page.locator(".answer .text")).to_have_text("One")
        scripted.loop.call_soon_threadsafe(scripted.backend.resume.set)
        expect(page.locator(".route")).to_have_text("route w0")
        expect(page.locator(".answer .text")).to_have_text("One 東京.")
        expect(page.locator(".timeline .fetch")).to_be_visible()
        expect(page.locator(".timeline .decode")).to_be_visible()
        assert page.locator(".question img").evaluate("image => image.naturalWidth") == 48

        send(page, "And?")
        expect(page.locator(".trace")).to_have_count(2)
        sent = scripted.backend.generations[-1].prompt
        first = user([image_part(picture(1)), text_part("What?")])
        history = [*first, {"role": "assistant", "content": "One 東京."}, *user("And?")]
        assert sent.token_ids.tolist() == scripted.prompt_for(history).token_ids.tolist()

        page.get_by_text("New chat").click()
        clip = {"name": "b.mp4", "mimeType": "video/mp4", "buffer": clip_bytes(clip_frames(20))}
        page.locator("#files").set_input_files(clip)
        send(page, "")
        expect(page.locator(".trace")).to_have_count(1)
        (item,) = scripted.backend.generations[-1].prompt.items
        assert item.identifier != sent.items[0].identifier

        scripted.backend.ready = False
        expect(page.locator("#health")).to_have_text("not ready")


def test_conversations_are_there_after_a_reload_and_go_on(browser, scripted):
    with opened(browser, scripted) as page:
        page.evaluate(_DROP, ["a.png", "image/png", list(image_bytes(picture(1)))])
        scripted.backend.say("**One**")
        send(page, MARKUP)
        expect(page.locator(".trace")).to_have_count(1)
        scripted.backend.say("half", HANG)
        send(page, "And?")
        expect(page.locator(".answer .text")).to_have_text(["One", "half"])
        page.reload()
        expect(page.locator(".text")).to_have_text([MARKUP, "One", "And?", "half"])
        expect(page.locator(".answer strong")).to_have_text("One")
        expect(page.locator(".question img")).to_have_js_property("naturalWidth", 48)
        expect(page.locator(".trace")).to_have_count(1)
        expect(page.locator(".stopped")).to_have_count(1)

        scripted.backend.say(HANG)
        send(page, "More?")
        assert scripted.backend.submitted.wait(20)
        page.reload()
        expect(page.get_by_label("Message")).to_have_value("More?")
        scripted.backend.say("ok")
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".trace")).to_have_count(2)
        sent = scripted.backend.generations[-1].prompt
        history = user([image_part(picture(1)), text_part(MARKUP)])
        for said, asked in (("**One**", "And?"), ("half", "More?")):
            history += [{"role": "assistant", "content": said}, *user(asked)]
        assert sent.token_ids.tolist() == scripted.prompt_for(history).token_ids.tolist()

        page.get_by_text("New chat").click()
        send(page, "Other")
        expect(page.locator("#chats .open")).to_have_text(["Other", MARKUP])
        page.locator("#chats .open").last.click()
        expect(page.locator(".question")).to_have_count(3)
        page.get_by_label(f"Delete {MARKUP}").click()
        expect(page.locator("#chats .open")).to_have_text(["Other"])
        page.reload()
        expect(page.locator("#chats .open")).to_have_text(["Other"])
        expect(page.locator(".question")).to_have_count(0)


def test_a_batch_shows_its_progress_and_can_be_cancelled_and_downloaded(browser, checkpoint):
    with scripted_server(checkpoint("llama")) as server, opened(browser, server) as page:
        server.backend.say("o", HANG)
        bodies = [chat_body(max_tokens=1), chat_body(max_tokens=-1), chat_body()]
        begin(server.client.openai, bodies, metadata={"description": MARKUP})
        card = page.locator(".batch")
        expect(card.locator("progress")).to_have_js_property("position", 2 / 3)
        expect(card.locator("b")).to_have_text([MARKUP, "1 of 3", "1"])
        card.get_by_role("button", name="Cancel").click()
        expect(card.locator(".status")).to_have_text("cancelled")
        with page.expect_download() as saving:
            card.get_by_role("button", name="Output").click()
        assert json.loads(saving.value.path().read_text())["custom_id"] == "line-0"
        begin(server.client.openai, b"{")
        expect(card.first).to_contain_text("Line 1: not valid JSON")


def test_text_stays_text_and_a_failed_turn_returns_to_the_composer(browser, scripted):
    with opened(browser, scripted) as page:
        scripted.backend.say(RequestError(MARKUP, 503))
        send(page, MARKUP)
        expect(page.locator("#failure")).to_have_text(MARKUP)
        expect(page.get_by_label("Message")).to_have_value(MARKUP)
        scripted.backend.say(MARKUP, HANG)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".text")).to_have_text([MARKUP, MARKUP])
        assert page.locator("main img, main b").count() == 0
        page.get_by_role("button", name="Stop").click()
        assert scripted.backend.generations[-1].closed.wait(10)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        expect(page.locator(".text")).to_have_text([MARKUP, MARKUP])


def test_a_double_click_sends_once_and_a_stopped_answer_says_so(browser, scripted):
    with opened(browser, scripted) as page:
        scripted.backend.say("half", HANG)
        box = page.get_by_label("Message")
        box.fill("?")
        page.get_by_role("button", name="Send").dblclick(delay=60)
        expect(page.locator(".answer .text")).to_have_text("half")
        expect(page.locator(".stopped")).to_have_count(0)
        expect(box).to_be_focused()
        box.fill("Next")
        page.get_by_role("button", name="Stop").dblclick(delay=60)
        expect(page.locator(".answer .stopped")).to_have_text("Stopped")
        expect(box).to_be_focused()
        expect(box).to_have_value("Next")


def test_a_phone_leaves_most_of_its_height_to_the_conversation(browser, scripted):
    with opened(browser, scripted) as page:
        page.set_viewport_size({"width": 375, "height": 667})
        expect(page.locator(".worker")).to_have_count(1)
        for name in ("a.png", "b" * 200, "c.png", "d.png", "e.png"):
            page.evaluate(_DROP, [name, "image/png", list(image_bytes(picture(1)))])
        assert page.locator("#scroller").bounding_box()["height"] > 667 * 0.55
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        page.set_viewport_size({"width": 320, "height": 667})
        assert page.locator("#model").bounding_box()["width"] > 200
        for name, folded in {"Settings": "#temperature", "Workers": ".worker"}.items():
            expect(page.locator(folded)).to_be_hidden()
            page.get_by_role("button", name=name).click()
            expect(page.locator(folded)).to_be_visible()


def test_files_are_shown_and_blamed_by_name(browser, scripted):
    with opened(browser, scripted) as page:
        send(page, "First")
        expect(page.locator(".trace")).to_have_count(1)
        page.evaluate(_DROP, ["good.png", "image/png", list(image_bytes(picture(1)))])
        page.evaluate(_DROP, [MARKUP, "image/png", list(b"no picture")])
        expect(page.locator(".file-name")).to_have_text(["good.png", MARKUP])
        send(page, "?")
        expect(page.locator("#failure")).to_contain_text(f"{MARKUP}: ")
        page.get_by_label(f"Remove {MARKUP}").click()
        expect(page.locator("#failure")).to_be_hidden()
        expect(page.get_by_label("Message")).to_be_focused()


def test_a_file_that_the_browser_cannot_show_gets_its_kind_in_place(browser, scripted):
    with opened(browser, scripted) as page:
        pillow_heif.register_heif_opener()
        page.evaluate(_DROP, ["a.heic", "image/heic", list(image_bytes(picture(1), "HEIF"))])
        page.evaluate(_DROP, ["b.ts", "text/vnd.trolltech.linguist", [0x47] * 188])
        expect(page.locator("#attachments .document")).to_have_text(["HEIC", "TS"])


def test_an_answer_is_rendered_and_loads_nothing(browser, scripted):
    with opened(browser, scripted) as page:
        links = "[run](javascript:alert(1)) ![far](http://example.org/a.png)"
        scripted.backend.say(f"**Yes**\n\n```\n<i>\n```\n\n| a |\n|--:|\n| 1 |\n\n{links}")
        send(page, "**?**")
        expect(page.locator(".answer strong")).to_have_text("Yes")
        expect(page.locator(".answer pre")).to_have_text("<i>")
        expect(page.locator(".answer td")).to_have_attribute("align", "right")
        expect(page.locator(".answer a")).to_have_text(["far"])
        expect(page.locator(".answer img")).to_have_count(0)
        expect(page.locator(".question")).to_have_text("**?**")


def test_an_answer_that_is_cut_off_keeps_its_text(browser, checkpoint):
    with scripted_server(checkpoint("llama")) as server, opened(browser, server) as page:
        server.backend.say("half", RequestError("It broke. Lower max_tokens. Try again.", 503))
        send(page, "?")
        expect(page.locator(".stopped")).to_have_text("Cut off. It broke. Try again.")
        server.backend.say("more", HANG)
        send(page, "?")
        expect(page.locator(".answer .text")).to_have_text(["half", "more"])
        page.get_by_role("button", name="Stop").focus()
        for connection in server.frontend._runner.server.connections:
            server.loop.call_soon_threadsafe(connection.transport.abort)
        expect(page.locator(".stopped").last).to_contain_text("Cut off. The connection")
        expect(page.locator(".answer .text")).to_have_text(["half", "more"])
        expect(page.get_by_label("Message")).to_be_focused()


def test_a_model_that_hears_gets_a_recording(browser, scripted_for):
    server = scripted_for("qwen2_audio")
    with opened(browser, server) as page:
        page.evaluate(_DROP, ["a.ogg", "audio/ogg", list(SPEECH.read_bytes())])
        send(page, "?")
        expect(page.locator(".trace")).to_have_count(1)
        expect(page.locator(".question audio")).to_be_visible()
        assert len(server.backend.generations[-1].prompt.items) == 1


def test_a_speech_model_transcribes_a_recording(browser):
    with (
        local_deployment(fetch_model("openai/whisper-tiny"), "aggregated") as server,
        opened(browser, server) as page,
    ):
        expect(page.locator("#health")).to_have_text("ready")
        send(page, "?")
        expect(page.locator("#failure")).to_contain_text("Add a recording")
        page.evaluate(_DROP, ["a.ogg", "audio/ogg", list(SPEECH.read_bytes())])
        send(page, "")
        expect(page.locator(".answer .text")).to_contain_text(" und ")
        expect(page.locator(".answer")).to_have_attribute("aria-busy", "false")
        expect(page.locator(".stopped")).to_have_count(0)


def test_a_pdf_is_sent_with_all_its_pages(browser, scripted):
    with opened(browser, scripted) as page:
        page.evaluate(_DROP, ["a.pdf", "application/pdf", list(coloured_pdf(2))])
        expect(page.locator("#attachments .document")).to_have_text("PDF")
        send(page, "?")
        expect(page.locator(".trace")).to_have_count(1)
        assert len(scripted.backend.generations[-1].prompt.items) == 2


def test_it_asks_for_the_api_key(browser, checkpoint):
    with (
        scripted_server(checkpoint("llama"), api_key="secret") as server,
        opened(browser, server) as page,
    ):
        expect(page.locator("#health")).to_have_text("locked")
        expect(page.locator("#key")).to_be_focused()
        send(page, "?")
        expect(page.locator("#failure")).to_have_text("Enter the API key first.")
        page.locator("#key").fill("wrong")
        page.locator("#key").press("Enter")
        expect(page.locator("#wrong-key")).to_be_visible()
        page.locator("#key").fill(" secret ")
        page.locator("#key").press("Enter")
        expect(page.locator("#health")).to_have_text("ready")
        expect(page.locator("#unlock")).to_be_hidden()
        expect(page.locator("#failure")).to_be_hidden()
        expect(page.get_by_label("Message")).to_be_focused()
        send(page, "?")
        expect(page.locator(".answer .text")).to_have_text("ok")
