"""Gives a translated model the towers of its mmproj file, with their config and their processor.

What a file does not hold is as in the family's published checkpoints, which for most settings is
transformers' default.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.sources import projector_tensors as names
from dynamo_mm.models.sources.file_tensor import FileTensor
from dynamo_mm.models.sources.gguf_file import GgufFile
from dynamo_mm.models.sources.translation import Translation

_PLAIN = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")  # decoders that any tower may have


class _Pair:
    """A model, and the file that it takes its towers from."""

    def __init__(self, model: Translation, file: GgufFile) -> None:
        self.model, self.file, self.text = model, file, model.config

    def key(self, name: str, *default: Any) -> Any:
        return self.file.get(f"clip.vision.{name}", *default)

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def shape(self, layer: str) -> tuple[int, ...]:
        return self.file.tensor(f"{layer}.weight").shape

    def tower(self, **more: Any) -> Json:
        """Without the norms' epsilon, for which converters often write one of their own."""
        return {
            "hidden_size": self.key("embedding_length"),
            "intermediate_size": names.inner_width(self.file),
            "num_hidden_layers": self.key("block_count"),
            "num_attention_heads": self.key("attention.head_count"),
            "image_size": self.key("image_size"),
            "patch_size": self.key("patch_size"),
        } | more

    def activation(self, otherwise: str) -> str:
        given = (name for name in ("gelu", "silu") if self.file.get(f"clip.use_{name}", False))
        return next(given, otherwise)

    def square(self) -> Json:
        return dict.fromkeys(("height", "width"), self.key("image_size"))

    def pixels(self, low: int, high: int) -> Json:
        return {
            "shortest_edge": self.key("image_min_pixels", low),
            "longest_edge": self.key("image_max_pixels", high),
        }

    def with_axes(self, kind: str) -> None:
        """Makes the decoder one whose positions have three axes."""
        sections = self.model.file.own("rope.dimension_sections")[:3]
        self.text["rope_parameters"] |= {"mrope_section": sections}
        self.text["model_type"] = kind

    def configure(self, kind: str, prefix: str, /, **config: Any) -> None:
        del self.text["architectures"]
        self.model.config = config | {
            "model_type": kind,
            "architectures": [f"{prefix}ForConditionalGeneration"],
            "tie_word_embeddings": self.text["tie_word_embeddings"],
            "text_config": self.text,
        }

    def process(self, prefix: str, **settings: Any) -> None:
        self.model.files["processor_config.json"] = settings | {
            "processor_class": f"{prefix}Processor"
        }

    def media(self, prefix: str, kind: str = "Image", /, **settings: Any) -> Json:
        statistics = {name: self.key(name) for name in ("image_mean", "image_std")}
        return (
            statistics | settings | {f"{kind.lower()}_processor_type": f"{prefix}{kind}Processor"}
        )

    def name_tokens(self, **tokens: str) -> Json:
        """Tells the processor of them. Returns their ids, as a config has them."""
        self.model.tokenizer_config |= {f"{name}_token": text for name, text in tokens.items()}
        return {f"{name}_token_id": self.model.token_id(text) for name, text in tokens.items()}

    def placeholder(self, **token: str) -> int:
        """llama.cpp needs none, so a vocabulary may end before it. Its row is never read."""
        ((name, text),) = token.items()
        self.model.tokenizer_config[f"{name}_token"] = text
        if text in self.model.file.get("tokenizer.ggml.tokens"):
            return self.model.token_id(text)
        files, tensors = self.model.files, self.model.tensors
        tokenizer = Tokenizer.from_str(str(files["tokenizer.json"]))
        tokenizer.add_special_tokens([text])
        files["tokenizer.json"] = tokenizer.to_str()
        if (number := tokenizer.get_vocab_size() - 1) == self.text["vocab_size"]:
            self.text["vocab_size"] += 1
            for layer in ("embed_tokens.weight", "lm_head.weight"):
                if isinstance(table := tensors.get(layer), FileTensor):
                    tensors[layer] = table, table[:1]  # as unlikely as <pad> or <unk>
        return number


def _idefics3(pair: _Pair) -> None:
    side, merge = pair.key("image_size"), pair.key("projector.scale_factor", 2)
    # Only its name tells the one that was trained on video.
    takes_video = "smolvlm2" in pair.model.file.get("general.name", "").lower()
    prefix = "SmolVLM" if takes_video else "Idefics3"
    ids = pair.name_tokens(image="<image>", fake_image="<fake_token_around_image>")
    pair.configure(prefix.lower(), prefix, vision_config=pair.tower(), scale_factor=merge, **ids)
    sizes = {
        "size": {"longest_edge": pair.key("preproc_image_size", 4 * side)},
        "max_image_size": {"longest_edge": side},
    }
    parts = {"image_processor": pair.media(prefix, **sizes)}
    if takes_video:
        parts["video_processor"] = pair.media(prefix, "Video", **sizes, fps=1, num_frames=64)
    pair.process(prefix, image_seq_len=(side // pair.key("patch_size") // merge) ** 2, **parts)


def _gemma3(pair: _Pair) -> None:
    side = pair.key("image_size") // pair.key("patch_size") // pair.key("projector.scale_factor", 4)
    pair.name_tokens(boi="<start_of_image>", eoi="<end_of_image>")
    pair.configure(
        "gemma3",
        "Gemma3",
        vision_config=pair.tower(vision_use_head=False),
        mm_tokens_per_image=side**2,
        image_token_index=pair.placeholder(image="<image_soft_token>"),
    )
    images = pair.media("Gemma3", size=pair.square())
    pair.process("Gemma3", image_processor=images, image_seq_length=side**2)


def _gemma4(pair: _Pair) -> None:
    ids = pair.name_tokens(boi="<|image>", image="<|image|>", eoi="<image|>", video="<|video|>")
    ids |= pair.name_tokens(boa="<|audio>", audio="<|audio|>", eoa="<audio|>")
    cells = {
        "patch_size": pair.key("patch_size"),
        "pooling_kernel_size": pair.key("projector.scale_factor", 3),
    }
    vision = pair.tower(
        num_key_value_heads=pair.key("attention.head_count"),
        head_dim=pair.shape("v.blk.0.attn_q_norm")[0],
        position_embedding_size=pair.shape("v.position_embd")[1],
        use_clipped_linears=pair.has("v.blk.0.attn_q.input_min"),
        standardize=pair.has("v.std_bias"),
        **cells,
    )
    audio: Json | None = None
    features: Json = {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}
    if kind := pair.file.get("clip.audio.projector_type", None):
        require("audio projector", kind, "gemma4a")
        channels = [pair.shape(f"a.conv1d.{n}")[0] for n in (0, 1)]
        features["feature_size"] = channels[0]
        audio = {
            "hidden_size": pair.file.get("clip.audio.embedding_length"),
            "num_hidden_layers": pair.file.get("clip.audio.block_count"),
            "num_attention_heads": pair.file.get("clip.audio.attention.head_count"),
            "subsampling_conv_channels": channels,
            "conv_kernel_size": pair.shape("a.blk.0.conv_dw")[1],
            "output_proj_dims": pair.shape("a.pre_encode.out")[0],
            "use_clipped_linears": pair.has("a.blk.0.attn_q.input_min"),
        }
    if not pair.text["hidden_size_per_layer_input"]:  # the large sizes
        pair.text["use_bidirectional_attention"] = "vision"
    pair.configure("gemma4", "Gemma4", vision_config=vision, audio_config=audio, **ids)
    pair.process(
        "Gemma4",
        image_processor=pair.media("Gemma4", **cells),
        video_processor=pair.media("Gemma4", "Video", **cells),
        feature_extractor=features,
    )


def _qwen(pair: _Pair, kind: str, prefix: str, pixels: Json, **more: Any) -> None:
    patch, merge = pair.key("patch_size"), pair.key("spatial_merge_size", 2)
    vision = {
        "depth": pair.key("block_count"),
        "num_heads": pair.key("attention.head_count"),
        "hidden_size": pair.key("embedding_length"),
        "intermediate_size": names.inner_width(pair.file),
        "out_hidden_size": pair.text["hidden_size"],
        "patch_size": patch,
        "spatial_merge_size": merge,
    }
    ids = pair.name_tokens(image="<|image_pad|>", video="<|video_pad|>")
    ids |= pair.name_tokens(vision_start="<|vision_start|>", vision_end="<|vision_end|>")
    pair.with_axes(f"{kind}_text")
    pair.configure(kind, prefix, vision_config=vision | more, **ids)
    cells = {"patch_size": patch, "merge_size": merge}
    videos = pair.media("Qwen2VL", "Video", size=pixels, **cells)
    if kind.startswith("qwen3"):
        prefix, whole_clip = "Qwen3VL", {"shortest_edge": 4096, "longest_edge": 25165824}
        videos = pair.media(prefix, "Video", size=whole_clip, **cells)
    images = pair.media("Qwen2VL", size=pixels, **cells)
    pair.process(prefix, image_processor=images, video_processor=videos)


def _qwen2(pair: _Pair) -> None:
    width, out = pair.key("embedding_length"), pair.text["hidden_size"]
    ratio = names.inner_width(pair.file) // width
    sizes = {"embed_dim": width, "hidden_size": out, "mlp_ratio": ratio}
    _qwen(pair, "qwen2_vl", "Qwen2VL", pair.pixels(3136, 12845056), **sizes)


def _qwen25(pair: _Pair) -> None:
    every = pair.key("n_wa_pattern")
    full = [*range(every - 1, pair.key("block_count"), every)]
    more = {"fullatt_block_indexes": full, "tokens_per_second": 2}
    _qwen(pair, "qwen2_5_vl", "Qwen2_5_VL", pair.pixels(3136, 12845056), **more)


_QWEN3 = {
    "qwen3": ("qwen3_vl", "Qwen3VL"),
    "qwen3_moe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen3_5_text": ("qwen3_5", "Qwen3_5"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5Moe"),
}


def _qwen3(pair: _Pair) -> None:
    taps = names.deepstack_blocks(pair.file)
    require("count of deepstack layers", pair.model.file.own("n_deepstack_layers", 0), len(taps))
    _qwen(
        pair,
        *_QWEN3[pair.text["model_type"]],
        pair.pixels(65536, 16777216),
        num_position_embeddings=pair.shape("v.position_embd")[0],
        deepstack_visual_indexes=taps,
    )


def _pixtral(pair: _Pair, is_ocr: bool = False) -> None:
    patch, merges = pair.key("patch_size"), pair.has("mm.patch_merger.weight")
    merge = pair.key("spatial_merge_size") if merges else 1
    tokens = {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"}
    kind = ("mistral3", "Mistral3") if merges else ("llava", "Llava")
    if is_ocr:
        tokens = {"image": "<|image_pad|>", "image_break": "<|vision_pad|>"}
        tokens |= {"image_end": "<|vision_end|>"}
        kind = "lighton_ocr", "LightOnOcr"
    image = pair.name_tokens(**tokens)["image_token_id"]
    pair.configure(
        *kind,
        vision_config=pair.tower(model_type="pixtral", hidden_act=pair.activation("silu")),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
        multimodal_projector_bias=pair.has("mm.1.bias"),
        spatial_merge_size=merge,
        **{"image_token_id" if is_ocr else "image_token_index": image},
    )
    size = {"longest_edge": pair.key("preproc_image_size", pair.key("image_size"))}
    pair.process(
        "LightOnOcr" if is_ocr else "Pixtral",
        image_processor=pair.media("Pixtral", size=size, patch_size=patch),
        patch_size=patch,
        spatial_merge_size=merge,
    )


def _internvl(pair: _Pair) -> None:
    require("projector.scale_factor", pair.key("projector.scale_factor", 2), 2)
    ids = pair.name_tokens(start_image="<img>", end_image="</img>", context_image="<IMG_CONTEXT>")
    pair.placeholder(video="<video>")
    vision = pair.tower(
        attention_bias=pair.has("v.blk.0.attn_q.bias"), hidden_act=pair.activation("gelu")
    )
    rows = {"image_seq_length": (vision["image_size"] // vision["patch_size"] // 2) ** 2}
    image = ids["context_image_token_id"]
    pair.configure("internvl", "InternVL", vision_config=vision, image_token_id=image, **rows)
    tiles = {"min_patches": pair.key("preproc_min_tiles", 1)}
    tiles |= {"max_patches": pair.key("preproc_max_tiles", 12)}
    pair.process(
        "InternVL",
        image_processor=pair.media("GotOcr2", size=pair.square(), **tiles),
        video_processor=pair.media("InternVL", "Video", size=pair.square()),
        **rows,
    )
    # Files are made from the checkpoints in InternVL's own format, whose marker is another.
    files, template = pair.model.files, "chat_template.jinja"
    if template in files:
        files[template] = str(files[template]).replace("<image>", "<IMG_CONTEXT>")


def _llama4(pair: _Pair) -> None:
    out, inner = pair.shape("mm.model.mlp.2")
    vision = pair.tower(
        pixel_shuffle_ratio=1 / pair.key("projector.scale_factor", 2),
        projector_input_dim=inner,
        projector_output_dim=out,
        vision_output_dim=out,
    )
    row = pair.model.token_id("<|patch|>")
    pair.configure("llama4", "Llama4", vision_config=vision, image_token_index=row)
    images = pair.media("Llama4", size=pair.square())
    pair.process("Llama4", image_processor=images, patch_size=vision["patch_size"])


def _paddleocr(pair: _Pair) -> None:
    patch, ids = pair.key("patch_size"), pair.name_tokens(image="<|IMAGE_PLACEHOLDER|>")
    ids |= pair.name_tokens(vision_start="<|IMAGE_START|>", vision_end="<|IMAGE_END|>")
    vision = pair.tower(image_size=math.isqrt(pair.shape("v.position_embd")[0]) * patch)
    pair.with_axes("paddleocr_vl_text")
    pair.configure("paddleocr_vl", "PaddleOCRVL", vision_config=vision, **ids)
    size = pair.pixels(pair.key("image_min_pixels"), pair.key("image_max_pixels"))
    pair.process(
        "PaddleOCRVL", image_processor=pair.media("PaddleOCRVL", size=size, patch_size=patch)
    )


def _llava(pair: _Pair) -> None:
    pair.file.tensor("v.class_embd")  # other models put SigLIP before such a projector
    # A file ends with the block that gives the features.
    depth = pair.key("block_count")
    require("feature_layer", pair.key("feature_layer", [depth]), [depth])
    sides, more = pair.key("image_grid_pinpoints", ()), dict[str, Any]()
    kind, images = ("llava", "Llava"), "CLIP"
    if sides and pair.has("model.image_newline"):
        more = {"image_grid_pinpoints": [sides[at : at + 2] for at in range(0, len(sides), 2)]}
        kind, images = ("llava_next", "LlavaNext"), "LlavaNext"
    vision = pair.tower(model_type="clip_vision_model", hidden_act=pair.activation("quick_gelu"))
    row = pair.placeholder(image="<image>")
    pair.configure(
        *kind, vision_config=vision, vision_feature_layer=-1, image_token_index=row, **more
    )
    size = {"shortest_edge": vision["image_size"]}
    pair.process(
        kind[1],
        image_processor=pair.media(images, size=size, crop_size=pair.square(), **more),
        patch_size=vision["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def _qwen2_audio(pair: _Pair) -> None:
    positions, width = pair.shape("a.position_embd")
    audio = {
        "num_mel_bins": pair.file.get("clip.audio.num_mel_bins"),
        "d_model": width,
        "encoder_layers": pair.file.get("clip.audio.block_count"),
        "encoder_attention_heads": pair.file.get("clip.audio.attention.head_count"),
        "encoder_ffn_dim": pair.shape("a.blk.0.ffn_up")[0],
        "max_source_positions": positions,
    }
    row = pair.model.token_id("<|AUDIO|>")
    pair.configure("qwen2_audio", "Qwen2Audio", audio_config=audio, audio_token_index=row)
    features = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": audio["num_mel_bins"],
        "chunk_length": positions // 50,
    }
    pair.process("Qwen2Audio", feature_extractor=features)


# By type: its settings, its tensors, and the decoders that it may feed.
_PROJECTORS: dict[str, tuple[Callable[[_Pair], None], names.Names, tuple[str, ...]]] = {
    "idefics3": (_idefics3, names.IDEFICS3, _PLAIN),
    "gemma3": (_gemma3, names.GEMMA3, ("gemma3_text",)),
    "gemma4v": (_gemma4, names.GEMMA4, ("gemma4_text",)),
    "qwen2vl_merger": (_qwen2, names.QWEN2, ("qwen2",)),
    "qwen2.5vl_merger": (_qwen25, names.QWEN25, ("qwen2",)),
    "qwen3vl_merger": (_qwen3, names.QWEN3, (*_QWEN3,)),
    "pixtral": (_pixtral, names.PIXTRAL, (*_PLAIN, "ministral3")),
    "lightonocr": (partial(_pixtral, is_ocr=True), names.LIGHTONOCR, _PLAIN),
    "internvl": (_internvl, names.INTERNVL, _PLAIN),
    "llama4": (_llama4, names.LLAMA4, ("llama4_text",)),
    "paddleocr": (_paddleocr, names.PADDLEOCR, ("llama",)),
    "mlp": (_llava, names.LLAVA, _PLAIN),
    "qwen2a": (_qwen2_audio, names.QWEN2_AUDIO, _PLAIN),
}


def add_projector(model: Translation, file: GgufFile) -> None:
    keys = (f"clip.{side}projector_type" for side in ("", "vision.", "audio."))
    kind = next((file.values[key] for key in keys if key in file.values), "mlp")  # the oldest
    if kind not in _PROJECTORS:
        raise StartupError(
            f"{file.path} has the projector {kind!r}, which is not supported; "
            f"supported: {', '.join(_PROJECTORS)}"
        )
    describe, table, decoders = _PROJECTORS[kind]
    tensors, own = names.tower_tensors(file, table), model.config["hidden_size"]
    if model.config["model_type"] not in decoders:
        raise StartupError(
            f"{file.path} has the projector {kind!r}, which is not for a model of the "
            f"architecture {model.file.architecture!r}"
        )
    # LLaVA's key is that of a layer of CLIP's that it does not use.
    key = f"clip.{'audio' if kind == 'qwen2a' else 'vision'}.projection_dim"
    width = file.tensor("mm.2.weight").shape[0] if kind == "mlp" else file.get(key)
    if width != own:
        raise StartupError(f"{file.path} is for a model of width {width}, and this one has {own}")
    describe(_Pair(model, file))
    model.tensors |= tensors
