"""What it costs to store a response: pairs of requests, of which one is stored."""

from statistics import median
from typing import Any

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.plan import Dialogue, LoadPlan, User, WholeQuery

_PAIRS = 60
_OPENING_WORDS = 500


def pairs(content: RandomContent, count: int = 2, *, has_image: bool = False) -> LoadPlan:
    """The model has cached all but a prompt's last word, yet the store has to write all of it."""
    if has_image:
        opening = {"type": "input_image", "image_url": content.image()["image_url"]["url"]}
    else:
        opening = {"type": "input_text", "text": content.words(_OPENING_WORDS)}

    def query(number: int, is_stored: bool) -> WholeQuery:
        parts = [opening, {"type": "input_text", "text": f"{number:04}"}]
        fields = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 1}

        def score(reply: Any, _: float) -> dict[str, float]:
            if reply["store"] is not is_stored:
                raise ValueError("its `store` is not the one that was asked for")
            return {}

        return WholeQuery("responses", fields | {"store": is_stored}, score)

    # Each comes first in every other pair.
    asked = [query(number, number % 4 in (0, 3)) for number in range(2 * count)]
    return LoadPlan([User(asked)], primer=LoadPlan([User([query(9999, False)])]))


def compare(content: RandomContent) -> Dialogue:
    everything, figures = [], {}
    for name, has_image in (("storing_ms", False), ("storing_image_ms", True)):
        everything += (replies := (yield pairs(content, _PAIRS, has_image=has_image)))
        times = [1000 * (reply.finished - reply.sent) for reply in replies]
        figures[name] = median(
            (times[first] - times[first + 1]) * (1 if first % 4 == 0 else -1)
            for first in range(0, len(times), 2)
        )
    return everything, figures
