"""A real server with a chat model in P/D, Whisper and a voice."""

import base64
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import openai
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect

from dynamo_mm.cli.main import main
from dynamo_mm.client import transcripts
from dynamo_mm.media.pcm import Resampler, from_g711
from dynamo_mm.models.voices import open_voice
from tests.api.live.talking import HEARD, frame, talking
from tests.api.speech.test_whisper import STORY, WORDS, likeness
from tests.api.test_playground import launched, opened
from tests.media.test_audio import decode
from tests.support.server import PROGRAM, running
from tests.support.sounds import RATE, wav_bytes
from tests.support.waiting import wait_until

LIVE = Path(__file__).parents[3] / "launch/live.yaml"
PAUSE = np.zeros(RATE, np.int16)
SENTENCES = "The kettle has boiled, so come in. We have fresh bread and hot coffee."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    chat, ears, voice = yaml.safe_load(LIVE.read_text())["models"]
    chat |= {"prefill": 1, "decode": 1, "disaggregation-strategy": "prefill_first"}
    file = tmp_path_factory.mktemp("live") / "live.yaml"
    # Without its noise, so that Whisper always hears the same.
    found, quiet = open_voice(voice["model"]), file.with_name("quiet.onnx")
    quiet.symlink_to(found.file)
    settings = found.settings | {"inference": {"noise_scale": 0, "noise_w": 0}}
    Path(f"{quiet}.json").write_text(json.dumps(settings))
    voice = {"model": str(quiet), "served-model-name": voice["model"]}
    file.write_text(yaml.safe_dump({"models": [chat, ears, voice]}))
    with running([PROGRAM, "serve", "--config", file, "--port", 0]) as server:
        yield server


def heard(server, content):
    content = wav_bytes(content) if isinstance(content, np.ndarray) else content
    return server.client.audio.transcriptions.create(model="", file=content).text


def spoken(server, text, **options):
    return server.client.audio.speech.create(model="", voice="alloy", input=text, **options).content


def is_idle(server):
    metrics = server.client.get(f"{server.url}/metrics", cast_to=str)
    counts = re.findall(r"(?m)^dynamo_frontend_inflight_requests{.* (.*)", metrics)
    return {*map(float, counts)} == {0}


def kill(server, model):
    [worker] = [w for w in server.workers() if model in w["model"] and w["role"] != "prefill"]
    os.kill(worker["pid"], signal.SIGKILL)
    return worker["pid"]


def test_speech_comes_in_each_format_and_says_its_text(server):
    for kind in ("mp3", "opus", "aac", "flac", "wav", "pcm"):
        content = spoken(server, SENTENCES, response_format=kind)
        content = wav_bytes(np.frombuffer(content, np.int16), 24000) if kind == "pcm" else content
        assert likeness(heard(server, content), SENTENCES) > 0.8, kind
    assert len(decode(spoken(server, SENTENCES, speed=2))) < 0.8 * len(decode(content))
    *deltas, done = map(
        json.loads, re.findall(rb"data: (.*)", spoken(server, SENTENCES, stream_format="sse"))
    )
    assert len(deltas) >= 3 and done["usage"]["input_tokens"] == len(SENTENCES)
    assert len(decode(b"".join(base64.b64decode(each["audio"]) for each in deltas))) > 2 * RATE
    assert decode(spoken(server, "... \x01\x00 [[?]] 😀 東京 " + "9" * 400, speed=4)).any()


@pytest.mark.parametrize("wrong", [{"voice": "nobody"}, {"instructions": "Sing."}, {"input": " "}])
def test_speech_names_a_mistake(server, wrong):
    with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
        server.client.audio.speech.create(**{"model": "", "voice": "", "input": "Hi"} | wrong)


def test_a_voice_refuses_the_other_routes(server):
    voice = {"model": "piper:en_US-ljspeech-medium"}
    for path, body in [("tokenize", {"prompt": "a"}), ("v1/completions", {"prompt": "a"})]:
        with pytest.raises(openai.BadRequestError, match="/v1/audio/speech"):
            server.client.post(f"{server.url}/{path}", body=voice | body, cast_to=object)
    assert server.client.post(f"{server.url}/api/show", body=voice, cast_to=object)["details"]


def test_words_arrive_during_a_turn_and_end_as_those_of_its_file(server):
    sound = np.concatenate([PAUSE, STORY[: 10 * RATE], PAUSE, STORY[10 * RATE : 14 * RATE], PAUSE])
    with talking(server.client, extra_query={"intent": "transcription"}) as talk:
        talk.say(sound[: 5 * RATE])
        talk.until("input_audio_buffer.speech_started")
        at = 5 * RATE
        while not talk.of(f"{HEARD}.delta"):  # as slowly as this machine reads
            assert at < 10 * RATE
            talk.say(sound[at : (at := at + RATE // 2)])
            talk.update()
            wait_until(lambda: is_idle(server), 120)
            talk.update()
        talk.say(sound[at:])
        while len(talk.of(f"{HEARD}.completed")) < 2:
            talk.until(f"{HEARD}.completed")
    starts, stops = (
        talk.of(f"input_audio_buffer.speech_{edge}") for edge in ("started", "stopped")
    )
    assert len(starts) == len(stops) == 2
    finals = {event["item_id"]: event["transcript"] for event in talk.of(f"{HEARD}.completed")}
    for start, stop in zip(starts, stops, strict=True):
        turn, final = (
            sound[16 * start["audio_start_ms"] : 16 * stop["audio_end_ms"]],
            finals[stop["item_id"]],
        )
        assert likeness(final, heard(server, turn)) == 1
        deltas = [e["delta"] for e in talk.of(f"{HEARD}.delta") if e["item_id"] == stop["item_id"]]
        assert likeness("".join(deltas), final) > 0.9


def test_a_spoken_question_about_the_camera_gets_a_spoken_answer(server):
    question = decode(spoken(server, "What color is this picture?", response_format="wav"))
    with talking(server.client) as talk:
        sound = {"output": {"format": {"type": "audio/pcma"}}}
        assert talk.update(temperature=0, audio=sound)["output_modalities"] == ["audio"]
        talk.add(frame(Image.new("RGB", (320, 240), "red")))
        talk.say(np.concatenate([question, PAUSE]))
        response = talk.until("response.done")["response"]
        [item] = response["output"]
        assert "red" in item["content"][0]["transcript"].lower()
        assert response["usage"]["input_token_details"]["cached_tokens"] >= 64
        samples = Resampler(8000, RATE).convert(from_g711(talk.sound(), "alaw"), last=True)
        assert len(samples) > RATE // 4 and not talk.of(f"{HEARD}.completed")

        talk.add("Write a very long story about a lighthouse.")
        talk.send("response.create")
        item_id = talk.until("response.output_audio.delta")["item_id"]
        talk.say(question)
        assert (
            talk.until("response.done")["response"]["status_details"]["reason"] == "turn_detected"
        )
        talk.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=0)
        talk.send("conversation.item.retrieve", item_id=item_id)
        assert not talk.until("conversation.item.retrieved")["item"]["content"][0]["transcript"]
    server.wait_drained()


def test_the_playground_talks_about_its_camera(server, tmp_path):
    question = decode(spoken(server, "What color is this picture?", response_format="wav"))
    (file := tmp_path / "said.wav").write_bytes(wav_bytes(np.concatenate([PAUSE, question, PAUSE])))
    words = re.compile("what|colou?r|picture", re.IGNORECASE)
    tiles = server.workers("prefill")[0]["tiles_encoded"]
    fakes = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    fakes.append(f"--use-file-for-fake-audio-capture={file}%noloop")
    with launched(*fakes) as browser, opened(browser, server) as page:
        page.evaluate("""() => {
            const start = AudioBufferSourceNode.prototype.start;
            AudioBufferSourceNode.prototype.start = function (at) {
                window.played = true;
                start.call(this, at);
            };
        }""")
        expect(page.locator("#model")).to_contain_text("SmolVLM2")
        page.get_by_role("button", name="Camera").click()
        expect(page.locator("#camera")).to_be_visible()
        page.get_by_role("button", name="Talk").click()
        expect(page.locator(".question").first).to_contain_text(words, timeout=120_000)
        expect(page.locator(".answer").first).to_contain_text(re.compile(r"\w"), timeout=120_000)
        wait_until(lambda: page.evaluate("window.played"))
        assert server.workers("prefill")[0]["tiles_encoded"] > tiles
        page.get_by_label("Message").fill("Is it round?")
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".question").last).to_have_text("Is it round?")
        page.screenshot(path=tmp_path / "live.png")
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("#camera")).to_be_hidden()


def test_files_are_transcribed_in_parts_and_a_stopped_run_goes_on(server, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/story.wav").write_bytes(wav_bytes(STORY))
    (tmp_path / "in/bad.mp3").write_text("no sound")
    monkeypatch.setattr(transcripts, "PART_SECONDS", 15)
    send, sent = transcripts.TranscriptJob._send, []

    async def failing_once(job, samples):
        sent.append(len(samples))
        if len(sent) == 2:
            raise OSError("stopped")
        return await send(job, samples)

    def run(source, output, *flags):
        return main(
            [
                "transcribe",
                *map(str, (tmp_path / source, "-o", tmp_path / output, *flags)),
                "--url",
                server.url,
            ]
        )

    monkeypatch.setattr(transcripts.TranscriptJob, "_send", failing_once)
    assert run("in", "out", "--format", "json") == 1 and not list(tmp_path.glob("out/*.json"))
    (tmp_path / "in/bad.mp3").unlink()
    assert run("in", "out", "--format", "json") == 0
    assert sum(sent) - sent[1] == len(STORY)
    result = json.loads((tmp_path / "out/story.json").read_text())
    assert likeness(result["text"], WORDS) > 0.93
    starts = [word["start"] for word in result["words"]]
    assert starts == sorted(starts) and starts[-1] > len(STORY) / RATE - 2

    (tmp_path / "out/story.json").write_text("mine")
    assert run("in", "out", "--format", "json") == 0
    assert (tmp_path / "out/story.json").read_text() == "mine"
    (tmp_path / "short.wav").write_bytes(wav_bytes(STORY[: 6 * RATE]))
    for kind, name in (("srt", "a.srt"), ("vtt", "a.vtt"), ("text", "a.txt")):
        assert run("short.wav", name) == 0
        form = {"model": "", "file": wav_bytes(STORY[: 6 * RATE]), "response_format": kind}
        expected = server.client.audio.transcriptions.create(**form)
        assert (tmp_path / name).read_text().split() == expected.split()


def test_a_conversation_goes_on_through_the_death_of_each_worker(server):
    question = decode(spoken(server, "Tell me a story about a lighthouse.", response_format="wav"))
    with talking(server.client) as talk:
        talk.update(temperature=0, max_output_tokens=96, audio={"input": {"transcription": {}}})
        dead = [kill(server, "whisper")]
        talk.say(np.concatenate([question, PAUSE]))
        assert "lighthouse" in talk.until(f"{HEARD}.completed")["transcript"]
        talk.until("response.output_audio.delta")
        dead += [kill(server, "SmolVLM2"), kill(server, "piper")]
        [item] = talk.until("response.done")["response"]["output"]
        said = item["content"][0]["transcript"]
        sound = wav_bytes(np.frombuffer(talk.sound(), np.int16), 24000)
        assert likeness(heard(server, sound), said) > 0.8
        talk.send("conversation.item.delete", item_id=item["id"])
        [again] = talk.respond(output_modalities=["text"])["output"]
        assert again["content"][0]["text"] == said
    server.wait_all_ready(without=dead)
