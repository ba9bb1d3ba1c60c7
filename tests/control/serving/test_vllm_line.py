"""A line in vLLM's manner, with HTTPS and several frontends that share their responses."""

import re
import ssl
from contextlib import ExitStack

import openai
import pytest
import trustme

from tests.support.server import PROGRAM, running


def test_it_starts_and_its_frontends_share_responses(checkpoint, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "config.yaml").write_text("max-model-len: 1K\nssl-certfile: pem\nfrontends: 2\n")
    flags = "--port 0 --served-model-name a b --trust-remote-code -tp 1 --config config.yaml"
    command = [PROGRAM, "serve", checkpoint("llama"), *flags.split()]
    with running(command, cwd=tmp_path, VLLM_API_KEY="key") as server, ExitStack() as stack:
        urls = sorted(set(re.findall(r"https://127.0.0.1:\d+", server.output)))
        http = stack.enter_context(openai.DefaultHttpxClient(verify=trust))
        one, other = (
            openai.OpenAI(base_url=f"{url}/v1", api_key="key", http_client=http, max_retries=0)
            for url in urls
        )
        assert [(m.id, m.max_model_len) for m in one.models.list()] == [("a", 1024), ("b", 1024)]
        with pytest.raises(openai.AuthenticationError):
            one.with_options(api_key="none").models.list()

        options = {"model": "b", "max_output_tokens": 4}
        first = one.responses.create(input="Hi", **options)
        assert other.responses.retrieve(first.id) == first
        chained = other.responses.create(input="So?", previous_response_id=first.id, **options)
        turns = [{"role": "user", "content": text} for text in ("Hi", "So?")]
        named = other.responses.create(
            input=[turns[0], {"id": first.output[0].id}, turns[1]], **options
        )
        assert chained.usage.input_tokens == named.usage.input_tokens > first.usage.input_tokens
        other.responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            one.responses.retrieve(first.id)
