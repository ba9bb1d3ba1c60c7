"""Real weights in F16 answer as llama.cpp's server did for its own converter's files."""

import json
from pathlib import Path

import numpy as np
import pytest

from dynamo_mm.models.download import fetch_model
from tests.support.gguf_files import convert, vocabulary, write_file
from tests.support.local import local_deployment

RECORDED = json.loads(Path(__file__).with_name("llama_cpp_answers.json").read_text())


def served(path, architecture, own, words, tensors):
    keys = {f"{architecture}.{key}": value for key, value in own.items()} | words
    return local_deployment(fetch_model(str(write_file(path, architecture, keys, tensors, "F16"))))


def test_smollm2(tmp_path):
    source = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    own = {"block_count": 30, "context_length": 8192, "rope.freq_base": 1e5}
    own |= {"embedding_length": 576, "feed_forward_length": 1536, "attention.key_length": 64}
    own |= {"attention.head_count": 9, "attention.head_count_kv": 3}
    own["attention.layer_norm_rms_epsilon"] = 1e-5
    words = vocabulary(source) | {"tokenizer.ggml.pre": "smollm"}
    with served(tmp_path / "m.gguf", "llama", own, words, convert("llama", own, source)) as server:
        tokenizer = server.model.load_tokenizer()
        reply = server.client.chat.completions.create(
            model="test",
            messages=[{"role": "user", "content": "Why is the sky blue?"}],
            max_tokens=len(RECORDED["top"]),
            temperature=0,
            logprobs=True,
            top_logprobs=5,
        )
    assert tokenizer(RECORDED["texts"])["input_ids"] == RECORDED["smollm_tokens"]
    assert reply.usage.prompt_tokens == len(RECORDED["prompt"])
    for ours, theirs in zip(reply.choices[0].logprobs.content, RECORDED["top"], strict=True):
        logprobs = {each.token: each.logprob for each in ours.top_logprobs}
        assert ours.token == tokenizer.decode(theirs[0][0])
        for token, logprob in theirs:
            assert logprobs[tokenizer.decode(token)] == pytest.approx(logprob, abs=0.04)


def test_minilm(tmp_path):
    source = fetch_model("sentence-transformers/all-MiniLM-L6-v2")
    own = {"block_count": 6, "context_length": 512, "pooling_type": 1, "attention.head_count": 12}
    own |= {"embedding_length": 384, "feed_forward_length": 1536}
    own["attention.layer_norm_epsilon"] = 1e-12
    pieces = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    control = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
    words = {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.token_type": [3 if piece in control else 1 for piece in pieces],
        "tokenizer.ggml.tokens": [
            p if p in control else p[2:] if p.startswith("##") else f"▁{p}" for p in pieces
        ],
    }
    with served(tmp_path / "m.gguf", "bert", own, words, convert("bert", own, source)) as server:
        tokenizer = server.model.load_tokenizer()
        reply = server.client.embeddings.create(model="test", input=RECORDED["texts"])
    assert tokenizer(RECORDED["texts"])["input_ids"] == RECORDED["minilm_tokens"]
    vectors = np.array([each.embedding for each in reply.data])
    np.testing.assert_allclose(vectors[:, :24], RECORDED["vectors"], atol=1e-3)
