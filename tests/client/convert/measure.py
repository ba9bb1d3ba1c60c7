"""Character error against text layers: python -m tests.client.convert.measure URL PDF PAGES...

A URL of `transformers` runs that library in float32. Only letters and digits count, so that
Markdown's marks and line breaks do not.
"""

import io
import re
import sys
import tempfile
import time
import unicodedata
from pathlib import Path

import numpy as np
import transformers as tf
from PIL import Image

from dynamo_mm import Client
from dynamo_mm.client.convert.inputs import open_input, page_of
from dynamo_mm.client.convert.recipes import DEFAULT_MODEL, choose_recipe

EDGE = 2048


def letters(text):
    text = unicodedata.normalize("NFKC", re.sub(r"<!--.*?-->|&\w+;", "", text))
    return np.array([ord(each) for each in text if each.isalnum()])


def distance(first, second):
    steps = row = np.arange(len(second) + 1)
    for each in first:
        row = np.minimum(row + 1, np.r_[row[0] + 1, row[:-1] + (second != each)])
        row = np.minimum.accumulate(row - steps) + steps
    return row[-1]


def by_transformers(picture):
    recipe = choose_recipe(DEFAULT_MODEL, "doctags", None)
    processor = tf.AutoProcessor.from_pretrained(DEFAULT_MODEL)
    model = tf.AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL, dtype="float32")
    content = [{"type": "image"}, {"type": "text", "text": recipe.prompt}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=3072, do_sample=False, use_cache=True)
    return recipe.to_markdown(processor.decode(ids[0, inputs["input_ids"].shape[1] :]))


def by_server(url, pdf, page):
    with tempfile.TemporaryDirectory() as folder:
        return Client(url).convert(pdf, Path(folder, "a.md"), pages=page).files[0].read_text()


def main(url, pdf, *pages):
    opened, wrong, total, started = open_input(Path(pdf)), 0, 0, time.perf_counter()
    for page in pages:
        picture, layer = page_of(opened, int(page) - 1, EDGE, None, lambda: None)
        text = by_transformers(picture) if url == "transformers" else by_server(url, pdf, page)
        errors, count = distance(letters(text), letters(layer)), len(letters(layer))
        print(f"page {page}: {errors} of {count}", flush=True)
        wrong, total = wrong + errors, total + count
    print(f"error {wrong / total:.2%}, {(time.perf_counter() - started) / len(pages):.0f} s a page")


if __name__ == "__main__":
    main(*sys.argv[1:])
