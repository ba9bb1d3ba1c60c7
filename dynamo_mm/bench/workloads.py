"""The named workloads and the custom loads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dynamo_mm.bench import batches, documents, goodput, jobs, live, returning, scored, storing
from dynamo_mm.bench.content import Part, RandomContent
from dynamo_mm.bench.plan import Dialogue, LoadPlan, Message, Query, User, ask
from dynamo_mm.bench.replay import TraceReplay
from dynamo_mm.bench.results import Headline, ServerInfo, SweepPoint, Targets, WorkloadInfo

PROMPT_WORDS = 110
QUESTION_WORDS = 8
# More than one, or a split deployment could answer without its decode stage.
SHORT_ANSWER_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    info: WorkloadInfo
    plan: Callable[[RandomContent], LoadPlan]
    suits_baseline: bool = False
    # For one whose requests depend on the replies; `plan` is then its warm-up. It gets the repeat.
    dialogue: Callable[[RandomContent, ServerInfo, Targets, int], Dialogue] | None = None


def _ask_about(content: RandomContent, media: Part, max_tokens: int = SHORT_ANSWER_TOKENS) -> Query:
    return ask([media, content.text(QUESTION_WORDS)], max_tokens)


def _streams(content: RandomContent, count: int, max_tokens: int) -> LoadPlan:
    return LoadPlan([User([ask([content.text(PROMPT_WORDS)], max_tokens)]) for _ in range(count)])


def _long_prompt(content: RandomContent) -> LoadPlan:
    return LoadPlan([User([ask([content.text(2000)], SHORT_ANSWER_TOKENS)])])


def _prefill(content: RandomContent) -> LoadPlan:
    long, brief = (ask([content.text(words)], SHORT_ANSWER_TOKENS) for words in (500, 8))
    return LoadPlan([User([long])], brief=brief)


def _photo(content: RandomContent) -> LoadPlan:
    brief = ask([content.text(QUESTION_WORDS)], SHORT_ANSWER_TOKENS)
    return LoadPlan([User([_ask_about(content, content.image((600, 400)))])], brief=brief)


def _restart(content: RandomContent) -> LoadPlan:
    return LoadPlan([User([ask([content.text(QUESTION_WORDS)], 1)])], upset="restart")


def _image_1(content: RandomContent) -> LoadPlan:
    return LoadPlan([User([_ask_about(content, content.image())])])


def _image_4(content: RandomContent) -> LoadPlan:
    return LoadPlan(
        [User([_ask_about(content, content.image(), 64)]) for _ in range(8)], concurrency=4
    )


def _image_again(content: RandomContent) -> LoadPlan:
    image = content.image()
    first, *again = (_ask_about(content, image) for _ in range(6))
    return LoadPlan([User(again)], primer=LoadPlan([User([first])]))


def _interference(content: RandomContent) -> LoadPlan:
    images = [
        User([_ask_about(content, content.image())], start_s=2 + 1.5 * index, background=True)
        for index in range(6)
    ]
    return LoadPlan(_streams(content, 4, 1024).users + images)


def _arriving(content: RandomContent, requests: list[Query], rate: float) -> LoadPlan:
    # A Poisson process with a given number of arrivals is uniform over its window. Fixing
    # the window keeps a short run from offering a rate far from the one asked for.
    starts = sorted(content.random.uniform(0, len(requests) / rate, len(requests)))
    return LoadPlan(
        [User([request], start) for request, start in zip(requests, starts, strict=True)]
    )


def mixed_queries(content: RandomContent, count: int) -> list[Query]:
    return [
        _ask_about(content, content.image(), 64)
        if number % 2
        else ask([content.text(PROMPT_WORDS)], 64)
        for number in range(count)
    ]


def _mixed(content: RandomContent) -> LoadPlan:
    return _arriving(content, mixed_queries(content, 20), rate=1)


def _video_1(content: RandomContent) -> LoadPlan:
    return LoadPlan([User([_ask_about(content, content.video())])])


def _chat(content: RandomContent) -> LoadPlan:
    return LoadPlan([_conversation(content) for _ in range(6)], concurrency=3)


def _conversation(content: RandomContent) -> User:
    requests = [_ask_about(content, content.image(), 32)]
    for _ in range(3):
        # Earlier answers are made up, so that every server gets the same history.
        turn: list[Message] = [
            {"role": "assistant", "content": content.words(32)},
            {"role": "user", "content": [content.text(QUESTION_WORDS)]},
        ]
        requests.append(Query(requests[-1].messages + turn, 32))
    return User(requests)


def _adapters(content: RandomContent) -> LoadPlan:
    chats = [user.requests[0] for user in _streams(content, 16, 128).users]
    numbered = [replace(c, adapter=n) for n, c in enumerate(chats) if isinstance(c, Query)]
    return LoadPlan([User([chat]) for chat in numbered])


def _tenants(content: RandomContent, heavy: str | None) -> LoadPlan:
    """`heavy` is the tenant of the burst, if there is one."""
    light = [
        User([ask([content.text(PROMPT_WORDS)], 16)], 3 + 2 * number, tenant="light")
        for number in range(12)
    ]
    burst = [
        User([ask([content.text(PROMPT_WORDS)], 32)], number / 50, background=True, tenant=heavy)
        for number in range(150)
        if heavy
    ]
    return LoadPlan(light + burst)


def _named(
    name: str,
    headline: Headline,
    plan: Callable[[RandomContent], LoadPlan],
    *,
    suits_baseline: bool = False,
) -> Workload:
    return Workload(WorkloadInfo(name=name, headline=headline), plan, suits_baseline)


STANDARD = [
    _named(
        "decode_1",
        "decode_tokens_per_s",
        partial(_streams, count=1, max_tokens=128),
        suits_baseline=True,
    ),
    _named("decode_16", "output_tokens_per_s", partial(_streams, count=16, max_tokens=128)),
    _named("long_prompt", "first_token_p50_ms", _long_prompt, suits_baseline=True),
    _named("image_1", "first_token_p50_ms", _image_1, suits_baseline=True),
    _named("image_4", "requests_per_s", _image_4),
    _named("image_again", "first_token_p50_ms", _image_again, suits_baseline=True),
    _named("interference", "gap_p999_ms", _interference),
]
NAMED = {
    workload.info.name: workload
    for workload in [
        *STANDARD,
        _named("mixed", "goodput_per_s", _mixed),
        _named("video_1", "first_token_p50_ms", _video_1),
        # The mean, because a median hides the turns that went to a worker without the image.
        _named("chat", "first_token_mean_ms", _chat),
        _named("questions", "decode_tokens_per_s", jobs.questions),
        _named("prediction", "decode_tokens_per_s", jobs.prediction),
        _named("useless_prediction", "decode_tokens_per_s", jobs.useless_prediction),
        _named("receipt", "decode_tokens_per_s", jobs.receipt),
        _named("adapters", "output_tokens_per_s", _adapters),
        _named("tenants", "first_token_p99_ms", partial(_tenants, heavy="heavy")),
        _named("tenants_idle", "first_token_p99_ms", partial(_tenants, heavy=None)),
        _named("tenants_unfair", "first_token_p99_ms", partial(_tenants, heavy="light")),
        _named("prefill", "prefill_tokens_per_s", _prefill),
        _named("document", "first_token_p50_ms", returning.document),
        _named("conversations", "first_token_mean_ms", returning.conversations),
        _named("never_again", "requests_per_s", returning.never_again),
        _named("photo", "first_token_p50_ms", _photo),
        _named("embeddings", "texts_per_s", scored.embeddings),
        _named("batch", "lines_per_s", batches.batched),
        *(
            _named(f"unbatched_{n}", "requests_per_s", partial(batches.unbatched, concurrency=n))
            for n in (16, 64, 256)
        ),
        _named("beside_nothing", "first_token_p50_ms", partial(batches.beside, lines=0)),
        _named("beside_batch", "first_token_p50_ms", partial(batches.beside, lines=4096)),
        _named(
            "beside_images",
            "first_token_p50_ms",
            partial(batches.beside, lines=256, with_images=True),
        ),
        *(
            _named(f"lines_{n}", "lines_per_s", partial(batches.large, lines=n))
            for n in (5000, 50000)
        ),
        _named("camera", "question_ms", live.camera),
        _named("frames", "first_token_p50_ms", live.frames_with_question),
        _named("perplexity", "perplexity", scored.perplexity),
        Workload(
            WorkloadInfo(name="storing", headline="storing_ms"),
            storing.pairs,
            dialogue=lambda content, *_: storing.compare(content),
        ),
    ]
}
OF_A_SUITE = {
    workload.info.name: workload
    for workload in [
        _named("restart", "first_token_p50_ms", _restart),
        _named("known_document", "first_token_p50_ms", returning.known_document),
        _named("known_photo", "first_token_p50_ms", returning.known_photo),
        _named("killed", "gap_max_ms", lambda c: replace(_streams(c, 1, 256), upset="kill")),
        _named("frozen", "gap_max_ms", lambda c: replace(_streams(c, 1, 256), upset="suspend")),
    ]
}
OF_A_RECORDING: dict[str, tuple[Headline, Callable[[Path, RandomContent], LoadPlan]]] = {
    "speech": ("sound_s_per_s", scored.speech),
    "talk": ("transcript_ms", live.talk),
    "hour": ("question_ms", live.hour),
}
OF_A_DOCUMENT = ("pages", "pages_in_turn")


def of_document(name: str, document: Path, prompt: str) -> Workload:
    in_turn = name == "pages_in_turn"
    plan = partial(jobs.pages, document, prompt, in_turn=in_turn)
    return _named(name, "decode_tokens_per_s" if in_turn else "requests_per_s", plan)


def of_folder(name: str, folder: Path) -> Workload:
    return _named(name, "pages_per_s", partial(documents.convert_folder, folder))


def of_recording(name: str, recording: Path) -> Workload:
    headline, plan = OF_A_RECORDING[name]
    return _named(name, headline, partial(plan, recording))


def of_goodput(
    queries: Callable[[RandomContent, int], list[Query]] = mixed_queries,
    requests: int = goodput.LEAST_REQUESTS,
) -> Workload:
    return Workload(
        WorkloadInfo(name="goodput", headline="highest_rate_per_s"),
        lambda content: LoadPlan([User([query]) for query in queries(content, 4)]),
        dialogue=lambda content, _, *rest: goodput.search(queries, requests, content, *rest),
    )


def of_trace(replay: TraceReplay) -> Workload:
    return Workload(
        WorkloadInfo(name="replay", headline="hit_percent"),
        partial(_streams, count=1, max_tokens=8),
        dialogue=lambda content, server, *_: replay.play(content, server),
    )


@dataclass(frozen=True)
class CustomLoad:
    requests: int = 32
    prompt_words: int = PROMPT_WORDS
    output_tokens: int = 64
    images: int = 0
    repeated_images: float = 0.0

    def at(self, point: SweepPoint) -> Workload:
        info = WorkloadInfo(
            name=f"{point.axis}={point.value:g}",
            headline="goodput_per_s" if point.axis == "rate" else "output_tokens_per_s",
            point=point,
            settings=vars(self),
        )
        return Workload(info, partial(self._plan, point))

    def queries(self, content: RandomContent, count: int) -> list[Query]:
        images = replace(self, requests=count)._draw_images(content)
        return [
            ask([*shown, content.text(self.prompt_words)], self.output_tokens) for shown in images
        ]

    def _plan(self, point: SweepPoint, content: RandomContent) -> LoadPlan:
        requests = self.queries(content, self.requests)
        if point.axis == "concurrency":
            return LoadPlan([User([request]) for request in requests], concurrency=int(point.value))
        return _arriving(content, requests, point.value)

    def _draw_images(self, content: RandomContent) -> list[list[Part]]:
        """Each request's images. A repeated image is one that an earlier request showed."""
        total = self.requests * self.images
        can_repeat = content.random.permutation(range(self.images, total))
        repeats = set(can_repeat[: round(total * self.repeated_images)])
        known: list[Part] = []
        drawn = []
        for request in range(self.requests):
            count = sum(request * self.images + slot in repeats for slot in range(self.images))
            old = [known[index] for index in content.random.permutation(len(known))[:count]]
            new = [content.image() for _ in range(self.images - count)]
            known += new
            drawn.append(old + new)
        return drawn
