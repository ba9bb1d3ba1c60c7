"""Tokens are those that llama.cpp gave, which llama_cpp_tokens.json records."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.registry import open_model
from dynamo_mm.models.sources.gguf_file import GgufFile
from dynamo_mm.models.sources.vocabulary import GgufVocabulary
from tests.support.gguf_files import write_file

TEXT = "We'LL  see fooBar's 1234567 x+=1;/\n\n  नमस्ते 日本語a Café<t> on<|c|>end ?!  "
RECORDED = json.loads(Path(__file__).with_name("llama_cpp_tokens.json").read_text())
CASES = [(case, ids) for cases, ids in RECORDED.items() for case in cases.split()]


def _pairs(text):
    return list(dict.fromkeys(pairwise(text)))


def vocabulary_file(case, path):
    """Any two neighbours of TEXT merge, so each cut between them shows."""
    model, _, pre = case.partition("/")
    keys = {"model": model, "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}
    if model == "gpt2":
        ((spelt, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(TEXT)
        pairs = sorted(_pairs(spelt), key=lambda pair: pair[0].isalnum() == pair[1].isalnum())
        pieces = [*sorted(ByteLevel.alphabet()), *map("".join, pairs), "Ġsee"]
        keys |= {"pre": pre, "merges": [*map(" ".join, pairs)]}
    elif model == "bert":
        pieces = ["▁we", "▁foo", "bar", "▁cafe", "▁12", "3", "4567", "▁'", "▁日", "▁s", "ee", "▁?"]
        keys |= {"seperator_token_id": 2, "mask_token_id": 3}
    else:
        marked = "▁" + TEXT.replace(" ", "▁")
        pairs = [a + b for a, b in _pairs(marked) if "語" not in a + b and b != "▁"]
        pieces = [*sorted(set(marked) - {"語"}), *pairs, *["▁▁"] * (model == "llama")]
        pieces += [f"<0x{byte:02X}>" for byte in range(256)] * (model == "llama")
        keys |= {"add_space_prefix": pre == "spaced", "add_bos_token": True}
        keys |= {"remove_extra_whitespaces": True, "add_eos_token": True} if model == "t5" else {}
    tokens = ["<unk>", "<s>", "</s>", "<|c|>", "<t>" if model != "bert" else "<|d|>", *pieces]
    types = [2, 3, 3, 3, 3 if model == "bert" else 4] + [6 if "<0x" in p else 1 for p in pieces]
    keys |= {"tokens": tokens, "token_type": types}
    keys["scores"] = [-1 - n * 37 % 401 / 100 for n in range(len(tokens))]
    return write_file(path, "llama", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {})


@pytest.mark.parametrize(("case", "ids"), CASES, ids=[case for case, _ in CASES])
def test_tokens_are_llama_cpps(case, ids, tmp_path):
    file = GgufFile([vocabulary_file(case, tmp_path / "vocabulary.gguf")])
    tokenizer = Tokenizer.from_str(GgufVocabulary(file).tokenizer())
    assert tokenizer.encode(TEXT).ids == ids
    if case.startswith("gpt2") or case == "llama/bare":
        assert tokenizer.decode(ids) == TEXT.replace("<|c|>", "")


def test_end_tokens_and_templates_come_from_the_file(tiny_gguf):
    keys = {
        "tokenizer.ggml.eos_token_id": 263,
        "tokenizer.ggml.eom_token_id": 7,
        "tokenizer.ggml.bos_token_id": 264,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_templates": ["tool_use", "../../outside"],
        "tokenizer.chat_template.tool_use": "{{ bos_token }}tools",
        "tokenizer.chat_template.../../outside": "?",
    }
    model = open_model(fetch_model(str(tiny_gguf(keys=keys))))
    tokenizer, hello = model.load_tokenizer(), [{"role": "user", "content": "Hi"}]
    assert model.stop_token_ids(tokenizer) == (263, 7, tokenizer.vocab["<|im_end|>"])
    assert tokenizer.chat_template.keys() == {"default", "tool_use"}
    assert tokenizer.apply_chat_template(hello, tokenize=False) == "<|im_start|>plain"
    assert tokenizer.apply_chat_template(hello, [], tokenize=False) == "<|im_start|>tools"


@pytest.mark.parametrize("family", ["qwen2", "ministral3", "gemma3_text"])
def test_the_familys_own_tokenizer_class_does_not_replace_the_files_patterns(family, tiny_gguf):
    folder = fetch_model(str(tiny_gguf(family, keys={"tokenizer.ggml.pre": "smollm"})))
    loaded = json.loads(open_model(folder).load_tokenizer().backend_tokenizer.to_str())
    derived = json.loads((folder / "tokenizer.json").read_text())
    assert all(loaded[part] == derived[part] for part in ("normalizer", "pre_tokenizer", "model"))
