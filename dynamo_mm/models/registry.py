"""Opens a checkpoint folder as a model of a known family, or of the fallback."""

import copy
import gc
import hashlib
import json
import math
import re
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Kernels, Weight
from dynamo_mm.kernels.cpu.backend import NativeKernels
from dynamo_mm.models.caches import KvGroup
from dynamo_mm.models.config import ModelConfig, read_json, read_text_config
from dynamo_mm.models.families import (
    bert,
    clip,
    gemma3,
    gemma4,
    glm_ocr,
    internvl,
    lighton_ocr,
    llama4,
    llava,
    mistral3,
    nemotron_h,
    nemotron_vl,
    paddleocr_vl,
    qwen2_audio,
    qwen3_5,
    qwen_vl,
    smolvlm,
    whisper,
)
from dynamo_mm.models.family import DecoderPlan, Family
from dynamo_mm.models.interface import Decoder, MediaAdapter, ModelShape, SpeechFormat, Tower
from dynamo_mm.models.layers.decoder import DecoderSpec
from dynamo_mm.models.loading.cache import cached_matrices
from dynamo_mm.models.loading.checkpoint import Checkpoint, RandomTensors, TensorSource
from dynamo_mm.models.loading.files import list_modules
from dynamo_mm.models.loading.formats.quantized import QuantizedCheckpoint, choose_reader
from dynamo_mm.models.loading.lora.bank import AdapterBank
from dynamo_mm.models.loading.lora.origins import OriginTracer
from dynamo_mm.models.loading.lora.peft_files import AdaptableLayers
from dynamo_mm.models.loading.rounding import Rounding
from dynamo_mm.models.loading.sharding import Ranks, ShardedWeights
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.pooling import kinds
from dynamo_mm.models.pooling.head import PoolingHead
from dynamo_mm.models.pooling.settings import read_pooling
from dynamo_mm.models.sources.folder import files_of_weights, is_derived, stamps_of
from dynamo_mm.models.sources.gguf_tensors import GgufTensors
from dynamo_mm.models.stop_tokens import find_stop_tokens

# By the model_type in config.json.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", "llama"),
    "mistral": Family("MistralForCausalLM", "mistral"),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2"),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen3_moe"),
    "idefics3": smolvlm.IDEFICS3,
    "smolvlm": smolvlm.SMOLVLM,
    "qwen2_vl": qwen_vl.QWEN2_VL,
    "qwen2_5_vl": qwen_vl.QWEN2_5_VL,
    "qwen3_vl": qwen_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen_vl.QWEN3_VL_MOE,
    **qwen3_5.FAMILIES,
    "llava": llava.LLAVA,
    "llava_next": llava.LLAVA_NEXT,
    **mistral3.FAMILIES,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    **gemma4.FAMILIES,
    "internvl": internvl.INTERNVL,
    "llama4": llama4.LLAMA4,
    "llama4_text": replace(
        llama4.LLAMA4, architecture="Llama4ForCausalLM", modalities=(), tower=None, adapter=None
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        "nemotron_h",
        text_defaults={"nemotron_h": nemotron_h.DEFAULTS},
        decoder=nemotron_h.describe,
        respell=nemotron_h.respell,
    ),
    "NemotronH_Nano_VL_V2": nemotron_vl.V2,
    "nemotron_h_omni": nemotron_vl.OMNI,
    "qwen2_audio": qwen2_audio.QWEN2_AUDIO,
    "whisper": whisper.WHISPER,
    "lighton_ocr": lighton_ocr.LIGHTON_OCR,
    "paddleocr_vl": paddleocr_vl.PADDLEOCR_VL,
    "glm_ocr": glm_ocr.GLM_OCR,
}
# These only pool.
ENCODERS = {**bert.FAMILIES, **clip.FAMILIES}
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Model:
    """A checkpoint whose config and tensor shapes are checked. Parts load only when asked for."""

    def __init__(
        self, config: ModelConfig, family: Family, source: TensorSource, task: str = "auto"
    ) -> None:
        self.config = config
        self._family = family
        self._source = source
        self._task = task
        self._ranks: Ranks | None = None
        self.directory = config.directory
        self.modalities = family.modalities
        self.page_format = family.page_format
        self.note = "; ".join(filter(None, (family.note, source.note)))
        self.random_weights = isinstance(source, RandomTensors)

        self.pads_texts = family.pads_texts
        self.pooling = read_pooling(config, task, family.pooling)

        plan = family.decoder(config)
        if self.pooling and not family.pooling:
            if not isinstance(plan, DecoderSpec) or family.speech:
                raise StartupError(
                    f"{family.architecture} cannot {self.pooling.task}: its family does not pool. "
                    "For a model that writes text, give --task generate"
                )
            plan = replace(plan, headless=True, logit_cap=0.0, splits=None)
        self._plan: DecoderPlan = plan
        self.shape = ModelShape(
            vocab_size=config.text.vocab_size,
            max_positions=config.text.max_position_embeddings,
            embedding_width=plan.embedding_width,
            position_axes=plan.position_axes,
            caches=plan.caches,
            two_way_tokens=plan.two_way_tokens,
        )

        generation = read_json(self.directory / "generation_config.json")
        self.generation_defaults: dict[str, Any] = {
            key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None
        }

    @cached_property
    def identity(self) -> str:
        """Equal for copies of one checkpoint, and different for its fine-tunes."""
        config = json.dumps(read_json(self.directory / "config.json"), sort_keys=True)
        return hashlib.sha256(config.encode() + self._source.digest()).hexdigest()[:32]

    def shard(self, ranks: Ranks) -> "Model":
        """This model as one rank holds it: a share of the decoder and of the KV heads."""
        refusal = f"tensor_parallel_size cannot be {ranks.size}"
        if self._plan.splits is None:
            name = "a model that pools" if self.pooling else self._family.architecture
            raise StartupError(f"{refusal}: {name} cannot be sharded")
        caches = self.shape.caches
        heads = math.gcd(*(g.kv_heads if isinstance(g, KvGroup) else g.heads for g in caches))
        if heads % ranks.size:
            sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
            raise StartupError(f"{refusal}: it must divide the {heads} KV heads; use {sizes}")
        shard = copy.copy(self)
        shard._ranks = ranks
        own = (
            replace(g, kv_heads=g.kv_heads // ranks.size)
            if isinstance(g, KvGroup)
            else replace(g, heads=g.heads // ranks.size)
            for g in caches
        )
        shard.shape = replace(self.shape, caches=tuple(own))
        return shard

    def predictor(self) -> "Model":
        """Its MTP layer, as a model of its own that is never sharded."""
        family = self._family
        if family.predictor is None:
            raise StartupError(
                f"drafting with an MTP layer is not supported for {family.architecture}"
            )
        return Model(self.config, replace(family, decoder=family.predictor), self._source)

    def weight_bytes(
        self, part: Literal["decoder", "tower"], dtype: torch.dtype, quantization: str | None = None
    ) -> int:
        """Found by a dry run of loading, which also checks every tensor's name and shape."""
        weights = self._weights(part, _dry_run(dtype), quantization)
        self._load(part, weights)
        return weights.bytes_loaded

    def adaptable_layers(self) -> AdaptableLayers:
        """Also of a model that was opened for its settings only."""
        self._require_adaptable()
        return open_model(self.directory, task=self._task)._trace_layers()

    def _trace_layers(self) -> AdaptableLayers:
        shapes, read = [], set[str]()
        for part in ("decoder", "tower"):
            kernels = _dry_run(torch.float32)
            weights, bank = self._weights(part, kernels, None), AdapterBank(kernels)
            tracer = weights.take_adapters(bank)
            self._load(part, weights)
            shapes.append(bank.shapes)
            read |= tracer.layers_read
        stored = self._source
        return AdaptableLayers(
            shapes[0],
            shapes[1],
            lambda layer: layer not in read and f"{layer}.weight" in stored,
            self._family.stored_name,
        )

    def load_decoder(
        self, kernels: Kernels, quantization: str | None = None, bank: AdapterBank | None = None
    ) -> Decoder:
        return self._plan.load(self._cached_weights("decoder", kernels, quantization, bank))

    def load_pooling_head(self) -> PoolingHead | None:
        if self.pooling is None:
            return None
        width = self.shape.embedding_width if self._family.pooling else self.config.text.hidden_size
        return PoolingHead(self.pooling, self.config, self._source, self._family.classifier, width)

    def load_tower(
        self, kernels: Kernels, quantization: str | None = None, bank: AdapterBank | None = None
    ) -> Tower:
        if self._family.tower is None:
            raise StartupError(f"{self._family.architecture} takes only text: it has no encoder")
        weights = self._cached_weights("tower", kernels, quantization, bank)
        return self._family.tower(self.config, weights)

    def load_tokenizer(self) -> Any:
        """A transformers tokenizer, with the chat template that the model's processor uses.

        The template writes the whole prompt: encode it without adding special tokens.
        """
        from transformers import AutoTokenizer, PreTrainedTokenizerFast, ProcessorMixin

        try:
            # SigLIP's own class is not built on `tokenizers`, but its tokenizer.json is the same.
            # Qwen's own would put its patterns in place of those that a GGUF file names.
            is_plain = self.pads_texts or is_derived(self.directory)
            loader = PreTrainedTokenizerFast if is_plain else AutoTokenizer
            # Where Mistral's own library is installed, it would bypass the chat template.
            tokenizer = loader.from_pretrained(
                self.directory, trust_remote_code=False, mistral_format=False
            )
            processor = ProcessorMixin.get_processor_dict(self.directory)[0]
        except (OSError, ValueError) as error:
            raise self._unreadable("tokenizer", error) from error
        template = processor.get("chat_template") or tokenizer.chat_template
        if self.modalities and template:
            named = template if isinstance(template, dict) else {"default": template}
            adapted = {
                name: self._family.adapt_template(_with_start_token(source, tokenizer))
                for name, source in named.items()
            }
            tokenizer.chat_template = adapted if named is template else adapted["default"]
        return tokenizer

    def stop_token_ids(self, tokenizer: Any) -> tuple[int, ...]:
        return find_stop_tokens(self.config, tokenizer, self.shape.vocab_size)

    def load_adapter(self, tokenizer: Any) -> MediaAdapter | None:
        try:
            return self._family.adapter(self.config, tokenizer) if self._family.adapter else None
        except (OSError, ValueError) as error:
            raise self._unreadable("image processor", error) from error

    def load_speech_format(self) -> SpeechFormat | None:
        return self._family.speech(self.config) if self._family.speech else None

    def _load(self, part: str, weights: Weights) -> None:
        if part == "decoder":
            self._plan.load(weights)
        elif self._family.tower:
            self._family.tower(self.config, weights)

    def _weights(
        self, part: Any, kernels: Kernels, quantization: str | None, bank: AdapterBank | None = None
    ) -> Weights:
        quantization = None if self._source.is_widened else quantization
        kind: Any = part if self.shape.caches else "tower"  # a text encoder is rounded as one
        how = self._source, kernels, Rounding(quantization, kind, self.config.text.hidden_size)
        weights = Weights(*how)
        if self._ranks and part == "decoder" and self._plan.splits:
            weights = ShardedWeights(*how, self._ranks, self._plan.splits)
        if bank:
            self._require_adaptable()
            weights.take_adapters(bank)
        return weights

    def _cached_weights(
        self, part: str, kernels: Kernels, quantization: str | None, bank: AdapterBank | None
    ) -> Weights:
        def make(instruction_set: str) -> list[Weight]:
            # Neither these kernels' spare memory nor the cycles of this load may outlive its file.
            first = self._weights(part, NativeKernels(instruction_set), quantization)
            first.made = []
            self._load(part, first)
            gc.collect()
            return first.made

        weights = self._weights(part, kernels, quantization, bank)
        if isinstance(kernels, NativeKernels) and not self.random_weights:
            folder = self.directory.resolve()
            stamps = stamps_of(files_of_weights(folder))  # the identity only samples the tensors
            ranks = (self._ranks.rank, self._ranks.size) if self._ranks else None
            is_predictor = self._family.decoder is self._family.predictor
            which = (is_predictor, bool(self.pooling), ranks) if part == "decoder" else None
            how = kernels.instruction_set, quantization
            description = self.identity, folder, stamps, which, how
            weights.ready = iter(cached_matrices(description, partial(make, how[0])))
        return weights

    def _require_adaptable(self) -> None:
        if not isinstance(self._plan, DecoderSpec) or self._family.speech:
            raise StartupError(f"LoRA adapters are not supported for {self._family.architecture}")

    def _unreadable(self, part: str, error: Exception) -> StartupError:
        cause = " ".join(str(error).split())
        return StartupError(f"cannot load the {part} in {self.directory}: {cause}")


def _dry_run(dtype: torch.dtype) -> Kernels:
    return Kernels(torch.device("meta"), dtype, "dry run")


def _with_start_token(template: str, tokenizer: Any) -> str:
    """A processor lets the tokenizer add the start token where the template has none."""
    start = tokenizer.bos_token
    if not start or "bos_token" in template or start in template:
        return template
    # SentencePiece puts a space before a text, but not after a start token in the text.
    for prefix in (start, start + " "):
        if tokenizer.encode(prefix + "A", add_special_tokens=False) == tokenizer.encode("A"):
            return f"{{{{ {prefix!r} }}}}{template}"
    return template


def read_config(directory: Path, *, settings_only: bool = False) -> tuple[ModelConfig, Family]:
    """Refuses what config.json alone shows to be unsupported. A download asks before the weights.

    `settings_only` is for a caller that loads no weights, and so takes them in any format.
    """
    given = read_json(directory / "config.json")
    if not given:
        raise StartupError(f"{directory} is not a model: it has no config.json")
    kinds.check_architecture(given)
    by_type = (
        FAMILIES
        | ENCODERS
        | {name: known for known in FAMILIES.values() for name in known.other_names}
    )
    family = by_type.get(given.get("model_type", ""))
    family = family and next((other for other in FAMILIES.values() if other.claims(given)), family)
    names = set(given.get("architectures") or ())
    if family is None or (names and not names & _names_of(family)):
        from dynamo_mm.models.fallback import family as fallback  # it imports transformers

        return fallback.read_config(directory, given)
    if not settings_only:
        choose_reader(given)
    top = family.respell(family.defaults | given)
    vision = family.vision_defaults | (top.get("vision_config") or {})
    text = read_text_config(top, family.text_type, family.text_defaults)
    config = ModelConfig(directory, top, text, vision)
    family.decoder(config)
    return config, family


def _names_of(family: Family) -> set[str]:
    """With those of its forms that have no head, or one that scores."""
    stem = re.sub("(For[A-Z].*|Model)$", "", family.architecture)
    forms = (
        stem + text + end for text in ("", "Text") for end in ("Model", "ForSequenceClassification")
    )
    return {family.architecture, *family.other_names, *forms}


def open_model(
    directory: Path,
    *,
    task: str = "auto",
    random_weights: bool = False,
    settings_only: bool = False,
) -> Model:
    """With `random_weights`, only config.json is needed: that is for timing, not for answers."""
    config, family = read_config(directory, settings_only=settings_only)
    source: TensorSource
    if random_weights:
        source = RandomTensors()
    elif is_derived(directory):
        source = GgufTensors(directory)
    elif not settings_only and (reader := choose_reader(read_json(directory / "config.json"))):
        source = QuantizedCheckpoint(directory, reader)
    else:
        source = Checkpoint(directory)
    if not settings_only:
        _check_weights(config, family, source, task)
    return Model(config, family, source, task)


def _check_weights(config: ModelConfig, family: Family, source: TensorSource, task: str) -> None:
    traced = Model(config, family, tracer := OriginTracer(source), task)
    traced.weight_bytes("decoder", torch.float32)
    traced.weight_bytes("tower", torch.float32)
    if isinstance(source, Checkpoint) and task != "generate":
        pooling = traced.pooling
        classifies = "ForSequenceClassification" in str(config.top.get("architectures"))
        is_told = classifies or list_modules(config.directory)
        guesses = pooling is not None and pooling.task == "embed" and not is_told
        kinds.check_heads(source.shapes(), tracer.layers_read, guesses_pooling=guesses)
