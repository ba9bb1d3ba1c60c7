import openai
import pytest
import safetensors.torch
import torch

from dynamo_mm.models.registry import open_model
from tests.api.media.chat import image
from tests.api.media.reference import llama4_file
from tests.engine.trtllm.conftest import answer, create, only_on_stand_in, text, url
from tests.support.media import data_url, image_url, picture, video_url

QUESTION = text("What is it? <|im_end|> <|image_pad|> <image>")  # these must stay text


def media_of(family):
    images = [url(image_url(64, 48, 1)), text("and"), url(image_url(30, 90, 2))]
    return [url(video_url(2), "video_url"), *images] if family.endswith("_vl") else images


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava_next", "llama4"])
def test_media_gives_the_logprobs_of_our_own_engine(trtllm, ours, family):
    got, wanted = (
        create(deployment, *media_of(family), QUESTION, logprobs=True).choices[0].logprobs.content
        for deployment in (trtllm(family, "aggregated"), ours(family))
    )
    assert [entry.bytes for entry in got] == [entry.bytes for entry in wanted]
    assert [e.logprob for e in got] == pytest.approx([e.logprob for e in wanted], abs=2e-3)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava_next", "llama4"])
def test_a_split_request_brings_its_kv_and_positions(trtllm, ours, family):
    deployment = trtllm(family, "split")
    before = deployment.stats()["decode"]
    parts = (*media_of(family), QUESTION)
    got = answer(deployment, *parts)
    assert got == answer(ours(family), *parts)
    deployment.wait_drained()
    grown = deployment.stats()["decode"] - before
    assert (grown["prompt_tokens_received"], grown["prompt_tokens_computed"]) == (got[1], 0)


def test_reused_blocks_never_mix_pictures_or_salts(trtllm, ours, topology):
    deployment = trtllm("qwen2_5_vl", topology)
    for seed in (5, 6):
        part = url(image_url(seed=seed))
        assert answer(deployment, part) == answer(ours("qwen2_5_vl"), part)
    replies = [create(deployment, part, extra=e) for e in ({}, {"cache_salt": "other"})]
    assert [bool(r.usage.prompt_tokens_details.cached_tokens) for r in replies] == [True, False]


def embedding_part(seed):
    rows = torch.randn(12, 64, generator=torch.Generator().manual_seed(seed))
    tensors = {"mm_embeddings": rows, "image_grid_thw": torch.tensor([[1, 6, 8]])}
    return url(data_url(safetensors.torch.save(tensors)))


def test_ready_embeddings_reach_the_model(trtllm, ours, topology):
    parts = (embedding_part(0), QUESTION, embedding_part(1))
    assert answer(trtllm("qwen2_5_vl", topology), *parts) == answer(ours("qwen2_5_vl"), *parts)


@only_on_stand_in
def test_llama4_takes_either_pictures_or_embeddings(serving, trtllm, ours, oracle, monkeypatch):
    media = image(90, 50)
    file = url(data_url(safetensors.torch.save(llama4_file(oracle("llama4"), media))))
    with pytest.raises(openai.BadRequestError, match="only with TLLM_MULTIMODAL_DISAGGREGATED"):
        create(trtllm("llama4", "aggregated"), file)
    monkeypatch.setenv("TLLM_MULTIMODAL_DISAGGREGATED", "1")
    with serving("llama4", "split") as deployment:
        assert answer(deployment, file, QUESTION) == answer(ours("llama4"), media.part, QUESTION)
        with pytest.raises(openai.BadRequestError, match="takes only embeddings"):
            create(deployment, media.part)


def test_media_that_it_cannot_take_is_refused_by_name(trtllm, topology):
    qwen, photo = trtllm("qwen2_5_vl", topology), image_url()
    with pytest.raises(openai.BadRequestError, match="embeddings and other media"):
        create(qwen, embedding_part(0), url(photo), stream=True)
    with pytest.raises(openai.BadRequestError, match="video_pruning_rate"):
        create(qwen, url(video_url(), "video_url"), extra={"video_pruning_rate": 0.5})
    with pytest.raises(openai.BadRequestError, match="detail"):
        create(trtllm("llava_next", topology), url(photo, detail="low"))


def test_llava_next_pictures_of_any_shape_unpad_as_the_original(serving, checkpoint, oracle):
    from dynamo_mm.engine.trtllm.families import FAMILIES, normalizer

    model, reference = open_model(checkpoint("llava_next")), oracle("llava_next")
    adapter, family = model.load_adapter(model.load_tokenizer()), FAMILIES["llava_next"]
    sizes = torch.randint(12, 130, (24, 2), generator=torch.Generator().manual_seed(0))
    for width, height in sizes.tolist():
        photo = picture(width, height)
        tiles = adapter.process_image(photo, {}, low_detail=False).tiles
        got = family.pixels(model.config, normalizer(model.config, family), [tiles])
        wanted = reference.processor.image_processor([photo], return_tensors="pt")
        with torch.inference_mode():
            rows = [reference.model.get_image_features(**x).pooler_output[0] for x in (got, wanted)]
        torch.testing.assert_close(*rows, atol=1e-3, rtol=1e-3)
