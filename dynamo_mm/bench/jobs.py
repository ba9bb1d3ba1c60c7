"""Plans of real questions, receipts and pages, whose answers a server can draft."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from dynamo_mm.bench.content import Part, RandomContent
from dynamo_mm.bench.plan import LoadPlan, User, ask
from dynamo_mm.errors import RequestError, StartupError

QUESTIONS = (
    "Explain how vaccines train the immune system, and why some need a booster.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Write an email to a landlord about a broken heater that has not been repaired for a week.",
    "What caused the fall of the Western Roman Empire? Give the main reasons.",
)
_ANSWER_TOKENS = 160
_WORDS_PER_CHANGE = 30
_RECEIPT_FIELDS = {
    "merchant_name": "string",
    "purchase_date": "string",
    "payment_method": "string",
    "subtotal_amount": "number",
    "tax_amount": "number",
    "total_amount": "number",
}
_PAGE_EDGE = 2048
_PAGE_TOKENS = 3072
_PAGES_AT_ONCE = 8


_asked = partial(ask, ignore_eos=False)


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _predicted(text: str) -> dict[str, Any]:
    return {"prediction": {"type": "content", "content": text}}


def questions(content: RandomContent) -> LoadPlan:
    return LoadPlan([User([_asked([_text(each)], _ANSWER_TOKENS) for each in QUESTIONS])])


def useless_prediction(content: RandomContent) -> LoadPlan:
    useless = _predicted(content.words(_ANSWER_TOKENS))
    return LoadPlan(
        [User([_asked([_text(each)], _ANSWER_TOKENS, **useless) for each in QUESTIONS])]
    )


def prediction(content: RandomContent) -> LoadPlan:
    revise = partial(_with_words_changed, content.words(1))
    plain = [_asked([_text(each)], _ANSWER_TOKENS) for each in QUESTIONS]
    return LoadPlan([User([replace(request, revise=revise) for request in plain])])


def _with_words_changed(word: str, text: str) -> str:
    pieces = re.split(r"(\s+)", text)
    for place in range(_WORDS_PER_CHANGE, len(pieces), 2 * _WORDS_PER_CHANGE):
        pieces[place] = word
    return "".join(pieces)


def receipt(content: RandomContent) -> LoadPlan:
    properties = {name: {"type": kind} for name, kind in _RECEIPT_FIELDS.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    wanted = {"name": "receipt", "schema": schema | {"additionalProperties": False}}
    form = {"type": "json_schema", "json_schema": wanted}
    question = _text("Give the shop, the date, the payment method and the amounts as JSON.")
    requests = [
        _asked([content.as_new(_draw_receipt(content)), question], 160, response_format=form)
        for _ in range(4)
    ]
    return LoadPlan([User(requests)])


def _draw_receipt(content: RandomContent) -> Image.Image:
    day, cents = content.random.integers((1, 300), (29, 9000)).tolist()
    lines = [
        f"{content.words(2).upper()} CAFE",
        f"2026-03-{day:02}",
        f"Subtotal   {cents / 100:.2f}",
        f"Tax   {cents // 10 / 100:.2f}",
        f"TOTAL   {(cents + cents // 10) / 100:.2f}",
        "Paid by card",
    ]
    picture, font = Image.new("RGB", (512, 512), "white"), ImageFont.load_default(32)
    ImageDraw.Draw(picture).multiline_text((30, 40), "\n".join(lines), "black", font, spacing=40)
    return picture


def pages(document: Path, prompt: str, content: RandomContent, *, in_turn: bool) -> LoadPlan:
    """As `convert` asks: a page's picture, with its text layer as the prediction."""
    from dynamo_mm.client.convert.inputs import open_input
    from dynamo_mm.config.extras import require_extra
    from dynamo_mm.media.documents.office import OfficeFile
    from dynamo_mm.media.documents.page_pictures import page_of
    from dynamo_mm.serving.documents.conversion import count_pages

    require_extra("convert", "--document")
    try:
        opened, users = open_input(document), []
    except RequestError as error:
        raise StartupError(f"{document}: {error}") from None
    if isinstance(opened, OfficeFile):
        raise StartupError(f"{document} is not a PDF or an image")
    for index in range(count_pages(opened)):
        if not (page := page_of(opened, index, _PAGE_EDGE, None, lambda: None)):
            continue
        parts = [content.as_new(page.image), _text(prompt)]
        fields = {"cache_salt": content.words(8), "skip_special_tokens": False}
        fields |= _predicted(page.draft) if page.draft else {}
        users.append(User([_asked(parts, _PAGE_TOKENS, **fields)]))
    if not users:
        raise StartupError(f"{document}: its pages are blank")
    return LoadPlan(users, concurrency=1 if in_turn else _PAGES_AT_ONCE)
