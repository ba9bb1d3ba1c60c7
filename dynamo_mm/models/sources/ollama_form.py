"""Ollama's own converter spells some keys otherwise than llama.cpp's, and leaves some out."""

from dynamo_mm.models.config import Json
from dynamo_mm.models.sources.gguf_file import GgufFile

_TOWERS = ("v.", "a.", "mm.")
_RENAMED = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Ollama itself reads a template in Go from another blob.
_GEMMA3_TEMPLATE = (
    "{% for message in messages %}<start_of_turn>"
    "{{ 'model' if message.role == 'assistant' else 'user' }}\n{{ message.content + '' }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def respell_ollama(file: GgufFile) -> list[str]:
    """Returns notes for the start-up line. A file of llama.cpp's stays as it is."""
    has_tower = file.architecture != "clip" and any(n.startswith(_TOWERS) for n in file.tensors)
    own = {ours: file.own(theirs, None) for theirs, ours in _RENAMED.items()}
    own = {key: value for key, value in own.items() if value is not None}
    usual: Json = {}
    if file.architecture.startswith("gemma"):
        usual["tokenizer.ggml.add_space_prefix"] = False
    if file.architecture == "gemma3" and (has_tower or own):
        own["attention.layer_norm_rms_epsilon"] = 1e-6
        usual["tokenizer.chat_template"] = _GEMMA3_TEMPLATE
        if file.own("context_length", 0) == 131072:  # all but the smallest sizes
            own |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    if "attention.temperature_scale" in own:
        own.setdefault("rope.scaling.yarn_log_multiplier", 1.0)
    file.values = usual | {f"{file.architecture}.{k}": v for k, v in own.items()} | file.values
    file.tensors = {
        name + ".bias" * name.endswith("ssm_dt"): tensor
        for name, tensor in file.tensors.items()
        if not name.startswith((*_TOWERS, "mtp."))
    }
    return ["no vision, since the file holds its tower in Ollama's own form"] * has_tower
