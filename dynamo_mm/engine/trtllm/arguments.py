"""The arguments of `LLM` that a model or a role needs, beside those that the user gave."""

from collections.abc import Mapping
from typing import Any

from tensorrt_llm import llmapi

from dynamo_mm.config.engine import OWN_LAYER
from dynamo_mm.engine.trtllm.adapters import LORA_DEFAULTS
from dynamo_mm.engine.trtllm.families import FAMILIES, LibraryFamily
from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import fetch_model, is_gguf
from dynamo_mm.models.registry import Model

# Its other kinds draw greedily, whatever a request asks for.
_DRAFT_KINDS = ("NGram", "DraftTarget")
_USUAL_DRAFTS = 3
_UNREAD_FORMATS = ("gptq", "awq")
# Without a timeout, the KV of a request that was cancelled between its halves is held for ever.
_TRANSFER_DEFAULTS = {"backend": "DEFAULT", "kv_transfer_timeout_ms": 60_000}
_USUAL_BUFFER_TOKENS = 32_768


def family_of(model: Model) -> LibraryFamily:
    kind = model.config.top["model_type"]
    if kind not in FAMILIES:
        raise StartupError(
            f"--engine trtllm does not serve the model type {kind}; it serves {', '.join(FAMILIES)}"
        )
    form = (model.config.top.get("quantization_config") or {}).get("quant_method")
    if form in _UNREAD_FORMATS:
        raise StartupError(f"--engine trtllm cannot read {form} checkpoints; --engine torch can")
    return FAMILIES[kind]


def complete_arguments(
    model: Model, family: LibraryFamily, given: Mapping[str, Any], role: str
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """With a note for each given value that had to be changed."""
    drafts = given.get("speculative_config")
    defaults = {
        # The other accepts penalties, min_p and seeds, and ignores them. But only it checks drafts.
        "sampler_type": "TorchSampler" if drafts else "TRTLLMSampler",
        # Its guided decoder asks a model for vocab_size_padded, which those with a tower lack.
        "guided_decoding_backend": None if family.pixels else "llguidance",
    }
    arguments: dict[str, Any] = defaults | dict(given)
    notes = []

    def force(place: dict[str, Any], key: str, value: bool, reason: str) -> None:
        if place.get(key, value) != value:
            notes.append(f"{key} is taken as {str(value).lower()}: {reason}")
        place[key] = value

    if family.whole_prompts:
        reason = "TensorRT-LLM cannot split this model's prompts"
        cache = arguments["kv_cache_config"] = dict(arguments.get("kv_cache_config") or {})
        force(cache, "enable_block_reuse", False, reason)
        force(arguments, "enable_chunked_prefill", False, reason)
    if family.pixels and (drafts or given.get("lora_config") is not None):
        raise StartupError("--engine trtllm takes drafts and adapters only for models of text")
    if drafts:
        arguments["speculative_config"] = _drafting(dict(drafts))
        force(arguments, "disable_overlap_scheduler", True, "these drafts cannot overlap")
    if given.get("lora_config") is not None:
        if "lora_dir" in given["lora_config"]:
            raise StartupError("lora_config.lora_dir is not supported: use --lora-modules")
        arguments["lora_config"] = LORA_DEFAULTS | given["lora_config"]
    if role == "prefill":
        force(arguments, "disable_overlap_scheduler", True, "a prefill worker cannot overlap")
    if role != "aggregated":
        context = arguments.get("max_seq_len") or model.shape.max_positions
        buffer = {"max_tokens_in_buffer": min(context, _USUAL_BUFFER_TOKENS)}
        transfer = arguments.get("cache_transceiver_config") or {}
        chosen = {key: value for key, value in transfer.items() if value is not None}
        arguments["cache_transceiver_config"] = _TRANSFER_DEFAULTS | buffer | chosen
    return arguments, tuple(notes)


def _drafting(given: dict[str, Any]) -> Any:
    """`LLM` takes only an object of the kind's own class."""
    names = [given.pop(key, None) for key in ("speculative_model", "speculative_model_dir")]
    name = next(filter(None, names), None)
    kind = "MTP" if name == OWN_LAYER else "DraftTarget" if name else "NGram"
    if (kind := given.pop("decoding_type", kind)) not in _DRAFT_KINDS:
        raise StartupError(f"--engine trtllm drafts by {' or '.join(_DRAFT_KINDS)}, not by {kind}")
    if name and is_gguf(name):
        raise StartupError(f"--engine trtllm does not read GGUF, which the draft {name!r} is")
    if name:
        given["speculative_model_dir"] = str(fetch_model(name))
    return getattr(llmapi, f"{kind}DecodingConfig")(**{"max_draft_len": _USUAL_DRAFTS} | given)
