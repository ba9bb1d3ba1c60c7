import io
import json
import math
import wave

import numpy as np
import pytest

from dynamo_mm.bench import scored
from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.plan import TimedReply
from dynamo_mm.bench.stream import read_whole
from dynamo_mm.errors import StartupError
from tests.bench.scripted import run_bench, scripted_server


def answered(plan, answer):
    (request,), reply = plan.users[0].requests, TimedReply(0, sent=1, finished=3)
    read_whole(json.dumps(answer).encode(), request, reply)
    return reply


@pytest.mark.parametrize(
    ("heard", "errors"),
    [("A b, c d.", 0), ("a c d", 1), ("a x b c d", 1), ("b x d e", 3), ("", 4)],
)
def test_word_errors_count_changes_losses_and_additions(heard, errors):
    assert scored.word_error_rate("a b c d", heard) == errors / 4


def test_whole_answers_are_scored_and_a_foreign_one_fails():
    embeddings, perplexity = scored.embeddings(RandomContent(1)), scored.perplexity(RandomContent())
    lengths = [len(text.split()) for text in embeddings.users[0].requests[0].fields["input"]]
    assert (len(lengths), min(lengths), max(lengths)) == (256, 5, 150)
    assert answered(embeddings, {"data": [{}] * 256}).figures == {"texts_per_s": 128}
    answer = {"choices": [{"logprobs": {"token_logprobs": [None, -1, -3, -9]}}]}
    assert answered(perplexity, answer).figures == {"perplexity": math.exp(2)}
    assert "not that of /v1/embeddings" in answered(embeddings, answer).error


def test_a_recording_is_sent_as_new_sound_each_time_and_scored(tmp_path):
    file, samples = tmp_path / "a.wav", np.arange(-8000, 8000, dtype=np.int16)
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, 2, 2000, 0, "NONE", ""))
        sound.writeframes(samples)
    with scripted_server() as server:
        arguments = ["speech", "--url", server.url, "--recording", file, "--repeats", 2]
        with pytest.raises(StartupError, match=r"a\.txt"):
            run_bench(*arguments)
        file.with_suffix(".txt").write_text("one two three four")
        assert run_bench(*arguments, "--output", tmp_path / "r.json") == 0
    sent = []
    for body in server.bodies:
        with wave.open(io.BytesIO(body)) as sound:
            sent.append(np.frombuffer(sound.readframes(10**6), np.int16))
    assert [len(each) for each in sent] == [10_000, 16_000, 16_000]
    assert abs(sent[1] - samples).max() == 1 and (sent[1] != sent[2]).any()
    figures = json.loads((tmp_path / "r.json").read_text())["trials"][1]["figures"]
    assert figures["word_error_percent"] == 50
    assert figures["sound_s_per_s"] == pytest.approx(8 / figures["duration_s"])
