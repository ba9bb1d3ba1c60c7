"""Embeddings beside sentence-transformers: python -m tests.api.pooling.measure URL MODEL"""

import random
import sys
import time
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import openai
from sentence_transformers import SentenceTransformer

TEXTS, REPEATS = 512, 5


def mixed_texts(rng):
    words = " ".join(topics.values()).split()
    spans = [(rng.randrange(len(words) - 200), int(5 * 30 ** rng.random())) for _ in range(TEXTS)]
    return [" ".join(words[start : start + length]) for start, length in spans]


def main(url, name):
    client, model = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), SentenceTransformer(name)

    def ours(texts):
        reply = client.embeddings.create(model="", input=texts, extra_body={"truncate": True})
        return np.array([each.embedding for each in reply.data])

    rng, rates, least = random.Random(), {"ours": [], "theirs": []}, 1.0
    for _ in range(1 + REPEATS):
        texts, vectors = mixed_texts(rng), []
        for side, embed in {"ours": ours, "theirs": model.encode}.items():
            started = time.perf_counter()
            vectors.append(embed(texts))
            rates[side].append(TEXTS / (time.perf_counter() - started))
            time.sleep(1)  # until the other side's threads have stopped spinning
        least = min(least, np.multiply(*vectors).sum(1).min())
    for side, measured in rates.items():
        print(f"{side}: {median(measured[1:]):.0f} texts/s")
    print(f"least cosine between the two: {least:.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
