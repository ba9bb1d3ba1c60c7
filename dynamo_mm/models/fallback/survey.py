"""Learns what a model's text layers do by running it without weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from dynamo_mm.errors import StartupError
from dynamo_mm.models.fallback import attention

_TOKENS = 3
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class Survey:
    calls: list[attention.AttentionCall]
    products: set[str]  # the names of the linear layers that were called
    vocab_size: int
    embedding_width: int


def is_product(module: Any) -> bool:
    """A subclass may do more than multiply."""
    return type(module) in (torch.nn.Linear, Conv1D)


def survey(model: Any, position_axes: int) -> Survey:
    """`model` is on the meta device, and is of no use afterwards."""
    calls: list[attention.AttentionCall] = []
    products: set[str] = set()

    def note(call: attention.AttentionCall, qkv: torch.Tensor) -> torch.Tensor:
        calls.append(call)
        return qkv[:, : call.heads * call.head_dim]

    text = model.config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise StartupError(f"it has layers of the kind {min(others)}")
    for name, module in model.named_modules():
        if is_product(module):
            module.register_forward_hook(lambda *_, name=name: products.add(name))
    attention.plug_in(model)
    ids = torch.zeros(_TOKENS, dtype=torch.int64, device="meta")
    with attention.handled_by(note), _WithoutValues(), torch.no_grad():
        rows = model.get_input_embeddings()(ids)
        logits = run(model, rows, ids.expand(position_axes, -1), ids)
    layers = text.num_hidden_layers
    if len(calls) < layers:
        raise StartupError(
            f"only {len(calls)} of its {layers} layers use the attention that can be replaced"
        )
    return Survey(calls, products, logits.shape[1], rows.shape[1])


def run(
    model: Any, rows: torch.Tensor, positions: torch.Tensor, wanted: torch.Tensor
) -> torch.Tensor:
    """The logits of the `wanted` among a step's tokens, which pass for one sequence."""
    output = model(
        inputs_embeds=rows[None],
        position_ids=positions if len(positions) == 1 else positions[:, None],
        # Without a mask, it would look for the sequences' ends, which only attention needs.
        attention_mask=torch.ones(1, len(rows), dtype=torch.bool, device=rows.device),
        use_cache=False,
        logits_to_keep=wanted,
    )
    return wanted_logits(output, wanted)


def wanted_logits(output: Any, wanted: torch.Tensor) -> torch.Tensor:
    """Some classes ignore `logits_to_keep`."""
    logits = output.logits[0]
    return (logits if len(logits) == len(wanted) else logits[wanted]).float()


class _WithoutValues(TorchDispatchMode):
    """Where code asks for a tensor's values, as to choose experts, they are all zero."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if function is torch.ops.aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty(0, args[0].ndim, dtype=torch.int64)
        return function(*args, **(kwargs or {}))
