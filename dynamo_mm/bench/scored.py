"""Plans of embeddings, speech and perplexity, whose answers are scored as a whole."""

import io
import math
import re
import wave
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import numpy as np

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.plan import LoadPlan, User, WholeQuery
from dynamo_mm.errors import StartupError

_TEXTS = 256
_SCORED_WORDS = 600
_BRIEF_SOUND_S = 5


def embeddings(content: RandomContent) -> LoadPlan:
    """Texts of 5 to 150 words, most of them short."""
    lengths = content.random.permutation(np.geomspace(5, 150, _TEXTS).astype(int))
    fields = {"input": [content.words(count) for count in lengths], "encoding_format": "base64"}
    request = WholeQuery("embeddings", fields, lambda got, s: {"texts_per_s": len(got["data"]) / s})
    return LoadPlan([User([request])])


def perplexity(content: RandomContent) -> LoadPlan:
    def score(answer: Any, seconds: float) -> dict[str, float]:
        # The first token has no logprob, and the last is the server's own.
        logprobs = answer["choices"][0]["logprobs"]["token_logprobs"][1:-1]
        return {"perplexity": math.exp(-fmean(logprobs))}

    def request(words: int) -> WholeQuery:
        text = " ".join(topics["execmodel"].split()[:words])
        fields = {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}
        return WholeQuery("completions", fields, score)

    return LoadPlan([User([request(_SCORED_WORDS)])], brief=request(8))


def speech(recording: Path, content: RandomContent) -> LoadPlan:
    try:
        said = recording.with_suffix(".txt").read_text(encoding="utf-8")
        with wave.open(str(recording)) as sound:
            form, frames = sound.getparams(), bytearray(sound.readframes(sound.getnframes()))
    except (OSError, EOFError, ValueError, wave.Error) as error:
        raise StartupError(f"{recording} must be PCM, with a .txt of its words: {error}") from None
    # The lowest bits are drawn anew, so that no server finds the sound in a cache.
    lowest = np.frombuffer(frames, np.uint8)[:: form.sampwidth]
    lowest ^= content.random.integers(0, 2, len(lowest), np.uint8)

    def score(answer: Any, seconds: float) -> dict[str, float]:
        return {
            "sound_s_per_s": form.nframes / form.framerate / seconds,
            "word_error_percent": 100 * word_error_rate(said, answer["text"]),
        }

    def request(count: int) -> WholeQuery:
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams(form)
            sound.writeframes(frames[: count * form.nchannels * form.sampwidth])
        sent = "speech.wav", file.getvalue()
        return WholeQuery("audio/transcriptions", {"temperature": "0"}, score, sent)

    return LoadPlan([User([request(form.nframes)])], brief=request(_BRIEF_SOUND_S * form.framerate))


def word_error_rate(said: str, heard: str) -> float:
    """The edit distance in words, without case and punctuation, for each word that was said."""
    truth, found = (re.findall(r"[\w']+", text.lower()) for text in (said, heard))
    row = list(range(len(found) + 1))
    for word in truth:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(found):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1] / max(len(truth), 1)
