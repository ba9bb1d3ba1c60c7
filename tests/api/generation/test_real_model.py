"""The commonest real jobs, on the default model."""

import json

import pydantic
import pytest
from PIL import Image, ImageDraw, ImageFont

from dynamo_mm.cli.check import says
from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.models.download import fetch_model
from tests.api.client import image_part, text_part, user
from tests.api.generation.harness import serving


class Receipt(pydantic.BaseModel):
    shop: str
    date: str
    total: float


@pytest.fixture(scope="module")
def real():
    engine = {"dtype": "auto", "kv_max_tokens": 2048}
    with serving(fetch_model(DEFAULT_MODEL), "aggregated", engine=engine) as api:
        yield api


def test_json_is_read_from_a_receipt(real):
    image = Image.new("RGB", (512, 512), "white")
    lines = ["BLUE FERN CAFE", "2026-03-14", "Latte    4.50", "Bagel    3.25", "TOTAL    7.75"]
    font = ImageFont.load_default(36)
    ImageDraw.Draw(image).multiline_text((50, 50), "\n".join(lines), "black", font, spacing=44)
    question = text_part("Give the shop's name, the date and the total as JSON.")
    reply = real.openai.chat.completions.parse(
        model="test",
        messages=user([image_part(image, detail="low"), question]),
        response_format=Receipt,
        temperature=0,
        max_tokens=80,
    )
    expected = Receipt(shop="BLUE FERN CAFE", date="2026-03-14", total=7.75)
    assert reply.choices[0].message.parsed == expected


def test_a_named_tool_gets_its_argument_from_the_question(real):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    named = {"type": "function", "function": {"name": "get_weather"}}
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": city}}
    reply = real.answer(
        "What is the weather in Paris?", stream=True, tools=[tool], tool_choice=named, max_tokens=80
    )
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}


def test_a_model_cannot_spell_its_way_around_a_bad_word(real):
    def reply(**options):
        return real.text("What is the capital of France?", max_tokens=24, temperature=0, **options)

    assert says("Paris", reply())
    assert not says("Paris", reply(bad_words=["Paris", "paris", "PARIS"]))
