"""Gives a transformers model our linear layers, and keeps only the part that a worker needs."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from dynamo_mm.kernels import Linear, Weight
from dynamo_mm.models.loading.weights import Weights

# A small error would choose another expert, so these are never rounded.
_ROUTERS = {"gate", "router"}


class _Product(torch.nn.Module):
    def __init__(self, linear: Linear, weight: torch.Tensor, *, is_head: bool) -> None:
        super().__init__()
        self._multiply: Callable[..., torch.Tensor] = linear.logits if is_head else linear
        self.weight = torch.empty_like(weight, device="meta")  # models ask for its dtype
        self.out_features, self.in_features = weight.shape

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features).to(self.weight.dtype).contiguous()
        y = self._multiply(rows) if len(rows) else rows.new_empty(0, self.out_features)
        return y.view(*x.shape[:-1], self.out_features)


def use_our_products(model: Any, names: Collection[str], weights: Weights) -> None:
    head, device = model.get_output_embeddings(), weights.kernels.device
    for name in sorted(names):
        module = model.get_submodule(name)
        matrix = module.weight.detach().to(device)
        if isinstance(module, Conv1D):
            matrix = matrix.T.contiguous()
        bias = None if module.bias is None else module.bias.detach()
        exact = bool(_ROUTERS & set(name.split(".")))
        linear = weights.layer(name, Weight.of(matrix), bias, exact=exact)
        model.set_submodule(name, _Product(linear, matrix, is_head=module is head))


def drop_tower(model: Any) -> None:
    kept = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    _drop(model, set(model.modules()) - kept)


def drop_text_layers(model: Any) -> None:
    """The embedding table stays, since a model looks its prompt up before it calls its tower."""
    dropped = {*model.get_decoder().modules(), model.get_output_embeddings()}
    _drop(model, dropped - {*model.get_input_embeddings().modules()})


def _drop(model: Any, modules: Collection[torch.nn.Module]) -> None:
    for module in modules:
        for name, _ in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, None)


def count_rest(model: Any, weights: Weights) -> None:
    weights.bytes_loaded += sum(parameter.nbytes for parameter in model.parameters())
