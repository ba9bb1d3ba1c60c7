"""What a folder of the Hub's cache still lacks. Another program may have filled it only in part.

A missing file reads as a default, so each one must be there or be known not to exist.
"""

import re
from contextlib import suppress
from pathlib import Path

from dynamo_mm.models.config import read_json
from dynamo_mm.models.loading import files

_TOKENIZER = "tokenizer.json"
_BASICS = (files.MODULES, _TOKENIZER, "tokenizer_config.json", "special_tokens_map.json")
_VOCABULARIES = (
    *("added_tokens.json", "merges.txt", "tekken.json"),
    *("tokenizer.model", "vocab.json", "vocab.txt"),
)
_OF_MODULES = ("config_sentence_transformers.json", *files.TRANSFORMER_SETTINGS)
_OF_MEDIA = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TEMPLATE = "additional_chat_templates/{}.jinja"
_CHOSEN_TEMPLATES = (_TEMPLATE.format("default"), _TEMPLATE.format("tool_use"))
_OF_DECODERS = (
    *("chat_template.jinja", "chat_template.json", *_CHOSEN_TEMPLATES),
    *("generation_config.json", "hf_quant_config.json"),
)
_OTHERS = ("normalizer.json", "quant_config.json", "quantize_config.json")
# A model has only some of these.
_SETTINGS = (*_BASICS, *_VOCABULARIES, *_OF_MODULES, *_OF_MEDIA, *_OF_DECODERS, *_OTHERS)
# Release 0.1 asked for all the others, so a folder that is unsure of just these is its download.
_RARE = {*_CHOSEN_TEMPLATES, *files.TRANSFORMER_SETTINGS[1:]}


def unsettled(snapshot: Path) -> list[str]:
    """The settings that are not here, and that the model may have."""
    named = str(files.template_options(snapshot).get("chat_template", ""))
    wanted = [*_SETTINGS, *[_TEMPLATE.format(named)] * bool(re.fullmatch(r"[\w-]+", named))]
    listed = _listing(snapshot)
    return [
        file
        for file in dict.fromkeys(wanted)
        if not (snapshot / file).exists()
        and (file in listed if listed else not is_absent(snapshot, file))
    ]


def deciding(snapshot: Path, *, is_decoder: bool, takes_media: bool) -> list[str]:
    """Those of them that could change this model's answers."""
    unsure, idle = unsettled(snapshot), {*_OTHERS}
    for group, is_idle in (
        (_RARE, set(unsure) == _RARE),
        (_VOCABULARIES, (snapshot / _TOKENIZER).exists()),
        (_OF_MODULES, is_absent(snapshot, files.MODULES)),
        (files.TRANSFORMER_SETTINGS[1:], (snapshot / files.TRANSFORMER_SETTINGS[0]).exists()),
        (_OF_MEDIA, not takes_media),
        (_OF_DECODERS, not is_decoder),
    ):
        idle.update(group if is_idle else ())
    return [file for file in unsure if file not in idle]


def note_absence(snapshot: Path, file: str) -> None:
    """The Hub's client does this only for a 404 with the Hub's headers, which a mirror may lack."""
    with suppress(OSError):  # the cache may be read-only
        _absence(snapshot, file).parent.mkdir(parents=True, exist_ok=True)
        _absence(snapshot, file).touch()


def is_absent(snapshot: Path, file: str) -> bool:
    return _absence(snapshot, file).exists()


def _absence(snapshot: Path, file: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def _listing(snapshot: Path) -> dict[str, object]:
    """The commit's files, if `hf download` has left their list."""
    return read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json").get("files", {})
