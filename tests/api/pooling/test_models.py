"""Vectors and scores are those of sentence-transformers, or of transformers where it has none."""

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers as tf

from dynamo_mm import Client
from dynamo_mm.models.download import fetch_model
from tests.api.client import image_part, picture, text_part, user
from tests.support.local import TOPOLOGIES, local_deployment

TEXTS = ["a", "Über 東京 regnet es.", "the cat sat in the garden " * 5, "Paris is in France."]
SMALL_STEPS = {"max_num_tokens": 40, "tokens_per_block": 16}


def close(got, expected, within=2e-4):
    np.testing.assert_allclose(got, expected, atol=within)


@pytest.mark.parametrize(
    "name", ["bert", "bare_bert", "roberta", "qwen3", "mistral", "qwen3_5_text", "qwen3_vl"]
)
def test_texts(pooling, name):
    oracle = st.SentenceTransformer(str(pooling(name)), device="cpu")
    with (
        local_deployment(pooling(name), "split", engine=SMALL_STEPS) as served,
        Client(served.url) as client,
    ):
        for prompt_name in (None, None) if name == "bare_bert" else (None, "query", "query"):
            options = {"prompt_name": prompt_name, "normalize_embeddings": name == "bare_bert"}
            close(
                client.embed(TEXTS, prompt_name=prompt_name),
                oracle.encode(TEXTS, batch_size=1, **options),
            )


@pytest.mark.parametrize("name", ["bert_scores", "roberta_scores", "qwen3_scores", "qwen3_answers"])
def test_pairs(pooling, name):
    expected = st.CrossEncoder(str(pooling(name)), device="cpu").predict(
        [("Where?", t) for t in TEXTS], batch_size=1
    )
    with (
        local_deployment(pooling(name), engine=SMALL_STEPS) as served,
        Client(served.url) as client,
    ):
        close(client.score("Where?", TEXTS), expected, 2e-5)
    assert np.ptp(expected) > 1e-3


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_pictures_through_a_decoder(pooling, topology):
    oracle = st.SentenceTransformer(str(pooling("qwen3_vl")), device="cpu")
    expected = oracle.encode(
        [{"image": picture(n), "text": "A sign"} for n in range(2)], batch_size=1
    )
    with (
        local_deployment(pooling("qwen3_vl"), topology, engine=SMALL_STEPS) as served,
        Client(served.url) as client,
    ):
        close(client.embed([(picture(n), "A sign") for n in range(2)]), expected)
        body = {"messages": user([image_part(picture(1)), text_part("A sign")])}
        reply = served.client.post("/embeddings", cast_to=object, body=body)
        close(reply["data"][0]["embedding"], expected[1])
        served.wait_drained()
        assert sum(role["tiles_encoded"] for role in served.stats().values()) == 2


@pytest.mark.parametrize("topology", ["aggregated", "epd"])
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_texts_and_pictures_in_one_space(pooling, name, topology):
    folder, texts, pictures = pooling(name), ["a cat", "the sea"], [picture(0), picture(1)]
    model = tf.AutoModel.from_pretrained(folder)
    tokens = tf.PreTrainedTokenizerFast.from_pretrained(folder)(
        texts, padding="max_length", max_length=48, return_tensors="pt"
    )
    pixels = tf.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    with torch.inference_mode():
        expected = model(tokens.input_ids, pixels.pixel_values)
    with local_deployment(folder, topology) as served, Client(served.url) as client:
        vectors = client.embed([texts[0], pictures[0], pictures[1], texts[1]])
        close(vectors[[0, 3]], expected.text_embeds)
        close(vectors[1:3], expected.image_embeds)
        close(client.score(texts[0], pictures), expected.image_embeds @ expected.text_embeds[0])


@pytest.mark.parametrize(("dtype", "within"), [("float32", 1e-5), ("auto", 1e-2)])
def test_the_real_embedder(dtype, within):
    folder, texts = (
        fetch_model("sentence-transformers/all-MiniLM-L6-v2"),
        [*TEXTS, "", "word " * 900],
    )
    with local_deployment(folder, engine={"dtype": dtype}) as served, Client(served.url) as client:
        vectors = client.embed(texts, truncate=True)
        close(vectors, st.SentenceTransformer(str(folder), device="cpu").encode(texts), within)
        alone = np.concatenate([client.embed([text], truncate=True) for text in texts])
        # Only our own kernels sum in an order that does not depend on the batch.
        is_ours = dtype == "auto" and not torch.cuda.is_available()
        close(alone, vectors, 0 if is_ours else within)


@pytest.mark.parametrize(("dtype", "within"), [("float32", 1e-4), ("auto", 0.15)])
def test_the_real_reranker(dtype, within):
    folder, texts = fetch_model("cross-encoder/ms-marco-MiniLM-L6-v2"), [*TEXTS, "Paris, " * 900]
    query = "Which country is Paris in?"
    expected = st.CrossEncoder(str(folder), device="cpu").predict([(query, text) for text in texts])
    with local_deployment(folder, engine={"dtype": dtype}) as served, Client(served.url) as client:
        close(client.score(query, texts, truncate=True), expected, within)
