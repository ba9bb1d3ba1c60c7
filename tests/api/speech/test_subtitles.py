# ruff: noqa: RUF001
import html

import pytest
import transformers as tf

from dynamo_mm.api.transcription.subtitles import subtitles
from dynamo_mm.models.download import fetch_model
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.speech.words import TimedWord, timed_words
from tests.api.speech.test_whisper import MODEL, cues


@pytest.fixture(scope="module")
def timed():
    tokenizer = tf.AutoTokenizer.from_pretrained(fetch_model(MODEL))
    vocabulary = Vocabulary(tokenizer, len(tokenizer))

    def run(text, language):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        times = [number / 20 for number in range(len(tokens) + 1)]
        return timed_words([tokens], times, [(0, 30)], language, vocabulary)

    return run


@pytest.mark.parametrize(
    ("text", "language", "words"),
    [
        (' "Well," he said... 5%!', "en", ['"Well,"', "he", "said...", "5%!"]),
        (" Il dit : « Oui ! » Non ?", "fr", ["Il", "dit :", "« Oui ! »", "Non ?"]),
        (" - ¿Qué tal?", "es", ["- ¿Qué", "tal?"]),
        ("好，「我」好。", "zh", ["好，", "「我」", "好。"]),
    ],
)
def test_words_keep_their_punctuation(timed, text, language, words):
    assert [word.text.strip() for word in timed(text, language)] == words


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("今天天气很好，我们一起去公园散步，然后去饭店吃饭，" * 6, "zh"),
        ("วันนี้อากาศดีมากเราไปเดินเล่นที่สวนกัน" * 4, "th"),
        (" R&D says <b>a<c</b> &amp;\n\n2 more" * 4 + " " + "x" * 100, "en"),
    ],
    ids=["zh", "th", "markup"],
)
def test_lines_are_short_and_lose_nothing(timed, text, language, kind):
    lines = [line for *_, lines in cues(subtitles(timed(text, language), kind)) for line in lines]
    if kind == "vtt":
        assert "<" not in "".join(lines)
        lines = list(map(html.unescape, lines))
    assert max(map(len, lines)) <= 42
    assert "".join("".join(lines).split()) == "".join(text.split())
    assert not any(line[0] in "，ัี้่ิ" for line in lines)


def test_every_cue_is_shown_for_a_time_and_no_text_starts_another():
    words = [TimedWord(" a" * 40, 1, 1), TimedWord(" 00:00:09,000 --> 00:00:10,000", 1, 1)]
    written = subtitles(words, "srt")
    times = [cue[:2] for cue in cues(written)]
    assert times == [(1, 1.3), (1.3, 1.6)] and written.count("-->") == 2
