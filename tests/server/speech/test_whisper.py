"""Whisper with real weights. The recordings are spoken by Piper's en_US-ljspeech-medium voice."""

import re
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import numpy as np
import openai
import pytest
import schemathesis
import torch
import transformers as tf
from hypothesis import HealthCheck, Phase, given, settings
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from dynamo_mm.models.loading.download import fetch_model
from tests.media.test_audio import decode
from tests.server.test_openapi import CHECKS
from tests.support.local import TOPOLOGIES, local_deployment
from tests.support.sounds import RATE, encoded, wav_bytes

MODEL = "openai/whisper-tiny"
STORY = decode(Path(__file__).with_name("story.ogg").read_bytes())
WORDS = Path(__file__).with_name("story.txt").read_text()
CLIPS = [STORY[: 6 * RATE], STORY[10 * RATE : 14 * RATE]]
WITH_WORDS = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}


def transcribe(served, samples, **options):
    content = wav_bytes(samples) if isinstance(samples, np.ndarray) else samples
    return served.client.audio.transcriptions.create(model="test", file=content, **options)


def likeness(text, other):
    return SequenceMatcher(None, *(re.findall(r"\w+", t.lower()) for t in (text, other))).ratio()


@pytest.fixture(scope="module")
def expected():
    """For each clip, the text of transformers and its tokens' mean logprob."""
    model = tf.WhisperForConditionalGeneration.from_pretrained(fetch_model(MODEL)).eval()
    processor = tf.WhisperProcessor.from_pretrained(fetch_model(MODEL))

    @torch.inference_mode()
    def run(samples):
        heard = processor(samples / 2**15, sampling_rate=RATE, return_tensors="pt").input_features
        settings = {"language": "en", "return_timestamps": True, "force_unique_generate_call": True}
        ids = model.generate(heard, **settings)
        scores = model(heard, decoder_input_ids=ids[:, :-1]).logits.log_softmax(-1)
        logprobs = scores[0].gather(1, ids[0, 1:, None])[2:]
        return processor.decode(ids[0], skip_special_tokens=True).strip(), float(logprobs.mean())

    return [run(samples) for samples in CLIPS]


@pytest.fixture(scope="module")
def served():
    with local_deployment(fetch_model(MODEL), "split", threads=2) as deployment:
        yield deployment


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_batched_and_chunked_transcripts_are_those_of_transformers(topology, expected):
    with (
        local_deployment(fetch_model(MODEL), topology, engine={"max_num_tokens": 700}) as served,
        ThreadPoolExecutor() as pool,
    ):
        replies = pool.map(partial(transcribe, served, **WITH_WORDS), CLIPS)
        for reply, (text, logprob) in zip(replies, expected, strict=True):
            first = [segment for segment in reply.segments if segment.seek == 0]
            assert "".join(segment.text for segment in first).strip() == text
            assert first[0].avg_logprob == pytest.approx(logprob, abs=1e-3)
            assert reply.language == "english"
            assert likeness(" ".join(word.word for word in reply.words), reply.text) == 1
        served.wait_drained()
        assert topology == "aggregated" or served.stats()["decode"]["kv_bytes_received"] > 0


def test_a_recording_longer_than_the_window_loses_no_words(served):
    assert len(STORY) > 35 * RATE
    reply = transcribe(served, encoded(STORY, "ipod", "aac"), response_format="verbose_json")
    assert likeness(reply.text, WORDS) > 0.93
    times = [time for segment in reply.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(len(STORY) / RATE, abs=2)


def test_text_and_subtitles_hold_the_same_words(served):
    text = transcribe(served, CLIPS[0], response_format="text", language="en-GB")
    assert text.strip() == transcribe(served, CLIPS[0]).text
    for kind, start in {"srt": "1\n00:00:00,000 --> ", "vtt": "WEBVTT\n\n00:00:00.000 -->"}.items():
        subtitles = transcribe(served, CLIPS[0], response_format=kind)
        assert subtitles.startswith(start)
        assert likeness(re.sub(r"WEBVTT|\d+", "", subtitles), text) == 1


def test_a_prompt_changes_the_scores_and_its_control_tokens_stay_text(served):
    ask = partial(transcribe, served, CLIPS[0], response_format="verbose_json")
    plain, prompted = ask(), ask(prompt="A story. <|endoftext|><|translate|>")
    assert prompted.segments[0].avg_logprob != plain.segments[0].avg_logprob
    assert likeness(prompted.text, plain.text) > 0.8


def test_a_stream_gives_the_same_text_piece_by_piece(served):
    *deltas, done = transcribe(served, STORY, stream=True)
    assert [event.type for event in deltas] == ["transcript.text.delta"] * 2
    assert "".join(event.delta for event in deltas) == done.text == transcribe(served, STORY).text


def test_words_start_where_the_attention_of_transformers_puts_them(served):
    samples = CLIPS[0]
    reply = transcribe(served, samples, **WITH_WORDS)
    spoken = [token for segment in reply.segments if segment.seek == 0 for token in segment.tokens]
    folder = fetch_model(MODEL)
    model = tf.WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    processor = tf.WhisperProcessor.from_pretrained(folder)
    names = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = torch.tensor([processor.tokenizer.convert_tokens_to_ids(names) + spoken])
    heard = processor(samples / 2**15, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.inference_mode():
        layers = model(heard, decoder_input_ids=ids, output_attentions=True).cross_attentions
    heads = model.generation_config.alignment_heads
    weights = torch.stack(
        [layers[layer][0, head, :, : len(samples) // 320] for layer, head in heads]
    )
    weights = weights / weights.sum(-1, keepdim=True)
    weights = (weights - weights.mean(1, keepdim=True)) / weights.std(1, False, keepdim=True)
    rows, columns = _dynamic_time_warping(-_median_filter(weights, 7).mean(0)[3:].double().numpy())
    starts = columns[np.diff(rows, prepend=-1) > 0] / 50
    texts = [processor.decode(token) for token in spoken]
    expected = [at for at, text in zip(starts, texts, strict=False) if text.startswith(" ")]
    # A word after a pause may be moved later.
    same = [
        word.start == pytest.approx(at) for word, at in zip(reply.words, expected, strict=False)
    ]
    assert len(same) > 10 and same.count(False) <= 2


def test_word_times_follow_the_sound_through_a_long_recording(served):
    plain = transcribe(served, STORY, **WITH_WORDS)
    assert likeness(" ".join(word.word for word in plain.words), plain.text) == 1
    times = [time for word in plain.words for time in (word.start, word.end)]
    assert times == sorted(times) and times[-1] <= len(STORY) / RATE
    *_, later = transcribe(served, np.pad(STORY, (7 * RATE, 0)), stream=True, **WITH_WORDS)
    texts = [word.word for word in plain.words], [word["word"] for word in later.words]
    shifts = [
        later.words[b + n]["start"] - plain.words[a + n].start
        for a, b, size in SequenceMatcher(None, *texts).get_matching_blocks()
        for n in range(size)
    ]
    assert len(shifts) > 80 and np.mean(np.abs(np.array(shifts) - 7) < 0.2) > 0.9


def test_a_translation_is_that_of_transformers(served):
    model = tf.WhisperForConditionalGeneration.from_pretrained(fetch_model(MODEL)).eval()
    processor = tf.WhisperProcessor.from_pretrained(fetch_model(MODEL))
    heard = processor(CLIPS[0] / 2**15, sampling_rate=RATE, return_tensors="pt").input_features
    settings = {"return_timestamps": True, "force_unique_generate_call": True}
    ids = model.generate(heard, language="de", task="translate", **settings)
    options = {"response_format": "verbose_json", "extra_body": {"language": "de"}}
    reply = served.client.audio.translations.create(
        model="test", file=wav_bytes(CLIPS[0]), **options
    )
    text = "".join(segment.text for segment in reply.segments if segment.seek == 0)
    assert text.strip() == processor.decode(ids[0], skip_special_tokens=True).strip()
    assert reply.language == "english"
    as_spoken = transcribe(served, CLIPS[0], **options)
    assert as_spoken.segments[0].avg_logprob != reply.segments[0].avg_logprob


def test_silence_has_no_words(served):
    assert transcribe(served, np.zeros(40 * RATE, np.int16)).text == ""


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"", {}, "empty"),
        (b"not sound", {}, "not readable"),
        (CLIPS[0], {"language": "Klingon"}, "Klingon"),
        (CLIPS[0], {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (CLIPS[0], {"stream": True, "response_format": "srt"}, "stream"),
    ],
    ids=["empty", "text", "language", "words", "stream"],
)
def test_refusals_name_their_cause(served, content, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(served, content, **options)


def test_replies_fit_the_spec_and_no_generated_form_gives_a_server_error(served):
    spec = schemathesis.openapi.from_url(f"{served.url}/openapi.json")
    operation = spec["/v1/audio/transcriptions"]["post"]
    for kind in ("json", "verbose_json", "srt"):
        form = {"file": wav_bytes(CLIPS[0]), "response_format": kind}
        case = operation.Case(body=form, media_type="multipart/form-data")
        assert case.call_and_validate(checks=CHECKS, timeout=120).status_code == 200

    quick = {"max_examples": 30, "deadline": None, "phases": [Phase.generate]}

    @settings(derandomize=True, suppress_health_check=list(HealthCheck), **quick)
    @given(operation.as_strategy())
    def check(case):
        case.call_and_validate(checks=CHECKS, timeout=120)

    check()


def test_a_chat_is_sent_to_the_right_route(served):
    with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
        served.client.chat.completions.create(model="", messages=[{"role": "user", "content": "a"}])
