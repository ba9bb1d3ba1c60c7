"""Without a GPU, tests/kernels/test_triton.py runs the Triton cases under the interpreter."""

import math

import numpy as np
import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

from dynamo_mm.engine import sampler
from dynamo_mm.engine.grammar import ConstraintCompiler
from dynamo_mm.engine.noise import BatchNoise, RowNoise, _nucleus_floor
from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.kernels import staging
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.messages import Compute
from dynamo_mm.protocol.request import Generate, Prompt, Sampling, TranscriptRules
from tests.kernels.oracle import INTERPRETED

CPU = torch.device("cpu")
WIDTH = 301
PROMPT, OUTPUT = [5, 9, 9, 200], [7, 9, 7, 7, 30]
RULES = TranscriptRules(end=250, first_time=260, latest_first_time=270, never=(3,), never_first=())
EVERY_KIND = [
    {},
    {"temperature": 0.7, "seed": -5, "logprobs": 3},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.02, "seed": 2**62},
    {"grammar": "even", "temperature": 1.0, "logprobs": 0},
    {"repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": 0.3},
    {"logit_bias": ((4, 9.0), (8, 7.5)), "min_tokens": 9, "stop_token_ids": (4,)},
    {"transcript": RULES, "logprobs": 1},
]


class EvenTokens:
    def forbidden(self):
        return np.arange(WIDTH) % 2 == 1


def chunk(output=OUTPUT, **options):
    command = Compute(
        "job", "job", Prompt(np.array(PROMPT, np.int32)), Generate(Sampling(99, **options))
    )
    sequence = Sequence(command, 16, share_blocks=True)
    sequence.sampling, sequence.output = command.task.sampling, list(output)
    sequence.grammar = EvenTokens() if "grammar" in options else None
    return Chunk(sequence, sequence.known - 1, sequence.known, True)


def random_logits(rows, width=WIDTH):
    return torch.from_numpy(np.random.default_rng(0).normal(0, 2, (rows, width)).astype(np.float32))


class Subject:
    def __init__(self, device, noise):
        self.device, self.noise = device, noise

    def tokens(self, logits, chunks):
        sampled = sampler.sample(logits.to(self.device, copy=True), chunks, self.noise)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return sampled.read()

    def scores(self, logits, chunks):
        draws = [(each.sequence.sampling, each.end) for each in chunks]
        return self.noise(logits.to(self.device, copy=True), draws).cpu()


@pytest.fixture(params=["rows", *["triton"] * (INTERPRETED or torch.cuda.is_available())])
def subject(request):
    if request.param == "rows":
        return Subject(CPU, RowNoise(CPU))
    device = CPU if INTERPRETED else torch.device("cuda")
    return Subject(device, BatchNoise(device, WIDTH))


@pytest.mark.parametrize("width", [WIDTH, 9000])
def test_filters_keep_the_tokens_that_transformers_keeps(subject, width):
    settings = [
        (1.0, 1, 1.0, 0.0),
        (0.6, 40, 1.0, 0.0),
        (1.0, 0, 0.9, 0.0),
        (3.0, 0, 0.7, 0.0),
        (1.0, 0, 1e-6, 0.0),
        (0.8, 0, 1.0, 0.05),
        (1.3, 50, 0.6, 0.1),
        (1.0, width - 2, 1.0, 0.0),
        (1.0, width + 1, 1.0, 1.0),
    ]
    logits = random_logits(len(settings), width)
    logits[:, ::7] = -math.inf
    chunks = [chunk(temperature=t, top_k=k, top_p=p, min_p=m) for t, k, p, m in settings]
    kept = subject.scores(logits, chunks).isfinite()
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings):
        warpers = [
            tf.TemperatureLogitsWarper(temperature),
            tf.TopKLogitsWarper(top_k or width),
            *[tf.TopPLogitsWarper(top_p)] * (top_p < 1),
            tf.MinPLogitsWarper(min_p),
        ]
        expected = tf.LogitsProcessorList(warpers)(None, logits[row, None])
        assert torch.equal(kept[row], expected[0].isfinite()), settings[row]


def test_the_nucleus_does_not_depend_on_the_threads():
    def second_token_enters_at(logits):
        low, high = 0.0, 1.0
        for _ in range(32):
            middle = (low + high) / 2
            is_alone = _nucleus_floor(logits, middle) == 0
            low, high = (middle, high) if is_alone else (low, middle)
        return high

    rows, found, before = random_logits(16, 70_000), [], torch.get_num_threads()
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found.append([second_token_enters_at(row - row.max()) for row in rows])
    torch.set_num_threads(before)
    assert found[0] == found[1]


def test_a_grammar_compiles_for_a_model_with_fewer_tokens_than_its_tokenizer(checkpoint):
    model = open_model(checkpoint("llama"))
    tokenizer = model.load_tokenizer()
    tokenizer.add_tokens(["<unknown to the model>"])
    model.load_tokenizer = lambda: tokenizer
    grammar, _ = ConstraintCompiler(model).compile(Sampling(9, grammar='start: "x"'), [])
    assert np.flatnonzero(~grammar.forbidden()).tolist() == tokenizer.encode("x")


def test_tokens_that_tie_with_the_last_one_kept_are_kept(subject):
    logits = torch.tensor([[-2.0, 0, -2, -3, -2 - 2**-22, -2]] * 2)
    chunks = [chunk(temperature=1.0, top_k=2), chunk(temperature=1.0, top_p=0.7)]
    kept = subject.scores(logits, chunks).isfinite()
    assert kept[0].tolist() == [True, True, True, False, False, True]
    assert kept[1, [0, 1, 2, 3, 5]].tolist() == [True, True, True, False, True]


def test_draws_follow_the_softmax_and_are_independent(subject):
    # Each four tokens of a long row stand for one draw, since every token has its own noise.
    draws, logits = 4000, torch.tensor([0.0, 1.0, -1.0, 0.5])
    chunks = [
        chunk(temperature=0.7, seed=1),
        chunk(temperature=0.7, seed=2),
        chunk(temperature=0.7, seed=1 + 2**32),
        chunk([*OUTPUT, 1], temperature=0.7, seed=1),
    ]
    first, *others = subject.scores(logits.repeat(4, draws), chunks).view(4, draws, 4).argmax(-1)
    chances = (logits / 0.7).softmax(0)
    expected = draws * chances.outer(chances).flatten()
    for other in [*others, first.roll(1)]:
        counts = (4 * first + other).bincount(minlength=16)
        # Chi-squared with 15 degrees of freedom passes 45 once in 10,000 times.
        assert ((counts - expected) ** 2 / expected).sum() < 45


def test_the_noise_has_gumbels_upper_tail(subject):
    # In a real vocabulary, this tail decides which of the unlikely tokens is drawn.
    noise = subject.scores(torch.zeros(1, 40_000), [chunk(temperature=1.0)])[0]
    for level in (0, 2, 4, 5, 7):
        expected = len(noise) * -math.expm1(-math.exp(-level))
        assert abs((noise > level).sum() - expected) < 4 * math.sqrt(expected)


def test_a_row_does_not_depend_on_its_batch(subject):
    chunks = [chunk(**options) for options in EVERY_KIND * 2]
    logits = random_logits(len(chunks))
    together = subject.tokens(logits, chunks)
    assert together == [subject.tokens(logits[i, None], [c])[0] for i, c in enumerate(chunks)]
    assert together == subject.tokens(logits.flip(0), chunks[::-1])[::-1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about these values
def test_a_row_without_a_finite_score_fails_alone(subject):
    logits = random_logits(4)
    logits[0, 17], logits[1], logits[2, 40] = math.nan, -math.inf, math.inf
    chunks = [chunk(temperature=1.0, top_k=5, top_p=0.9, min_p=0.1)] * 4
    assert [token is None for token in subject.tokens(logits, chunks)] == [True, True, True, False]


def test_a_cpu_keeps_the_draws_of_earlier_releases():
    chunks = [chunk(temperature=2.0, top_p=0.95, seed=seed) for seed in range(-3, 3)]
    tokens = Subject(CPU, RowNoise(CPU)).tokens(random_logits(6), chunks)
    assert [token.token_id for token in tokens] == [173, 213, 44, 30, 64, 3]


def test_penalties_biases_and_masks_match_transformers():
    chunks = [
        chunk(repetition_penalty=1.7),
        chunk(grammar="even"),
        chunk(logit_bias=((4, 9.0), (8, -7.5)), repetition_penalty=0.5),
        chunk(min_tokens=6, stop_token_ids=(4, 11)),
        chunk(min_tokens=5, stop_token_ids=(4, 11), grammar="even"),
        chunk(presence_penalty=0.4, frequency_penalty=0.25),
    ]
    odd = tf.SuppressTokensLogitsProcessor(range(1, WIDTH, 2))
    processors = [
        [tf.RepetitionPenaltyLogitsProcessor(1.7)],
        [odd],
        [
            tf.RepetitionPenaltyLogitsProcessor(0.5),
            tf.SequenceBiasLogitsProcessor([[[4], 9.0], [[8], -7.5]]),
        ],
        [tf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 6, [4, 11])],
        [odd],
        [tf.SequenceBiasLogitsProcessor([[[7], -1.15], [[9], -0.65], [[30], -0.65]])],
    ]
    given, ids = random_logits(len(chunks)), torch.tensor([PROMPT + OUTPUT])
    logits = given.clone()
    sampler.sample(logits, chunks, RowNoise(CPU))
    for row, steps in enumerate(processors):
        expected = tf.LogitsProcessorList(steps)(ids, given[row, None])
        torch.testing.assert_close(logits[row], expected[0])


def test_logprobs_are_the_models_own(subject):
    chunks = [chunk(logprobs=2, logit_bias=((4, 50.0),)), chunk(), chunk(logprobs=0, temperature=9)]
    logits = random_logits(3)
    expected = logits.log_softmax(-1)
    biased, plain, hot = subject.tokens(logits, chunks)
    assert (biased.token_id, biased.logprob) == (4, pytest.approx(expected[0, 4].item()))
    values, ids = expected[0].topk(2)
    top = dict(zip(ids.tolist(), values.tolist(), strict=True))
    assert dict(biased.top_logprobs) == pytest.approx(top)
    assert plain.logprob is None
    assert (hot.logprob, hot.top_logprobs) == (pytest.approx(expected[2, hot.token_id].item()), ())


@pytest.mark.parametrize("token_id", [-1, WIDTH])
def test_an_id_outside_the_vocabulary_cannot_reach_another_row(token_id):
    chunks = [chunk(), chunk(logit_bias=((token_id, 5.0),)), chunk()]
    with pytest.raises(IndexError, match="outside the vocabulary"):
        sampler.sample(random_logits(3), chunks, RowNoise(CPU))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


def test_launches_do_not_grow_with_the_batch_and_none_reads_the_device(monkeypatch):
    # A meta tensor has no values, so whatever would wait for a GPU raises.
    triton_sampling = pytest.importorskip("dynamo_mm.kernels.cuda.sampling")
    monkeypatch.setattr(triton_sampling, "perturb", lambda logits, *_: logits.neg_())
    monkeypatch.setattr(staging, "_pinned", torch.clone)
    monkeypatch.setattr(sampler, "to_host", torch.clone)
    noise = BatchNoise(torch.device("meta"), WIDTH)

    def launches(copies):
        chunks = [chunk(**options) for options in EVERY_KIND * copies]
        with Operations() as operations:
            sampler.sample(torch.empty(len(chunks), WIDTH, device="meta"), chunks, noise)
        return operations.names

    assert launches(2) == launches(9)
    assert launches(2).count("aten.neg_.default") == 1
