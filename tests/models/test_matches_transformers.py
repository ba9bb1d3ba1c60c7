from unittest import mock

import pytest
import torch

from dynamo_mm.kernels import Kernels
from dynamo_mm.kernels.cpu.backend import NativeKernels
from dynamo_mm.kernels.cpu.replay import Replay
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.layers import vit
from tests.models.driver import Driver, assert_matches, finish, image_part, user, video_part
from tests.support.oracle import Oracle
from tests.support.tiny_mixtures import BARE_DECODERS
from tests.support.tiny_models import FAMILIES, IMAGE_FAMILIES, VIDEO_FAMILIES

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize("family", [*FAMILIES, *BARE_DECODERS])
def test_text(family, driver, oracle):
    assert_matches(driver(family), oracle(family), QUESTION, chunks=(10**6, 13, 1))


@pytest.mark.parametrize("size", [(90, 50), (26, 28), (31, 200), (64, 64)])
@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_one_image(family, size, driver, oracle):
    assert_matches(driver(family), oracle(family), [user(image_part(*size), "What is it?")])


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_images_interleaved_over_turns(family, driver, oracle):
    messages = [
        user("Compare", image_part(70, 41, 1), image_part(20, 33, 2), "please."),
        {"role": "assistant", "content": "They differ."},
        user("And", image_part(300, 200, 3)),
    ]
    assert_matches(driver(family), oracle(family), messages)


@pytest.mark.parametrize(("frames", "fps"), [(37, 10), (25, 10), (5, 2), (70, 29.97), (9, 2.5)])
@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_video(family, frames, fps, driver, oracle):
    assert_matches(driver(family), oracle(family), [user(video_part(frames, fps), "What happens?")])


# SmolVLM's processor keeps the pixels of only one kind of media.
@pytest.mark.parametrize("family", sorted(set(VIDEO_FAMILIES) - {"smolvlm"}))
def test_video_between_images(family, driver, oracle):
    messages = [user(image_part(40, 70), "then", video_part(30, 10), image_part(50, 30, 1), "?")]
    assert_matches(driver(family), oracle(family), messages)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 160}}),
        ("qwen2_vl", {"max_pixels": 1000}),
        ("qwen2_5_vl", {"min_pixels": 9000, "max_pixels": 20000}),
        ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 700}}),
        ("internvl", {"crop_to_patches": False}),
        ("internvl", {"min_patches": 6, "max_patches": 9}),
        ("llama4", {"max_patches": 12}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("gemma4", {"max_soft_tokens": 280}),
        ("NemotronH_Nano_VL_V2", {"max_num_tiles": 12}),
        ("nemotron_h_omni", {"max_num_patches": 400}),
    ],
)
def test_processor_options(family, options, driver, oracle):
    messages = [user(image_part(90, 50))]
    changed, plain = driver(family).prompt(messages, **options), driver(family).prompt(messages)
    assert len(changed.token_ids) != len(plain.token_ids)
    assert_matches(driver(family), oracle(family), messages, **options)


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_the_answer_depends_on_the_image(family, driver):
    first, second = (
        driver(family).logits(driver(family).prompt([user(image_part(64, 48, seed), "?")]), last=1)
        for seed in (1, 2)
    )
    assert (first - second).abs().max() > 0.05


@pytest.mark.parametrize("last", [1, 20])
@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_asking_for_fewer_logits_does_not_change_them(family, last, driver):
    model = driver(family)
    prompt = model.prompt(QUESTION if family == "llama" else [user(image_part(64, 48))])
    some = model.logits(prompt, chunk=13, last=last)
    torch.testing.assert_close(some, model.logits(prompt)[-last:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_tiles_in_one_batch_do_not_see_each_other(family, driver, monkeypatch):
    model = driver(family)
    parts = [image_part(90, 50), image_part(30, 60, 1)]
    if family in VIDEO_FAMILIES:
        parts.append(video_part(20, 10))
    tiles = model.prompt([user(*parts)]).tiles
    alone = finish(model.tower(tiles))
    monkeypatch.setitem(vit.BATCH_PATCHES, "cpu", 10**6)
    torch.testing.assert_close(finish(model.tower(tiles)), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_bfloat16_stays_close(family, checkpoint, driver):
    messages, share = [user(image_part(64, 48), "?")], 0.1
    prompt = driver(family).prompt(messages)
    expected = driver(family).logits(prompt)
    error = Driver(checkpoint(family), torch.bfloat16).logits(prompt) - expected
    if family == "qwen3_5_moe":  # rounding changes its choice of experts, in transformers too
        rounded = Oracle(checkpoint(family))
        theirs = rounded.model.bfloat16()(**rounded.inputs(messages)).logits[0] - expected
        share = max(share, 1.25 * theirs.norm() / expected.norm())
    assert error.norm() < share * expected.norm()


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_gives_the_bits_of_its_operations(family, quantization, checkpoint):
    model = Driver(checkpoint(family), torch.bfloat16, quantization)
    if not isinstance(model.kernels, NativeKernels):
        pytest.skip(model.kernels.description)
    prompt = model.prompt(QUESTION)
    with mock.patch.object(Replay, "run", autospec=True, side_effect=Replay.run) as replays:
        replayed = [model.logits(prompt, chunk) for chunk in (1, 13)]
    assert replays.call_count > len(prompt.token_ids) // 13
    with mock.patch.object(NativeKernels, "fuse", Kernels.fuse):
        model.decoder = model.model.load_decoder(model.kernels, quantization)
    expected = model.logits(prompt, 10**6)
    assert all(torch.equal(logits, expected) for logits in replayed)


def test_a_start_token_that_the_template_lacks_is_added(driver):
    model = driver("llava")
    assert model.prompt(QUESTION).token_ids[0] == model.tokenizer.bos_token_id


def test_real_smollm2():
    directory = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_matches(Driver(directory), Oracle(directory), QUESTION, [20], 5e-3)


def test_real_smolvlm():
    directory = fetch_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    image = [user(image_part(640, 480), "Describe it.")]
    assert_matches(
        Driver(directory), Oracle(directory), image, [50], 5e-3, do_image_splitting=False
    )


def test_real_smolvlm2():
    directory = fetch_model("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    driver, oracle = Driver(directory), Oracle(directory)
    image = [user(image_part(640, 480), "Describe it.")]
    assert driver.prompt(image).token_ids.tolist() == oracle.inputs(image)["input_ids"][0].tolist()
    assert_matches(driver, oracle, image, [50], 5e-3, do_image_splitting=False)
    assert_matches(driver, oracle, [user(video_part(20, 10), "Describe it.")], [10**6], 5e-3)
