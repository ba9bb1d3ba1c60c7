"""What each precision costs: `python -m tests.models.measure_precision MODEL [FILE...]`.

Short questions are scored by the mean difference in their first token's five best logprobs. A photo
is scored over float32's own description of it, and a `.txt` file over its own words. Every
precision reads the same tokens, so one early difference does not count again.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dynamo_mm.models.download import fetch_model
from tests.models.driver import Driver, Prompt, user
from tests.support.oracle import Oracle

ANSWER_TOKENS = 64
TEXT_TOKENS = 512
TOPICS = ["the moon", "bread", "Python", "rivers", "chess", "vaccines", "Rome", "electricity"]
TOPICS += ["coffee", "the internet", "dogs", "volcanoes", "music", "taxes", "trains", "sleep"]
QUESTIONS = [
    "Tell me one fact about {}.",
    "Write a short poem about {}.",
    "Why do people care about {}?",
    "Explain {} to a child.",
]


def first_logprobs(driver):
    texts = [question.format(topic) for topic in TOPICS for question in QUESTIONS]
    messages = [
        user(text) if driver.adapter else {"role": "user", "content": text} for text in texts
    ]
    logits = [driver.logits(driver.prompt([message]), last=1) for message in messages]
    return torch.cat(logits).log_softmax(-1)


def first_token_error(truth, found):
    best = truth.topk(5)
    return float((found.gather(1, best.indices) - best.values).abs().mean())


def cases(driver, paths):
    """Each is a kind, a prompt, and the count of its last tokens that are scored."""
    oracle = Oracle(driver.model.directory) if paths else None
    for path in paths:
        if path.suffix == ".txt":
            ids = driver.tokenizer.encode(" ".join(path.read_text().split()))[:TEXT_TOKENS]
            yield "text", Prompt(np.array(ids), np.arange(len(ids))[None], [], []), len(ids)
            continue
        photo = {"type": "image", "image": Image.open(path).convert("RGB")}
        messages = [user(photo, "Describe this photo in detail.")]
        prompt, answer = driver.prompt(messages), oracle.generate(messages, ANSWER_TOKENS)[1]
        prompt.token_ids = np.array([*prompt.token_ids, *answer[:-1]])
        prompt.positions = np.arange(len(prompt.token_ids))[None]
        yield "photos", prompt, len(answer)


def main(model, *files):
    folder = fetch_model(model)
    exact = Driver(folder)
    others = {q or "bfloat16": Driver(folder, torch.bfloat16, q) for q in (None, "int8", "int4")}
    first = first_logprobs(exact)
    for name, driver in others.items():
        print(f"| {name} | first token | {first_token_error(first, first_logprobs(driver)):.3f} |")
    scores = defaultdict(list)
    for kind, prompt, count in cases(exact, [*map(Path, files)]):
        truth = exact.logits(prompt, last=count).log_softmax(-1)
        for name, driver in others.items():
            found = driver.logits(prompt, last=count).log_softmax(-1)
            divergence = (truth.exp() * (truth - found)).sum(-1)
            agrees = truth.argmax(-1) == found.argmax(-1)
            scores[name, kind].append(torch.stack([agrees, divergence], dim=1))
    for (name, kind), parts in sorted(scores.items()):
        agreement, divergence = torch.cat(parts).mean(0)
        tokens = sum(map(len, parts))
        print(f"| {name} | {kind} | {tokens} | {agreement:.1%} | {divergence:.4f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
