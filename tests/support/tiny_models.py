"""Tiny random checkpoints of every family, saved by the real transformers classes, offline."""

from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEXT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
TEXT_FAMILIES += ("qwen3_5_text", "qwen3_5_moe_text", "ministral3", "gemma3_text", "gemma4_text")
RECURRENT_FAMILIES = ("NemotronH_Nano_VL_V2", "nemotron_h_omni")
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
VIDEO_FAMILIES = ("smolvlm", *_QWEN_VL, "qwen3_5", "qwen3_5_moe", "internvl", *RECURRENT_FAMILIES)
VIDEO_FAMILIES += ("gemma4", "gemma4_with_audio")
IMAGE_FAMILIES = (
    "idefics3",
    "llava",
    "llava_next",
    "llama4",
    "mistral3",
    "pixtral",
    "gemma3",
    "lighton_ocr",
    "paddleocr_vl",
    "glm_ocr",
    *VIDEO_FAMILIES,
)
FAMILIES = TEXT_FAMILIES + IMAGE_FAMILIES
AUDIO_FAMILIES = ("qwen2_audio", "gemma4_with_audio")
CONTEXT = 4096
WINDOW = 19
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "mlp_only_layers": [1],
}

_TURN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("Ċ", "Ċ")]

_CHATML = (
    "{% if tools %}<|im_start|>system\nYou may call these tools:\n<tools>\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools>\n"
    'Call one as <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call><|im_end|>\n'
    "{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\nCONTENT"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n"
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like the real checkpoints' template, it knows nothing of video.
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.content is string or message.content[0].type != 'image' %}{{ ' ' }}{% endif %}"
    "CONTENT<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def build_tiny(family: str, directory: Path) -> Path:
    """Write a checkpoint into `directory` and return that. One family always gives one model."""
    # They import this module.
    from tests.support import tiny_gemma, tiny_mistral3, tiny_ocr, tiny_others, tiny_qwen3_5
    from tests.support.tiny_audio import qwen2_audio
    from tests.support.tiny_mixtures import BUILDERS

    if family in BUILDERS:
        return BUILDERS[family](directory)
    builders = _BUILDERS | tiny_mistral3.BUILDERS | tiny_qwen3_5.BUILDERS | tiny_gemma.BUILDERS
    builders |= tiny_others.BUILDERS | tiny_ocr.BUILDERS
    model_class, config, processor = (builders | {"qwen2_audio": qwen2_audio})[family](family)
    with torch.random.fork_rng(devices=[]):
        model = model_class(config)
    _randomize(model)
    for module in (tiny_gemma, tiny_qwen3_5):
        if family in module.BUILDERS:
            module.adjust(model)
    tokenizer = getattr(processor, "tokenizer", processor)
    model.generation_config = tf.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id
    )
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def _randomize(model):
    """The default initialization is so small that outputs hardly depend on the input."""
    generator = torch.Generator().manual_seed(0)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for name, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        noise = torch.randn(parameter.shape, generator=generator)
        if tied and name.endswith("model.norm.weight"):
            parameter.data = noise.sign()  # else a tied head mostly repeats its input token
        elif name.endswith("A_log"):  # so that some heads remember a whole prompt
            parameter.data = torch.linspace(-6, 1, len(parameter))
        elif parameter.ndim == 1:
            parameter.data = 0.1 * noise + (not name.endswith("bias"))
        elif parameter.ndim == 3 and ".experts." in name:
            parameter.data = noise / parameter.shape[2] ** 0.5
        elif "embed_tokens" in name:
            parameter.data = noise * (0.25 if tied else 1)
        elif "pos" in name or "cls" in name:
            parameter.data = 0.5 * noise
        else:
            sharp = any(part in name for part in ("q_proj", "lm_head"))
            parameter.data = noise * (2 if sharp else 1) / parameter[0].numel() ** 0.5


def _template(frame, **markers):
    parts = "".join(
        f"{{% elif part.type == '{kind}' %}}{{{{ {text!r} }}}}" for kind, text in markers.items()
    )
    content = (
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content or [] %}{% if part.type == 'text' %}{{ part.text }}"
        f"{parts}{{% endif %}}{{% endfor %}}{{% endif %}}"
    )
    return frame.replace("CONTENT", content if markers else "{{ message.content or '' }}")


def _tokenizer(special=(), eos="<|im_end|>", **named):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in _MERGES]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*_TURN_TOKENS, *special, *named.values()])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=eos,
        pad_token="<|endoftext|>",
        model_max_length=CONTEXT,
        extra_special_tokens=named,
    )


def _text_config(tokenizer, **more):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    } | more


def _vision_config(**more):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "image_size": 32, "patch_size": 4}
    return sizes | {"num_hidden_layers": 2, "num_attention_heads": 2} | more


def _text_only(family):
    tokenizer = _tokenizer()
    tokenizer.chat_template = _template(_CHATML)
    model_class, more = {
        "llama": (tf.LlamaForCausalLM, {}),
        "mistral": (tf.MistralForCausalLM, {"sliding_window": WINDOW}),
        "qwen3_moe": (tf.Qwen3MoeForCausalLM, _EXPERTS),
        "qwen2": (tf.Qwen2ForCausalLM, {}),
        "qwen3": (tf.Qwen3ForCausalLM, {"head_dim": 32, "tie_word_embeddings": True}),
    }[family]
    return model_class, model_class.config_class(**_text_config(tokenizer, **more)), tokenizer


def _smolvlm(family):
    """Tiles are 32 pixels and 16 rows, at most 2 x 2 and an overview. Video: 1 per second."""
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
    tokenizer = _tokenizer(special + cells, eos="<end_of_utterance>")
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    shared = {"image_seq_len": 16, "chat_template": _template(_SMOLVLM_TEMPLATE, image="<image>")}
    if family == "smolvlm":
        model_class = tf.SmolVLMForConditionalGeneration
        videos = tf.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=16)
        images = tf.SmolVLMImageProcessor(**sizes)
        processor = tf.SmolVLMProcessor(images, tokenizer, videos, **shared)
    else:
        model_class = tf.Idefics3ForConditionalGeneration
        processor = tf.Idefics3Processor(tf.Idefics3ImageProcessor(**sizes), tokenizer, **shared)
    config = model_class.config_class(
        text_config=_text_config(tokenizer, model_type="llama"),
        vision_config=_vision_config(),
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
    return model_class, config, processor


def _qwen_vl(family):
    """A row covers 8 x 8 pixels; an image has 4 to 64 rows. Video: 2 frames per second."""
    names = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    tokenizer = _tokenizer(names.values())
    markers = {kind: f"<|vision_start|>{names[kind]}<|vision_end|>" for kind in ("image", "video")}
    text = _text_config(
        tokenizer,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
    )
    vision = {"depth": 3, "num_heads": 2, "patch_size": 4}
    widths = {"hidden_size": 32, "intermediate_size": 44, "out_hidden_size": 64}
    pixels = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
    videos = tf.Qwen2VLVideoProcessor(**pixels)
    if family == "qwen2_vl":
        classes = tf.Qwen2VLForConditionalGeneration, tf.Qwen2VLProcessor
        vision |= {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}
    elif family == "qwen2_5_vl":
        classes = tf.Qwen2_5_VLForConditionalGeneration, tf.Qwen2_5_VLProcessor
        vision |= widths | {"window_size": 24, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    else:
        classes = tf.Qwen3VLForConditionalGeneration, tf.Qwen3VLProcessor
        vision |= widths | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
        text["head_dim"] = 16
        if family == "qwen3_vl_moe":
            classes = tf.Qwen3VLMoeForConditionalGeneration, tf.Qwen3VLProcessor
            text |= _EXPERTS
        pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        whole_clip = {"shortest_edge": 256, "longest_edge": 16384}
        videos = tf.Qwen3VLVideoProcessor(patch_size=4, size=whole_clip)
    model_class, processor_class = classes
    ids = {f"{kind}_token_id": tokenizer.convert_tokens_to_ids(t) for kind, t in names.items()}
    config = model_class.config_class(text_config=text, vision_config=vision, **ids)
    images = tf.Qwen2VLImageProcessor(**pixels)
    template = _template(_CHATML, **markers)
    return model_class, config, processor_class(images, tokenizer, videos, chat_template=template)


def _llava(family):
    """A crop is 32 pixels and 64 rows. LLaVA-NeXT adds a canvas of 2 to 4 crops."""
    tokenizer = _tokenizer(["<image>", "<s>"])
    # As in the real checkpoints, the start token comes from the tokenizer and not the template.
    tokenizer.bos_token = "<s>"
    tokenizer.add_bos_token = True
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    if family == "llava":
        model_class, processor_class = tf.LlavaForConditionalGeneration, tf.LlavaProcessor
        images, more = tf.CLIPImageProcessor(**sizes), {}
        text = _text_config(tokenizer, model_type="llama")
    else:
        model_class, processor_class = tf.LlavaNextForConditionalGeneration, tf.LlavaNextProcessor
        more = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}
        images = tf.LlavaNextImageProcessor(**sizes, **more)
        text = _text_config(tokenizer, model_type="mistral", sliding_window=None)
    config = model_class.config_class(
        text_config=text,
        vision_config=_vision_config(model_type="clip_vision_model", num_hidden_layers=3),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        **more,
    )
    processor = processor_class(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template(_CHATML, image="<image>\n"),
    )
    return model_class, config, processor


def _internvl(family):
    """Tiles are 32 pixels and 16 rows, at most 4 and a thumbnail. Video: 2 per second."""
    tokenizer = _tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    size = {"height": 32, "width": 32}
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=size, max_patches=4),
        tokenizer,
        tf.InternVLVideoProcessor(size=size),
        image_seq_length=16,
        chat_template=_template(_CHATML, image="<IMG_CONTEXT>\n", video="<video>\n"),
    )
    config = tf.InternVLConfig(
        text_config=_text_config(tokenizer, model_type="qwen2"),
        vision_config=_vision_config(attention_bias=True),
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        image_seq_length=16,
        tie_word_embeddings=False,
    )
    return tf.InternVLForConditionalGeneration, config, processor


_BUILDERS = {
    "internvl": _internvl,
    **dict.fromkeys(("llava", "llava_next"), _llava),
    **dict.fromkeys(TEXT_FAMILIES, _text_only),
    **dict.fromkeys(("smolvlm", "idefics3"), _smolvlm),
    **dict.fromkeys(_QWEN_VL, _qwen_vl),
}
