"""Whisper with real weights. Piper's en_US-ljspeech-medium voice tells the story, and eSpeak NG
speaks the German.
"""

import asyncio
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import openai
import pytest
import schemathesis
import torch
import transformers as tf
from hypothesis import HealthCheck, Phase, given, settings
from safetensors.torch import load_file, save_file
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from dynamo_mm.models.download import fetch_model
from dynamo_mm.protocol.request import Token
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.speech import reading
from tests.api.test_openapi import CHECKS
from tests.media.test_audio import decode
from tests.models.driver import edit_json
from tests.support.local import TOPOLOGIES, local_deployment
from tests.support.sounds import RATE, encoded, placed, wav_bytes
from tests.support.waiting import wait_until

MODEL = "openai/whisper-tiny"
STORY = decode(Path(__file__).with_name("story.ogg").read_bytes())
WORDS = Path(__file__).with_name("story.txt").read_text()
GERMAN = decode(Path(__file__).with_name("german.ogg").read_bytes())
CLIPS = [STORY[: 6 * RATE], STORY[10 * RATE : 14 * RATE]]
AS_IT_IS = {"add_special_tokens": False}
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


@pytest.fixture
def prompts(served, monkeypatch):
    """What the workers are asked: the samples of each prompt, and its text before the start."""
    asked, submit = [], served.router.submit
    tokenizer = tf.AutoTokenizer.from_pretrained(fetch_model(MODEL))

    def note(prompt, tiles, choices, **more):
        (tile,) = tiles.values()
        text = tokenizer.decode(prompt.token_ids[1536:]).partition("<|startoftranscript|>")[0]
        asked.append((tile.pixels, text.removeprefix("<|startofprev|>")))
        return submit(prompt, tiles, choices, **more)

    monkeypatch.setattr(served.router, "submit", note)
    return asked


def spaced(*parts, hiss=0):
    """Samples, and between them pauses of so many seconds."""
    noise = partial(np.random.default_rng(0).normal, 0, hiss)
    sounds = [part if np.ndim(part) else noise(int(part * RATE)) for part in parts]
    return np.concatenate(sounds).astype(np.int16)


def cues(subtitles):
    """The start, end and lines of each."""
    found = re.findall(r"00:(\d\d):(\S+) --> 00:(\d\d):(\S+)\n(.+?)\n\n", subtitles, re.S)
    seconds = [[float(number.replace(",", ".")) for number in cue[:4]] for cue in found]
    return [
        (60 * a + b, 60 * c + d, cue[4].split("\n"))
        for (a, b, c, d), cue in zip(seconds, found, strict=True)
    ]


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
            assert " ".join(word.word for word in reply.words) == reply.text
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
    assert " ".join(word.word for word in plain.words) == plain.text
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


@pytest.mark.parametrize("hiss", [0, 30, 3000])
def test_silence_and_noise_have_no_words_and_are_not_encoded(served, prompts, hiss):
    assert transcribe(served, spaced(40, hiss=hiss)).text == ""
    assert not prompts


def test_only_speech_is_encoded_and_tells_the_language(served, prompts):
    reply = transcribe(served, spaced(35, GERMAN, 70, GERMAN, 40, hiss=30), **WITH_WORDS)
    assert reply.language == "german"
    assert reply.text.count("Damen und Herren") == 2
    assert max(len(samples) for samples, _ in prompts) < len(GERMAN) + RATE
    starts = [word.start for word in reply.words if word.word == "Guten"]
    assert starts == pytest.approx([35, 105 + len(GERMAN) / RATE], abs=0.2)


def test_faint_speech_after_loud_speech_is_kept(served):
    reply = transcribe(served, spaced(CLIPS[1], 5, CLIPS[0] // 200))
    assert "lighthouse stood at the end of a narrow road" in reply.text


@pytest.mark.parametrize(("kind", "route"), [("srt", "transcriptions"), ("vtt", "translations")])
def test_cues_cover_only_speech_in_short_lines_at_the_files_times(served, kind, route):
    sound = spaced(3, STORY[: 3 * RATE], 2.5, STORY[3 * RATE : 10 * RATE], 6)
    content = placed(sound, "matroska", "aac", lambda time: time + 9, pictures=range(30))
    found = cues(
        getattr(served.client.audio, route).create(model="test", file=content, response_format=kind)
    )
    assert found[0][0] == pytest.approx(12, abs=0.3)
    for start, end, lines in found:
        assert 11.8 < start < end < 15.2 or 17.3 < start < end < 24.7
        assert len(lines) <= 2 and max(map(len, lines)) <= 42
    assert likeness(" ".join(line for *_, lines in found for line in lines), WORDS[:170]) > 0.8


def test_a_piece_is_read_after_the_prompt_and_again_after_the_text_before(served, prompts):
    transcribe(served, spaced(CLIPS[0], 5, GERMAN), language="en", prompt="A tale.")
    assert prompts[0][1] == " A tale."
    first, *later = (text for samples, text in prompts if len(samples) != len(prompts[0][0]))
    assert first == " A tale."
    assert any(text.startswith(" A tale.") and "end of a narrow road" in text for text in later)


def test_first_readings_fill_a_batch_and_are_the_drafts_of_the_second(served, monkeypatch):
    asked, complete = [], Run.complete

    async def note(run, backend, built, samplings):
        has_context = built.prompt.length > 1540
        asked.append((has_context, bool(built.prompt.hints)))
        if len(asked) == 1:
            await asyncio.to_thread(wait_until, lambda: len(asked) > 2)
        return await complete(run, backend, built, samplings)

    monkeypatch.setattr(Run, "complete", note)
    transcribe(served, spaced(CLIPS[0], 4, CLIPS[1], 4, GERMAN), language="en")
    assert asked[:3] == [(False, False)] * 3
    assert (True, True) in asked and (True, False) not in asked


@pytest.mark.parametrize(
    ("old", "new", "is_taken"),
    [
        (" village", " Villedge", True),
        (" village", " village and the lighthouse keeper slept", False),
        (" failed in the whole", "", False),
    ],
)
def test_the_text_before_may_respell_words_but_not_add_or_drop_them(
    served, monkeypatch, old, new, is_taken
):
    sound, complete, changed = spaced(CLIPS[0], 5, CLIPS[1]), Run.complete, []
    encode = partial(tf.AutoTokenizer.from_pretrained(fetch_model(MODEL)).encode, **AS_IT_IS)

    async def misread(run, backend, built, samplings):
        if not built.prompt.hints:
            return await complete(run, backend, built, samplings)
        ids, before, after = (
            "".join(map(chr, each))
            for each in (built.prompt.hints[0].tokens, encode(old), encode(new))
        )
        changed.append(before in ids)
        return [[Token(ord(each), None, -0.1) for each in ids.replace(before, after)]], None

    monkeypatch.setattr(reading, "_SURE", 0.0)
    monkeypatch.setattr(Run, "complete", misread)
    text = transcribe(served, sound, language="en").text
    assert any(changed)
    assert (old not in text or bool(new and new in text)) == is_taken


def test_the_last_phrase_of_a_long_piece_is_written_in_the_same_reading(served, prompts):
    """Left to itself, the model ends the first of these two pieces a phrase early."""
    assert likeness(transcribe(served, STORY[RATE:], language="en").text, WORDS) > 0.9
    assert len({samples.tobytes() for samples, _ in prompts}) == 2


def test_a_piece_that_repeats_itself_is_not_shown_to_the_next(served, prompts):
    refrain = np.tile(STORY[: 3 * RATE], 4)
    reply = transcribe(served, spaced(refrain, 5, CLIPS[1]), response_format="verbose_json")
    assert reply.segments[0].compression_ratio > 2.4
    assert not any(text for _, text in prompts)
    assert "the power failed in the whole village" in reply.text


def test_a_transcript_is_the_same_in_another_topology_and_through_a_death(served):
    sound = spaced(CLIPS[0], 4, STORY[6 * RATE : 10 * RATE], 4, CLIPS[1], 4, STORY[-4 * RATE :])
    *_, wanted = transcribe(served, sound, stream=True, **WITH_WORDS)
    with local_deployment(fetch_model(MODEL), {"aggregated": 2}) as other:
        events = transcribe(other, sound, stream=True, **WITH_WORDS)
        next(events)

        def busy():
            return [worker for worker in other.workers.values() if worker.server.stats.running]

        wait_until(lambda: [worker.kill() for worker in busy()[:1]])
        *_, done = events
    assert (done.text, done.words) == (wanted.text, wanted.words)


def with_another_language(folder):
    """As large-v3 has, which moves the tokens of the tasks and the times."""
    shutil.copytree(fetch_model(MODEL), folder)
    tensors, name = load_file(folder / "model.safetensors"), "model.decoder.embed_tokens.weight"
    tensors[name] = torch.cat([tensors[name][:50358], tensors[name][50357:]])
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config | {"vocab_size": len(tensors[name])})
    return folder


@pytest.mark.usefixtures("cheap_drafts")
def test_another_whisper_drafts_and_changes_nothing(served, tmp_path):
    engine = {"draft_model": str(with_another_language(tmp_path / "draft")), "drafts": False}
    # Or the clock would decide how long a draft is, and so how much of it one miss wastes.
    engine |= {"max_draft_tokens": 2, "token_gap_target_ms": 0}
    with local_deployment(fetch_model(MODEL), "split", engine=engine) as drafting:
        subtitles = transcribe(drafting, STORY[: 25 * RATE], response_format="srt")
        stats = drafting.workers["decode-0"].engine.stats()
    assert subtitles == transcribe(served, STORY[: 25 * RATE], response_format="srt")
    assert stats.accepted_tokens > 0.9 * stats.drafted_tokens > 20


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


def test_an_uploaded_recording_is_transcribed_by_its_id(served):
    client = served.client
    file = client.files.create(file=wav_bytes(CLIPS[1]), purpose="user_data")
    heard = httpx2.post(f"{served.url}/v1/audio/transcriptions", files={"file_id": (None, file.id)})
    assert heard.json()["text"] == transcribe(served, CLIPS[1]).text
    with pytest.raises(openai.BadRequestError, match="either file or file_id"):
        transcribe(served, CLIPS[1], extra_body={"file_id": file.id})
