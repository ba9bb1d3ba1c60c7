"""The answers of transformers, also for a clip that its own pruning rule has thinned."""

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.nemotron_h_omni.modeling_nemotron_h_omni import compute_retention_mask

from tests.api.media.chat import Answer, oracle_messages

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


def expected(oracle, *parts, max_tokens=8, **image_options):
    prompt, ids, logprobs = oracle.generate(
        oracle_messages(parts), max_tokens, ignore_eos=True, **image_options
    )
    return _answer(oracle, len(prompt), ids, logprobs)


@torch.inference_mode()
def expected_after_pruning(oracle, *parts, rate, max_tokens=8):
    """One of `parts` is a clip. Its survivors keep three-axis positions, or else close ranks."""
    inputs = oracle.inputs(oracle_messages(parts))
    if "video_position_ids" in inputs:
        return _gemma4_after_pruning(oracle, inputs, rate, max_tokens)
    text_model, given = _text_model_inputs(oracle.model, inputs)
    embeddings, extra = given["inputs_embeds"][0], given.get("deepstack_visual_embeds") or []
    is_media = given["visual_pos_masks"][0] if extra else None
    is_video, frames = _video_rows(oracle.model.config, inputs)

    rows = [embeddings[is_video], *(layer[is_video[is_media]] for layer in extra)]
    keep = ~is_video
    keep[is_video] = compute_retention_mask(torch.cat(rows, dim=1), frames, rate)
    embeddings, length = embeddings[keep], int(keep.sum())
    if "video_grid_thw" in inputs:
        positions = oracle.model.model.get_rope_index(**inputs)[0][..., keep]
    else:
        positions = torch.arange(length)[None]

    head = getattr(oracle.model, "language_model", oracle.model).lm_head
    ids, logprobs, more = [], [], {}
    for step in range(max_tokens):
        if extra:
            more["visual_pos_masks"] = torch.nn.functional.pad(is_media[keep], (0, step))[None]
            more["deepstack_visual_embeds"] = [layer[keep[is_media]] for layer in extra]
        hidden = text_model(
            inputs_embeds=embeddings[None],
            position_ids=positions,
            # Without a mask, a gap in the positions would be taken for a new sequence.
            attention_mask=torch.ones(1, len(embeddings), dtype=torch.long),
            use_cache=False,
            **more,
        ).last_hidden_state
        logprob, token = head(hidden[0, -1]).log_softmax(-1).max(-1)
        ids.append(int(token))
        logprobs.append(float(logprob))
        embeddings = torch.cat([embeddings, text_model.get_input_embeddings()(token[None])])
        positions = torch.cat([positions, positions[..., -1:] + 1], dim=-1)
    return _answer(oracle, length, ids, logprobs)


@torch.inference_mode()
def llama4_file(oracle, media):
    """The tensors of an embedding file in the layout that Dynamo gives to Llama 4."""
    inputs = oracle.processor([media.for_oracle["image"]], ["<|image|>"], return_tensors="pt")
    (ids,) = inputs["input_ids"]
    tiles = oracle.model.vision_model(inputs["pixel_values"].float()).last_hidden_state
    (offsets,) = torch.where(ids != oracle.model.config.image_token_id)
    return {
        "mm_embeddings": oracle.model.multi_modal_projector(tiles.flatten(0, 1)),
        "image_special_tokens": ids[offsets],
        "image_special_token_offsets": offsets,
    }


def _gemma4_after_pruning(oracle, inputs, rate, max_tokens):
    """Its masks and per-layer inputs come from the ids, so the whole model gets the thinned ids."""
    pixels, counts = inputs["pixel_values_videos"], inputs["num_frames_per_video"]
    video = oracle.model.model.get_video_features(pixels, inputs["video_position_ids"], counts)
    (rows,), (ids,) = video.pooler_output, inputs["input_ids"]
    survives = compute_retention_mask(rows, int(counts[0]), rate)
    video.pooler_output = (rows[survives],)
    keep = ids != oracle.model.config.video_token_id
    keep[~keep] = survives
    ids, kinds, logprobs = ids[keep], inputs["mm_token_type_ids"][0, keep], []
    for step in range(max_tokens):
        logits = oracle.model(
            input_ids=ids[None],
            mm_token_type_ids=torch.nn.functional.pad(kinds, (0, step))[None],
            mm_encoder_outputs={"video": video},
            use_cache=False,
        ).logits
        logprob, token = logits[0, -1].log_softmax(-1).max(-1)
        ids = torch.cat([ids, token[None]])
        logprobs.append(float(logprob))
    return _answer(oracle, len(kinds), ids[len(kinds) :].tolist(), logprobs)


def _text_model_inputs(model, inputs):
    if hasattr(model, "model"):
        text_model = getattr(model.model, "language_model", None) or model.model.text_model
    else:
        text_model = model.language_model.model
    given = {}
    with text_model.register_forward_pre_hook(lambda _, __, kw: given.update(kw), with_kwargs=True):
        model(**inputs)
    return text_model, given


def _video_rows(config, inputs):
    """Which tokens are the clip's, and its number of frames. Only Qwen-VL may have images too."""
    ids = inputs["input_ids"][0]
    if "video_grid_thw" in inputs:
        return ids == config.video_token_id, int(inputs["video_grid_thw"][0, 0])
    if "mm_encoder_outputs" in inputs:
        frames = inputs["mm_encoder_outputs"]["image"].pooler_output
        return ids == config.image_token_id, len(frames)
    return ids == config.image_token_id, inputs["pixel_values"].shape[-4]


def _answer(oracle, prompt_tokens, ids, logprobs):
    pieces = oracle.tokenizer.convert_ids_to_tokens(ids)
    return Answer(prompt_tokens, [bytes(map(_BYTES.get, piece)) for piece in pieces], logprobs)
