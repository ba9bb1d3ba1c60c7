"""Video pruning's figures: `python -m tests.api.media.measure_pruning URL CLIP`.

Each rate's answers are compared with those at rate 0, not with the truth.
"""

import statistics
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import openai

from tests.support.media import data_url

RATES = (0, 0.5, 0.75)
REPEATS = 3
DESCRIBE = "Describe this video in one sentence."
QUESTIONS = (
    "Is there a person in the video? Answer yes or no.",
    "Is there an animal in the video? Answer yes or no.",
    "Is there a vehicle in the video? Answer yes or no.",
    "Is this a cartoon? Answer yes or no.",
    "Is it day or night? Answer with one word.",
    "Is the scene indoors or outdoors? Answer with one word.",
    "What is the main subject of the video? Answer with one word.",
    "What is the main colour in the video? Answer with one word.",
    "What is in the background? Answer with one word.",
    "What is seen at the end of the video? Answer with one word.",
)


def ask(client, model, url, rate, salt, question, *, before="", max_tokens=1):
    """The answer, the prompt's tokens, and the seconds until the first token."""
    content = [{"type": "text", "text": before}] if before else []
    content += [
        {"type": "video_url", "video_url": {"url": url}},
        {"type": "text", "text": question},
    ]
    start, first, answer = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"video_pruning_rate": rate, "cache_salt": salt},
    ):
        if chunk.choices and (text := chunk.choices[0].delta.content):
            first = first or time.perf_counter() - start
            answer += text
    return answer.strip(), chunk.usage.prompt_tokens, first


def main(server, clip):
    client = openai.OpenAI(base_url=f"{server}/v1", api_key="none", max_retries=0)
    send = partial(ask, client, client.models.list().data[0].id, data_url(Path(clip).read_bytes()))
    unpruned = None
    for rate in RATES:
        # A new salt leaves nothing cached. New text before the clip leaves only its frames cached.
        salt = uuid.uuid4().hex
        _, tokens, cold = send(rate, salt, DESCRIBE)
        warm = [send(rate, salt, DESCRIBE, before=f"{n}.")[2] for n in range(REPEATS)]
        answers = [send(rate, salt, question, max_tokens=8)[0].lower() for question in QUESTIONS]
        unpruned = unpruned or answers
        same = sum(a.rstrip(".") == b.rstrip(".") for a, b in zip(answers, unpruned, strict=True))
        print(
            f"rate {rate}: {tokens} tokens, first token {cold:.2f} s, with frames cached "
            f"{statistics.median(warm):.2f} s, same answer {same} of {len(QUESTIONS)}\n"
            f"  {answers}\n  {send(rate, salt, DESCRIBE, max_tokens=40)[0]}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
