"""A GGUF file's tokenizer, chat templates and end tokens, read as llama.cpp reads them."""

import re
from collections.abc import Callable
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from dynamo_mm.models.config import Json, require
from dynamo_mm.models.sources.gguf_file import GgufFile

_KEY = "tokenizer.ggml."
_SPACE = "▁"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _modern(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased(endings: str, digits: str) -> str:
    return rf"{_CASED}{endings}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_LLAMA3, _TEKKEN = "llama-bpe llama3 llama-v3 falcon3 midm-2.0", "tekken pixtral"
# A file has only the name of the patterns that cut a text, one after another, before it is merged.
_PATTERNS = {
    name: patterns
    for names, *patterns in (
        (f"{_LLAMA3} dbrx smaug-bpe glm4", _modern(r"\p{N}{1,3}")),
        ("qwen2 deepseek-r1-qwen megrez kormo f2llmv2", _modern(r"\p{N}")),
        ("qwen35", _modern(r"\p{N}", r"\p{L}\p{M}")),
        (_TEKKEN, _cased("", r"\p{N}")),
        ("llama4 gpt-4o", _cased(f"{_ENDINGS}?", r"\p{N}{1,3}")),
        ("smollm starcoder refact command-r minerva-7b", r"\p{N}", _GPT2),
        ("gpt-2 granite-docling roberta-bpe olmo mpt mellum trillion", _GPT2),
        ("deepseek-coder", r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"),
        ("default", r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    )
    for name in names.split()
}
_WHOLE_WORDS_FIRST = f"{_LLAMA3} {_TEKKEN} glm4".split()
_STARTED = f"{_LLAMA3} {_TEKKEN}".split()
# A file names at most three end tokens, and often not the one that ends a turn.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>"),
    "<|tool_response>",
}
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_USUAL_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102},
}


class GgufVocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file, self._kind = file, file.get(_KEY + "model")
        require("tokenizer", self._kind, *_BUILDERS)
        table = file.tensors.get("token_embd.weight")  # Ollama lists tokens that have no row
        texts = file.get(_KEY + "tokens")[: table.shape[0] if table else None]
        self._types = self._get("token_type", [TokenType.NORMAL] * len(texts))
        while texts[-1] == f"[PAD{len(texts) - 1}]":  # the table's spare rows
            texts.pop()
        if self._kind == "bert":
            texts = list(map(_word_piece, texts, self._types))
        last = {text: at for at, text in enumerate(texts)}
        self._texts = [text if last[text] == at else f"[PAD{at}]" for at, text in enumerate(texts)]
        self._ids = {text: at for at, text in enumerate(self._texts)}
        usual = _USUAL_IDS.get(self._kind, {})
        ids = {name: self._get(f"{key}_token_id", usual.get(name)) for name, key in _NAMED.items()}
        self.named = {name: at for name, at in ids.items() if at in range(len(texts))}
        is_started = self._kind != "gpt2" or self._get("pre", "") in _STARTED
        self._start = self._text("bos") if self._get("add_bos_token", is_started) else None

    def tokenizer(self) -> str:
        tokenizer = _BUILDERS[self._kind](self)
        special = {TokenType.CONTROL, TokenType.UNKNOWN}
        tokenizer.add_tokens(
            [
                AddedToken(text, normalized=False, special=kind in special)
                for text, kind in zip(self._texts, self._types, strict=False)
                if kind in special or kind == TokenType.USER_DEFINED
            ]
        )
        tokenizer.post_processor = self._framing()
        return tokenizer.to_str()

    def settings(self) -> Json:
        """tokenizer_config.json"""
        named = {f"{name}_token": self._texts[at] for name, at in self.named.items()}
        return {"tokenizer_class": "TokenizersBackend", **named}

    def end_ids(self) -> list[int]:
        named = (self.named.get("eos"), *(self._get(f"{k}_token_id", None) for k in ("eot", "eom")))
        known = sorted(self._ids[text] for text in _ENDS & self._ids.keys())
        ids = [*named, *(at for at in known if self._types[at] != TokenType.NORMAL)]
        return [at for at in dict.fromkeys(ids) if at is not None]

    def templates(self, system: str = "") -> dict[str, str]:
        """By their file's name. `system` is for a chat that has no system message."""
        key, found = "tokenizer.chat_template", {}
        for name in ("", *self._file.get(key + "s", ())):
            text = self._file.get(f"{key}.{name}".rstrip("."), "")
            if not text or not re.fullmatch(r"\w*", name):
                continue
            # Here a template writes the whole prompt, and in llama.cpp the tokenizer starts it.
            if self._start and "bos_token" not in text and self._start not in text:
                text = "{{ bos_token }}" + text
            if system:
                first = {"role": "system", "content": system}
                text = (
                    f"{{% if messages[0].role != 'system' %}}"
                    f"{{% set messages = [{first!a}] + messages %}}{{% endif %}}{text}"
                )
            found[f"additional_chat_templates/{name}" if name else "chat_template"] = text
        return {f"{name}.jinja": text for name, text in found.items()}

    def _get(self, key: str, default: Any) -> Any:
        return self._file.get(_KEY + key, default)

    def _text(self, name: str) -> str | None:
        return self._texts[self.named[name]] if name in self.named else None

    def _framing(self) -> processors.TemplateProcessing:
        is_bert = self._kind == "bert"
        ends = is_bert or self._get("add_eos_token", self._kind == "t5")
        start = self._text("bos") if is_bert else self._start
        end = self._text("sep" if is_bert else "eos") if ends else None
        # Stand-ins, since a token's text may look like the template's own marks.
        marks = {"start": start, "end": end}
        before, after = (f" {mark}" * bool(text) for mark, text in marks.items())
        return processors.TemplateProcessing(
            f"{before} $A{after}".split(),
            f"{before} $A{after}{' $B:1 end:1' if is_bert else f'{after} $B{after}'}".split(),
            [{"id": k, "ids": [self._ids[t]], "tokens": [t]} for k, t in marks.items() if t],
        )

    def _merges(self) -> list[tuple[str, str]]:
        if listed := self._get("merges", None):
            return [(m[: m.index(" ", 1)], m[m.index(" ", 1) + 1 :]) for m in listed]
        # SentencePiece joins the neighbours that make the best token.
        scores, ids = self._file.get(_KEY + "scores"), self._ids
        return [
            (text[:cut], text[cut:])
            for text in sorted(ids, key=lambda text: -scores[ids[text]])
            if self._types[ids[text]] != TokenType.CONTROL
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in ids and text[cut:] in ids
        ]

    def _byte_level(self) -> Tokenizer:
        require("tokenizer.ggml.pre", pre := self._get("pre", "default"), *_PATTERNS)
        model = models.BPE(self._ids, self._merges(), ignore_merges=pre in _WHOLE_WORDS_FIRST)
        tokenizer = Tokenizer(model)
        if self._get("normalizer.nfc", False):
            tokenizer.normalizer = normalizers.NFC()
        cuts = [splitters.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[pre]]
        as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = splitters.Sequence([*cuts, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentence_piece(self) -> Tokenizer:
        model = models.BPE(self._ids, self._merges(), unk_token=self._text("unk"))
        model.byte_fallback = True
        tokenizer, spaced = Tokenizer(model), self._get("add_space_prefix", self._kind == "llama")
        marking = [normalizers.Prepend(_SPACE)] * spaced + [normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(marking)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * spaced)
        return tokenizer

    def _word_pieces(self) -> Tokenizer:
        tokenizer = Tokenizer(models.WordPiece(self._ids, unk_token=self._text("unk")))
        lower = self._get("normalizer.lowercase", True)
        strip = self._get("normalizer.strip_accents", lower)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower, strip_accents=strip)
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    def _unigram(self) -> Tokenizer:
        scored = list(zip(self._texts, self._file.get(_KEY + "scores"), strict=False))
        tokenizer = Tokenizer(models.Unigram(scored, self.named.get("unk", 0), False))
        table = bytes(byte % 256 for byte in self._get("precompiled_charsmap", ()))
        steps: list[Any] = [normalizers.Precompiled(table)] if table else []
        if self._get("remove_extra_whitespaces", False):
            steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        scheme = "always" if self._get("add_space_prefix", True) else "never"
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
        return tokenizer


def _word_piece(text: str, kind: int) -> str:
    """The file marks the pieces that start a word, and WordPiece those that do not."""
    if kind == TokenType.CONTROL or re.fullmatch(r"\[\w+\]", text):
        return text
    return text[1:] if text.startswith(_SPACE) else f"##{text}"


_BUILDERS: dict[str, Callable[[GgufVocabulary], Tokenizer]] = {
    "gpt2": GgufVocabulary._byte_level,
    "llama": GgufVocabulary._sentence_piece,
    "gemma4": GgufVocabulary._sentence_piece,
    "bert": GgufVocabulary._word_pieces,
    "t5": GgufVocabulary._unigram,
}
