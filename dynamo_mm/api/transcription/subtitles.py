"""Timed words as SRT or WebVTT."""

import html
from collections.abc import Iterator, Sequence

from dynamo_mm.serving.speech.words import TimedWord

_LINE_CHARACTERS, _LINES = 42, 2
_LONGEST_SECONDS, _LEAST_SECONDS, _PAUSE_SECONDS = 7, 0.3, 0.7
_SENTENCE_ENDS = tuple(".?!。？！।")  # noqa: RUF001


def subtitles(words: Sequence[TimedWord], kind: str) -> str:
    blocks = ["WEBVTT"] if kind == "vtt" else []
    end = 0.0
    for cue in _cues(words):
        # Words that were given no time of their own must still be seen.
        start = max(cue[0].start, end)
        end = max(cue[-1].end, start + _LEAST_SECONDS)
        times, text = f"{_clock(start)} --> {_clock(end)}", "\n".join(_lines(cue))
        blocks.append(
            f"{times}\n{html.escape(text, quote=False)}"
            if kind == "vtt"
            else f"{len(blocks) + 1}\n{times.replace('.', ',')}\n{text}"
        )
    return "".join(f"{block}\n\n" for block in blocks)


def _cues(words: Sequence[TimedWord]) -> Iterator[list[TimedWord]]:
    cue: list[TimedWord] = []
    for word in words:
        if cue and (
            word.start - cue[-1].end >= _PAUSE_SECONDS
            or word.end - cue[0].start > _LONGEST_SECONDS
            or (cue[-1].text.endswith(_SENTENCE_ENDS) and cue[-1].end - cue[0].start > 1)
            or len(_lines([*cue, word])) > _LINES
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _lines(cue: Sequence[TimedWord]) -> list[str]:
    lines = [""]
    for word in cue:
        if len((lines[-1] + word.text).strip()) > _LINE_CHARACTERS:
            lines.append("")
        lines[-1] += word.text
    # A blank line or an arrow in the text would start another cue.
    lines = [" ".join(line.replace("-->", "\N{RIGHTWARDS ARROW}").split()) for line in lines]
    return [
        line[at : at + _LINE_CHARACTERS]
        for line in lines
        for at in range(0, len(line), _LINE_CHARACTERS)
    ]


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
