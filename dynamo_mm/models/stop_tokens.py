"""The tokens that end an answer. A fine-tune often keeps the configs of its base model."""

from typing import Any

from dynamo_mm.models.config import ModelConfig, read_json

_ANSWER = "1029384756"


def find_stop_tokens(config: ModelConfig, tokenizer: Any, vocab_size: int) -> tuple[int, ...]:
    generation = read_json(config.directory / "generation_config.json")
    places = (generation, config.top, config.top.get("text_config") or {})
    named = [place["eos_token_id"] for place in places if place.get("eos_token_id") is not None]
    first, *others = [ids if isinstance(ids, list) else [ids] for ids in named] or [[]]
    # A nested config may hold its class's default, which in this vocabulary is ordinary text.
    special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    hinted = [*(id_ for ids in others for id_ in ids), *_after_an_answer(tokenizer)]
    found = [*first, tokenizer.eos_token_id, *(id_ for id_ in hinted if id_ in special)]
    return tuple(id_ for id_ in dict.fromkeys(found) if id_ is not None and 0 <= id_ < vocab_size)


def _after_an_answer(tokenizer: Any) -> list[int]:
    """The first token that the chat template writes behind an assistant's text, if any."""
    turns = (("user", "?"), ("assistant", _ANSWER), ("user", "?"))
    for as_list in (False, True):
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_list else text}
            for role, text in turns
        ]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # there is no template, or it does not take this form
            continue
        if rest := text.partition(_ANSWER)[2].lstrip():
            return tokenizer.encode(rest, add_special_tokens=False)[:1]
    return []
