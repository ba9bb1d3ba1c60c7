"""The arguments of `LLM` that a model or a role needs, beside those that the user gave."""

from collections.abc import Mapping
from typing import Any

from dynamo_mm.engine.trtllm.families import FAMILIES, Family
from dynamo_mm.errors import StartupError
from dynamo_mm.models.registry import Model

_DEFAULTS = {
    # Its default sampler accepts penalties, min_p and seeds, and ignores them.
    "sampler_type": "TRTLLMSampler",
    "guided_decoding_backend": "llguidance",
}
# Without a timeout, the KV of a request that was cancelled between its halves is held for ever.
_TRANSFER_DEFAULTS = {"backend": "DEFAULT", "kv_transfer_timeout_ms": 60_000}
_USUAL_BUFFER_TOKENS = 32_768


def family_of(model: Model) -> Family:
    kind = model.config.top["model_type"]
    if kind not in FAMILIES:
        raise StartupError(
            f"--engine trtllm does not serve the model type {kind}; it serves {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind]


def complete_arguments(
    model: Model, family: Family, given: Mapping[str, Any], role: str
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """With a note for each given value that had to be changed."""
    arguments: dict[str, Any] = _DEFAULTS | dict(given)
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
    if role == "prefill":
        force(arguments, "disable_overlap_scheduler", True, "a prefill worker cannot overlap")
    if role != "aggregated":
        context = arguments.get("max_seq_len") or model.shape.max_positions
        buffer = {"max_tokens_in_buffer": min(context, _USUAL_BUFFER_TOKENS)}
        transfer = arguments.get("cache_transceiver_config") or {}
        chosen = {key: value for key, value in transfer.items() if value is not None}
        arguments["cache_transceiver_config"] = _TRANSFER_DEFAULTS | buffer | chosen
    return arguments, tuple(notes)
