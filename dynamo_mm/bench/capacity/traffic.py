"""The load that an operator states, as chats for a server and as the prompts that they become."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from dynamo_mm.bench.content import PICTURE_SIZE, Part, RandomContent
from dynamo_mm.bench.plan import Query, ask
from dynamo_mm.bench.workloads import PROMPT_WORDS, QUESTION_WORDS
from dynamo_mm.errors import StartupError
from dynamo_mm.media.offline import own_pipeline
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.request import PendingTile, Prompt, TileData
from dynamo_mm.serving.ask import Chat, Utterance
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.prompt.builder import PromptBuilder

# Requests repeat their sizes after this many.
_CYCLE = 20


class Specimen(NamedTuple):
    prompt: Prompt
    tiles: dict[bytes, TileData]
    seconds: float  # that the frontend took over it


@dataclass(frozen=True)
class Traffic:
    """By default it is the benchmark's `mixed`."""

    prompt_words: int | None = None  # None gives a short question with images, and else a text
    output_tokens: int = 64
    images: float = 0.5  # for each request, on average
    image_size: tuple[int, int] = (PICTURE_SIZE, PICTURE_SIZE)

    def queries(self, content: RandomContent, count: int) -> list[Query]:
        queries, in_a_cycle = [], round(self.images_per_request * _CYCLE)
        for number in range(count):
            images = (number + 1) * in_a_cycle // _CYCLE - number * in_a_cycle // _CYCLE
            words = self.prompt_words or (QUESTION_WORDS if images else PROMPT_WORDS)
            parts = [content.image(self.image_size) for _ in range(images)]
            queries.append(ask([*parts, content.text(words)], self.output_tokens))
        return queries

    async def specimens(
        self, model: Model, image_budget: str | int = "off", *, on_gpu: bool = False
    ) -> list[Specimen]:
        """One cycle of requests, prepared as a frontend would."""
        if model.pooling or "speech" in model.modalities:
            raise StartupError("plan sizes for chats, and this model does not chat")
        if self.images and "image" not in model.modalities:
            raise StartupError("this model takes no images, so leave --images out")
        tokenizer, specimens = model.load_tokenizer(), []
        adapter, context = model.load_adapter(tokenizer), model.shape.max_positions
        vocabulary = Vocabulary(tokenizer, model.shape.vocab_size)
        async with own_pipeline(model, adapter, image_budget, on_gpu=on_gpu) as media:
            builder = PromptBuilder(tokenizer, vocabulary, adapter, media, {})
            # The first cycle warms the frontend up.
            for query in self.queries(RandomContent(0), 2 * _CYCLE):
                parts = list(map(_as_asked, query.messages[0]["content"]))
                started = time.perf_counter()
                built = await builder.chat(Chat([Utterance("user", parts)]), "", context)
                tiles = {
                    key: await asset.load() if isinstance(asset, PendingTile) else asset
                    for key, asset in built.assets.items()
                    if isinstance(asset, PendingTile | TileData)
                }
                specimens.append(Specimen(built.prompt, tiles, time.perf_counter() - started))
        return specimens[_CYCLE:]

    @property
    def images_per_request(self) -> float:
        """As near to `images` as a cycle allows, but never none for some."""
        return max(round(self.images * _CYCLE), self.images > 0) / _CYCLE


def _as_asked(part: Part) -> str | MediaPart:
    if part["type"] == "text":
        return part["text"]
    return MediaPart("image_url", part["image_url"]["url"], param="--images")
