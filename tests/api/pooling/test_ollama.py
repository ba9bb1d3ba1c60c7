import numpy as np
import ollama
import pytest
from langchain_ollama import OllamaEmbeddings

from tests.api.generation.harness import serving


def test_ollamas_vectors_are_openais_at_unit_length(pooling):
    texts = [f"text {number}" for number in range(64)]
    with serving(pooling("roberta"), "aggregated") as api:
        client = ollama.Client(api.url)
        (listed,) = client.list().models
        name, embed = listed.model, api.openai.embeddings.create
        assert client.show(name).capabilities == ["embedding"]
        plain = np.array([each.embedding for each in embed(model="", input=texts).data])
        assert client.embeddings(name, texts[0]).embedding == pytest.approx(plain[0], abs=1e-5)
        for given, cut in (
            (OllamaEmbeddings(model=name, base_url=api.url).embed_documents(texts), plain),
            (client.embed(name, texts, dimensions=8).embeddings, plain[:, :8]),
        ):
            assert given == pytest.approx(cut / np.linalg.norm(cut, axis=1)[:, None], abs=1e-5)
        assert client.embed(name, "long " * 999).prompt_eval_count == 200
        with pytest.raises(ollama.ResponseError, match=r"200 tokens.*400"):
            client.embed(name, "long " * 999, truncate=False)
        assert client.embed(name, []).embeddings == []
