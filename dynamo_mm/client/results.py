"""What the calls of the Python API give back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    # The whole chat completion, with any other choices, tool calls and logprobs.
    response: Mapping[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return self.text


class Failure(NamedTuple):
    file: Path
    page: int | None  # from 1; None where the file could not be opened
    cause: str


@dataclass(frozen=True)
class Conversion:
    files: list[Path]  # one for each input that could be opened
    pages: int
    failures: list[Failure]
    skipped: list[Path] = field(default_factory=list)  # in the folders, and no document
    # Pages that needed a model, and have their text layer in its place.
    fallbacks: list[Failure] = field(default_factory=list)
