"""transformers' model, fed as TensorRT-LLM feeds its own."""

import os

import torch
import transformers as tf


class Model:
    def __init__(self, directory, adapter=None):
        config = tf.AutoConfig.from_pretrained(directory)
        vars(config).pop("quantization_config", None)
        self.kind = config.model_type
        self.vocab_size = config.get_text_config().vocab_size
        self.has_tower = has_tower = hasattr(config, "vision_config")
        model_class = tf.AutoModelForImageTextToText if has_tower else tf.AutoModelForCausalLM
        self._whole = model_class.from_pretrained(directory, config=config, dtype=torch.float32)
        if adapter:
            import peft

            self._whole = peft.PeftModel.from_pretrained(self._whole, adapter).merge_and_unload()
        self._skips_tower = os.environ.get("TLLM_MULTIMODAL_DISAGGREGATED") == "1"
        self._has_three_axes = self.kind.endswith("_vl")
        self._text = self._whole.get_decoder()
        self._text = getattr(self._text, "model", self._text)

    def prefill(self, token_ids, data):
        """The last token's logits, and the KV."""
        ids = torch.tensor(token_ids)
        is_media = ids >= self.vocab_size
        x = self._whole.get_input_embeddings()(ids.masked_fill(is_media, 0))
        more = {}
        if is_media.any() or data.keys() & {"image", "multimodal_embedding"}:
            x[is_media], *deep = self._rows(data).split(x.shape[1], dim=1)
            if deep:
                more = {"visual_pos_masks": is_media[None], "deepstack_visual_embeds": deep}
        positions = torch.arange(len(ids))[None]
        if self._has_three_axes:
            positions = data["mrope_config"]["mrope_position_ids"]
            assert positions.shape == (3, 1, len(ids))
        return self._forward(x, positions, None, **more)

    def decode(self, token_id, cache, length, data):
        positions = torch.tensor([[length]])
        if self._has_three_axes:
            shift = data["mrope_config"]["mrope_position_deltas"]
            assert (shift.shape, shift.dtype) == ((1, 1), torch.int32)
            positions = (positions + shift).expand(3, 1, 1)
        x = self._whole.get_input_embeddings()(torch.tensor([token_id]))
        return self._forward(x, positions, cache)[0]

    def _forward(self, x, positions, cache, **more):
        length = len(x) + (cache.get_seq_length() if cache else 0)
        result = self._text(
            inputs_embeds=x[None],
            position_ids=positions,
            attention_mask=torch.ones(1, length, dtype=torch.long),
            cache=cache,
            use_cache=True,
            **more,
        )
        head = self._whole.get_output_embeddings()
        return head(result.last_hidden_state[0, -1]), result.past_key_values

    def _rows(self, data):
        if self.kind == "llama4" and not self._skips_tower:  # whatever embeddings came along
            pixels = data["image"]["pixel_values"].float()
            features = self._whole.vision_model(pixels).last_hidden_state
            return self._whole.multi_modal_projector(features.flatten(0, 1))
        if self._skips_tower or "multimodal_embedding" in data:
            return data["multimodal_embedding"]
        features = self._whole.get_image_features(**data["image"])
        deep = getattr(features, "deepstack_features", None) or []
        deep = [layer if torch.is_tensor(layer) else torch.cat(layer) for layer in deep]
        return torch.cat([torch.cat(list(features.pooler_output)), *deep], dim=1)
