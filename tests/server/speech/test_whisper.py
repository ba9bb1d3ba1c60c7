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

from dynamo_mm.models.loading.download import fetch_model
from tests.media.test_audio import decode
from tests.server.test_openapi import CHECKS
from tests.support.local import TOPOLOGIES, local_deployment
from tests.support.sounds import RATE, encoded, wav_bytes

MODEL = "openai/whisper-tiny"
STORY = decode(Path(__file__).with_name("story.ogg").read_bytes())
WORDS = Path(__file__).with_name("story.txt").read_text()
CLIPS = [STORY[: 6 * RATE], STORY[10 * RATE : 14 * RATE]]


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
        replies = pool.map(partial(transcribe, served, response_format="verbose_json"), CLIPS)
        for reply, (text, logprob) in zip(replies, expected, strict=True):
            first = [segment for segment in reply.segments if segment.seek == 0]
            assert "".join(segment.text for segment in first).strip() == text
            assert first[0].avg_logprob == pytest.approx(logprob, abs=1e-3)
            assert reply.language == "english"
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


def test_silence_has_no_words(served):
    assert transcribe(served, np.zeros(40 * RATE, np.int16)).text == ""


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"", {}, "empty"),
        (b"not sound", {}, "not readable"),
        (CLIPS[0], {"language": "Klingon"}, "Klingon"),
        (CLIPS[0], {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (CLIPS[0], {"stream": True}, "stream"),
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
