import json
import subprocess
import sys
from typing import get_type_hints

import psutil
import pytest

from dynamo_mm import LLM, StartupError
from dynamo_mm.api.chat.body import ChatRequest
from dynamo_mm.client.options import Options
from dynamo_mm.config.flags import read_keywords

PROGRAM = """
import asyncio, json, sys
import av, psutil, PIL.Image
from dynamo_mm import LLM

# This leaves an object that owns threads with this thread, and a forked child would hang on it.
av.VideoFrame(640, 480, "yuv420p").reformat(format="rgb24", threads=2)

async def cell():
    llm = LLM(sys.argv[1], prefill=1, dtype="float32", embedding_cache_gb=0.05)
    answer = await llm.agenerate(
        PIL.Image.new("RGB", (40, 30), "red"), "What?", max_tokens=4, ignore_eos=True,
        nvext={"extra_fields": ["worker_id"]},
    )
    try:
        llm.scale(workers=2)
    except Exception as error:
        refusal = str(error)
    pids = [child.pid for child in psutil.Process().children(recursive=True)]
    print(json.dumps([answer.response, refusal, pids]))

asyncio.run(cell())
"""


def test_a_deployment_starts_inside_a_loop_and_ends_with_its_program(checkpoint, tmp_path):
    command = [sys.executable, "-c", PROGRAM, checkpoint("smolvlm")]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=200)
    response, refusal, pids = json.loads(output.splitlines()[-1])
    assert response["usage"]["completion_tokens"] == 4
    route = response["nvext"]["worker_id"]
    assert (route["prefill_worker_id"], route["decode_worker_id"]) == ("prefill-0", "decode-0")
    assert "no aggregated workers" in refusal
    assert pids
    left = [p for p in psutil.process_iter(["status"]) if p.pid in pids]
    assert all(process.info["status"] == psutil.STATUS_ZOMBIE for process in left)


def test_keywords_are_serves_flags(tmp_path):
    config = read_keywords(
        {
            "model": tmp_path,
            "decode": 2,
            "kv_block_size": 16,
            "text_only": False,
            "gpus": {"decode": 0.5},
            "threads": 3,
            "labels": {"zone": "a", "decode": {"zone": "b"}},
            "allowed_media_domains": ["a.test", "b.test"],
            "mm_processor_kwargs": {"do_image_splitting": False},
        }
    )
    prefill, decode = config.roles["prefill"], config.roles["decode"]
    assert (config.model, config.frontend.text_only) == (str(tmp_path), False)
    assert (prefill.gpus, prefill.threads, prefill.labels) == (None, 3, {"zone": "a"})
    assert (decode.count, decode.gpus, decode.labels) == (2, 0.5, {"zone": "b"})
    assert decode.engine.tokens_per_block == 16
    assert config.frontend.media.allowed_media_domains == ("a.test", "b.test")
    assert config.frontend.mm_processor_kwargs == {"do_image_splitting": False}


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"max_seq_length": 9}, TypeError, "did you mean max_seq_len"),
        ({"workers": 1, "decode": 1}, StartupError, "cannot go with"),
        ({"allowed_media_domains": []}, StartupError, "is empty"),
        ({"enable_mm_embeds": "no"}, TypeError, "True or False"),
        ({"model": "/no/such/model"}, StartupError, "not a folder"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_starts(settings, kind, message):
    with pytest.raises(kind, match=message):
        LLM(**{"model": "/no/such/model"} | settings)


def test_every_typed_option_is_one_that_the_server_takes():
    assert get_type_hints(Options).keys() <= ChatRequest.model_fields.keys()


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import dynamo_mm", {"numpy", "aiohttp", "asyncio"}),
        ("from dynamo_mm import *", {"torch", "ray", "transformers"}),
    ],
)
def test_importing_is_light(statement, absent):
    code = f"{statement}; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not absent & set(modules)
