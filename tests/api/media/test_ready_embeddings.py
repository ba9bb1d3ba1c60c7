"""Sending an embedding gives the answer of sending its media."""

import argparse

import pytest
import safetensors.torch
import torch

from dynamo_mm.cli import encode
from dynamo_mm.media.embeddings import OFFSETS, TOKENS
from tests.api.media.chat import (
    ask,
    clip,
    counted,
    embeds_part,
    image,
    oracle_messages,
    refused,
    url_part,
)
from tests.api.media.reference import expected, llama4_file
from tests.support.media import torch_bytes


def encoded_file(directory, folder, *media):
    paths = [folder / str(number) for number in range(len(media))]
    for path, item in zip(paths, media, strict=True):
        path.write_bytes(item.content)
    output, parser = folder / "out.safetensors", argparse.ArgumentParser()
    encode.add_arguments(parser)
    flags = [*paths, "-o", output, "--model", directory, "--dtype", "float32"]
    assert encode.run(parser.parse_args(map(str, flags))) == 0
    return output.read_bytes()


@torch.inference_mode()
def features(oracle, media):
    """What a user would compute with transformers: Qwen-VL's rows and their grid."""
    inputs = oracle.inputs(oracle_messages([media]))
    grid = inputs["image_grid_thw"]
    (rows,) = oracle.model.get_image_features(inputs["pixel_values"], grid).pooler_output
    return rows.clone(), grid


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_an_encoded_file_answers_as_its_media(family, topology, deploy, checkpoint, tmp_path, salt):
    deployment, media = deploy(family, topology), (image(90, 50), clip(), image(30, 60, 1))
    file = url_part(encoded_file(checkpoint(family), tmp_path, *media))
    for rate in (0, 0.5):
        fields = {"video_pruning_rate": rate, "cache_salt": salt}
        direct = ask(deployment, *media, "What is it?", **fields)
        encoded = counted(deployment, "tiles_encoded")
        assert ask(deployment, file, "What is it?", **fields) == direct
        assert counted(deployment, "tiles_encoded") == encoded


def test_every_form_of_embedding_mixes_with_images(deploy, topology, oracle, media_server):
    deployment, model = deploy("qwen2_5_vl", topology), oracle("qwen2_5_vl")
    for media in (image(seed=1), image(seed=2)):  # their embeddings have one shape
        rows, grid = features(model, media)
        named = {"mm_embeddings": rows, "image_grid_thw": grid}
        wanted = expected(model, image(30, 60), "and", media)
        for part in (
            embeds_part(image_embeds=torch_bytes(rows), image_grid_thw=torch_bytes(grid)),
            url_part(media_server.serve("/rows.pt", torch_bytes(named))),
            url_part(safetensors.torch.save(named)),
        ):
            assert ask(deployment, image(30, 60), "and", part) == wanted


def test_llama4s_file_places_its_rows_among_its_special_tokens(deploy, topology, oracle):
    deployment, model, media = deploy("llama4", topology), oracle("llama4"), image(90, 50)
    file, wanted = llama4_file(model, media), expected(model, media, "?")
    as_lists = file | {name: file[name].tolist() for name in (TOKENS, OFFSETS)}
    for content in (safetensors.torch.save(file), torch_bytes(as_lists)):
        assert ask(deployment, url_part(content), "?") == wanted
    assert counted(deployment, "tiles_encoded") == 0
    for change, cause in (
        ({OFFSETS: file[OFFSETS] + 1}, "not those that this model's processor writes"),
        ({TOKENS: file[TOKENS].flip(0)}, "not those that this model's processor writes"),
        ({"mm_embeddings": file["mm_embeddings"][16:]}, "its layout takes"),
    ):
        refused(deployment, url_part(torch_bytes(file | change)), match=cause)
    refused(deployment, url_part(torch_bytes(file["mm_embeddings"])), match=f"needs {TOKENS}")


def test_an_extreme_embedding_harms_no_other_request(deploy, topology, oracle):
    deployment, wanted = deploy("smolvlm", topology), expected(oracle("smolvlm"), image(), "?")
    refused(deployment, url_part(torch_bytes(torch.full((16, 64), torch.nan))), match="NaN")
    for value in (0.0, 65504.0):
        answer = ask(deployment, url_part(torch_bytes(torch.full((16, 64), value))))
        assert all(-100 < logprob <= 0 for logprob in answer.logprobs)
    assert ask(deployment, image(), "?") == wanted
