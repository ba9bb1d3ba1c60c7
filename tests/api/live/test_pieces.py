"""Turns, captions and clauses, each on seeded inputs."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from dynamo_mm.media.pcm import from_g711, to_g711
from dynamo_mm.media.turns import TurnBuffer, TurnRules
from dynamo_mm.media.voice import CHUNK, RATE
from dynamo_mm.protocol.request import LONGEST_CLAUSE
from dynamo_mm.serving.speech.captions import Captions
from dynamo_mm.serving.voice import Clauses


@pytest.mark.parametrize("seed", range(20))
def test_turns_hold_all_speech_once_however_the_sound_is_cut(seed):
    rng, buffer, rules = random.Random(seed), TurnBuffer(), TurnRules(0.5, 4800, 8000)
    runs = [[0.9] * rng.randint(3, 90) + [0.0] * rng.choice([2, 15, 16, 400]) for _ in range(12)]
    chances = np.array([*(chance for run in runs for chance in run), *[0.0] * 16])
    samples, turns, at = np.arange(len(chances), dtype=np.int16).repeat(CHUNK), [], 0
    while at < len(samples):
        piece = samples[at : at + rng.choice([1, 700, 9000])]
        for edge in buffer.add(piece, chances[at // CHUNK : (at + len(piece)) // CHUNK], rules):
            turns += [] if edge.is_start else [buffer.take(edge.at)]
        at += len(piece)
        assert buffer.in_turn or len(buffer) < RATE
    counts = np.bincount(np.concatenate(turns), minlength=len(chances))
    assert (counts[chances > 0.5] == CHUNK).all() and counts.max() == CHUNK
    assert len(turns) == 1 + sum(run[-16:] == [0.0] * 16 for run in runs[:-1])


@pytest.mark.parametrize("seed", range(20))
def test_captions_neither_lose_nor_repeat_a_word_of_a_long_turn(seed):
    """A word takes half a second and a phrase six. Each reading mishears its last word."""
    rng, captions, shown = random.Random(seed), Captions(), []
    words = [rng.choice(["the", "sea", "the", "lamp", "no", "boat", "was"]) for _ in range(150)]
    for second in range(1, 75):
        first, segments = round(2 * captions.first / RATE), []
        heard = [rng.choice([w, w.title() + ","]) for w in words[first : 2 * second - 1]] + ["um"]
        for at in range(0, len(heard), 12):
            text, end = " " + " ".join(heard[at : at + 12]), min(at + 12, len(heard)) / 2
            segments.append(SimpleNamespace(start=at / 2, end=end, text=text))
        assert len(heard) < 50
        shown.append(captions.advance(segments))
    rest = captions.finish(" ".join(words))
    assert "".join([*shown, rest]).lower().replace(",", "").split() == words
    assert len(rest.split()) < 8


@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_clauses_are_the_whole_text_and_start_short(step):
    text = (
        "\nWell, Dr. J. Smith paid 3.50, or so. Why?\n1. " + "on and " * 99 + "x" * 400 + "好。是"
    )
    cutter = Clauses()
    clauses = [c for at in range(0, len(text), step) for c in cutter.feed(text[at : at + step])]
    clauses += cutter.feed("", final=True)
    assert clauses[:4] == ["\n", "Well, ", "Dr. J. Smith paid 3.50, or so. ", "Why?\n"]
    assert "".join(clauses) == text and max(map(len, clauses)) == LONGEST_CLAUSE


@pytest.mark.parametrize(("law", "code", "level"), [("mulaw", 0x80, 32124), ("alaw", 0x2A, -32256)])
def test_g711_has_the_standards_levels(law, code, level):
    assert from_g711(bytes([code]), law).tolist() == [level]
    samples = np.arange(-32768, 32768, 7).astype(np.int16)
    error = from_g711(to_g711(samples, law), law).astype(int) - samples
    assert (abs(error) <= 8 + abs(samples.astype(int)) / 30).all()
