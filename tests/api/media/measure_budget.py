"""The image budget's effect on answers: `python -m tests.api.media.measure_budget URL FOLDER`.

The server has `--image-budget auto`. FOLDER holds the sample photos, as after
`pip install --no-deps --target FOLDER scikit-image scikit-learn`. Their answers are model-labelled.
The pages are drawn here, so their text is known.
"""

import io
import random
import re
import statistics
import sys
import textwrap
import time
import uuid
from collections import defaultdict
from pathlib import Path

import openai
from PIL import Image, ImageDraw, ImageFont

from tests.support.media import data_url

# fmt: off
PHOTOS = {  # questions, each with a pattern of the right answers' whole words
    "astronaut.png": {"What colour is the suit?": "orange", "Which country's flag is shown?":
                      r"american?|united states|u\.?s\.?a?",
                      "What is this person's job?": "astronaut"},
    "brick.png": {"What is this made of?": "bricks?|stones?|tiles?", "Is there a person?": "no",
                  "Is the photo black and white?": "yes"},
    "camera.png": {"What is the man using?": "camera|camcorder|tripod",
                   "What colour is his coat?": "black",
                   "What is he standing on?": "grassy?|field|lawn"},
    "chelsea.png": {"What animal is this?": "cat", "What colour are its eyes?": "green|yellow",
                    "Are its eyes open?": "yes"},
    "china.jpg": {"What kind of building is this?": "pagoda|temple|tower|pavilion",
                  "What is behind the trees?": "lake|water|river",
                  "Is it day or night?": "day(time)?"},
    "coffee.png": {"What drink is this?": "coffee|espresso",
                   "What is the table made of?": "wood(en)?",
                   "What utensil lies on the saucer?": "spoon|teaspoon"},
    "coins.png": {"What are these objects?": "coins?", "How many rows are there?": "4|four",
                  "What shape are they?": "round|circles?|circular"},
    "flower.jpg": {"What is this?": "flowers?|dahlia", "What colour is it?": "orange|peach",
                   "Is there an insect?": "no"},
    "horse.png": {"What animal is this?": "horse", "What colour is it?": "black",
                  "How many legs does it have?": "4|four"},
    "hubble_deep_field.jpg": {"What does this show?": "galaxy|galaxies|stars?|space|universe",
                              "What colour is the background?": "black", "Is there a tree?": "no"},
    "motorcycle_left.png": {"What vehicle is this?": "motorcycle|motorbike",
                            "What colour is it?": "red", "What is the bench made of?": "wood(en)?"},
    "page.png": {"What is the title?": "region.based segmentation", "What objects does the text "
                 "mention?": "coins?", "What are the first three words below the title?": "let us"},
    "retina.jpg": {"What part of the body is this?": "eye(ball)?|retina",
                   "What shape is it?": "round|circle|circular",
                   "What is its main colour?": "red|orange"},
    "rocket.jpg": {"What stands in the middle?": "rocket", "What colour is the sky?": "blue",
                   "How many lattice towers are there?": "4|four"},
}
# fmt: on
# Width, height and the type's size, in pixels. The last three are letter pages.
PAGES = {
    "Cards, 600x400": (600, 400, 16),
    "10 pt at 100 dpi": (850, 1100, 14),
    "10 pt at 200 dpi": (1700, 2200, 28),
    "7 pt at 200 dpi": (1700, 2200, 19),
}
PAGES_OF_A_KIND = 3
NAMES = ("Okafor", "Lindqvist", "Moreau", "Tanaka", "Petrov", "Alvarez", "Brennan", "Haddad")
CITIES = ("Lisbon", "Nairobi", "Osaka", "Denver", "Krakow", "Adelaide", "Bergen", "Quito")
PROSE = (
    "Goods remain the property of the seller until they are paid for in full. Please check each "
    "parcel on arrival, and report any damage in writing. Returns need their original packing. "
)
DETAILS = ("auto", "high")


def page(width, height, size, seed):
    """A PNG of prose with four facts in it, and the questions about them."""
    draw = random.Random(seed)
    facts = {
        "invoice number": str(draw.randrange(10_000, 100_000)),
        "customer name": draw.choice(NAMES),
        "delivery city": draw.choice(CITIES),
        "total amount": f"{draw.randrange(100, 1000)}.{draw.randrange(10, 100)}",
    }
    margin, pitch = width // 12, size * 3 // 2
    count = (height - 2 * margin) // pitch
    lines = textwrap.wrap(PROSE * count, 2 * (width - 2 * margin) // size)[:count]
    for row, (name, value) in zip(draw.sample(range(count), 4), facts.items(), strict=True):
        lines[row] = f"{name.capitalize()}: {value}"
    image, file = Image.new("RGB", (width, height), "white"), io.BytesIO()
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    for row, line in enumerate(lines):
        pen.text((margin, margin + row * pitch), line, "black", font)
    image.save(file, "PNG")
    questions = {f"What is the {name}?": re.escape(value) for name, value in facts.items()}
    return file.getvalue(), questions


def subjects(folder):
    for name, questions in PHOTOS.items():
        yield "Photos", name, next(folder.rglob(name)).read_bytes(), questions
    for kind, shape in PAGES.items():
        for number in range(PAGES_OF_A_KIND):
            yield kind, f"{kind} #{number}", *page(*shape, seed=f"{kind}{number}")


def ask(client, content, detail, question, salt):
    """The answer, the prompt's tokens, and the seconds until the first token."""
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(content), "detail": detail}},
        {"type": "text", "text": f"{question} Answer briefly."},
    ]
    start, first, answer = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": parts}],
        max_tokens=16,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": salt},
    ):
        first = first or time.perf_counter() - start
        answer += "".join(choice.delta.content or "" for choice in chunk.choices)
    return answer.strip(), chunk.usage.prompt_tokens, first


def is_right(answer, pattern):
    return bool(re.search(rf"\b({pattern})\b", answer, re.I))


def main(url, folder):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600)
    right, tokens, seconds = (defaultdict(list) for _ in range(3))
    for kind, name, content, questions in subjects(Path(folder)):
        for detail in DETAILS:
            salt = uuid.uuid4().hex
            replies = [ask(client, content, detail, question, salt) for question in questions]
            answers = [answer for answer, _, _ in replies]
            right[kind, detail] += map(is_right, answers, questions.values())
            # Later questions find the image cached.
            _, count, first = replies[0]
            tokens[kind, detail].append(count)
            seconds[kind, detail].append(first)
            print(f"{name}, {detail}: {count} tokens, {first:.1f} s, {answers}", file=sys.stderr)
    print("| Images | Detail | Right answers | Median prompt tokens | Median first token, s |")
    for key, marks in right.items():
        medians = f"{statistics.median(tokens[key]):.0f} | {statistics.median(seconds[key]):.1f}"
        print(f"| {' | '.join(key)} | {sum(marks)} of {len(marks)} | {medians} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
