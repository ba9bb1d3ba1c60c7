"""Audio in a chat. `tests/api/media/test_families.py` holds its answers to transformers'."""

import base64

import pytest
import safetensors.torch
import torch

from dynamo_mm import Audio, Client
from dynamo_mm.cli.main import main
from dynamo_mm.config.frontend import MediaPolicy
from tests.api.media.chat import ask, image, oracle_messages, refused, sound, url_part
from tests.api.media.reference import expected
from tests.support.local import local_deployment
from tests.support.sounds import RATE, tones

FAMILY = "qwen2_audio"
SOUND = sound()


@pytest.fixture(scope="module")
def served(checkpoint):
    policy = MediaPolicy(enable_mm_embeds=True, max_audio_seconds=10)
    with local_deployment(checkpoint(FAMILY), "epd", frontend={"media": policy}) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def answer(oracle):
    return expected(oracle(FAMILY), SOUND, "Who is it?")


def test_input_audio_is_known_by_its_content(served, answer):
    data = {"data": base64.b64encode(SOUND.content).decode(), "format": "mp3"}
    assert ask(served, {"type": "input_audio", "input_audio": data}, "Who is it?") == answer


def test_a_file_from_encode_gives_the_answer_of_its_audio(served, answer, checkpoint, tmp_path):
    (source := tmp_path / "sound.wav").write_bytes(SOUND.content)
    output = tmp_path / "sound.safetensors"
    flags = ["--model", str(checkpoint(FAMILY)), "--dtype", "float32"]
    assert main(["encode", str(source), "-o", str(output), *flags]) == 0
    assert ask(served, url_part(output.read_bytes(), "audio_url"), "Who is it?") == answer


def test_embeddings_from_transformers_give_the_same_answer(served, answer, oracle):
    model, inputs = oracle(FAMILY).model, oracle(FAMILY).inputs(oracle_messages([SOUND]))
    with torch.inference_mode():
        embedded = model(**inputs, output_hidden_states=True).hidden_states[0]
    rows = embedded[inputs["input_ids"] == model.config.audio_token_id]
    data = base64.b64encode(safetensors.torch.save({"rows": rows})).decode()
    assert ask(served, {"type": "audio_embeds", "audio_embeds": data}, "Who is it?") == answer


def test_a_clip_longer_than_the_encoders_window_is_heard_to_its_end(served):
    lengths = [ask(served, sound(seconds)).prompt_tokens for seconds in (1, 5)]
    assert lengths[1] - lengths[0] == 4 * 25


def test_the_python_api_takes_samples_and_paths(served, tmp_path):
    (path := tmp_path / "sound.wav").write_bytes(SOUND.content)
    parts = (path, Audio(SOUND.for_oracle["audio"], RATE), Audio(tones(1.3, seed=5), RATE))
    with Client(served.url) as client:
        answers = [client.generate(p, max_tokens=4, temperature=0, logprobs=True) for p in parts]
    first = [each.response["choices"][0]["logprobs"]["content"][0]["logprob"] for each in answers]
    assert first[0] == pytest.approx(first[1], abs=1e-4)
    assert first[0] != pytest.approx(first[2], abs=1e-4)


@pytest.mark.parametrize(
    ("part", "cause"),
    [(sound(10.1), "max-audio-seconds"), (sound(0.01), "too short"), (image(), "image")],
    ids=["long", "short", "image"],
)
def test_refusals_name_their_cause(served, part, cause):
    refused(served, part, match=cause)
