"""Routed experts. test_triton.py also runs these under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from dynamo_mm.kernels import Routing, Weight
from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.reference import ACTIVATIONS, GATED
from tests.kernels.oracle import RELATIVE_ERROR, assert_close, place, randn, random_weight

EXPERTS, HIDDEN, INNER = 5, 96, 80
# format, group, zeros, order
PACKINGS = [None, ("int8", 96), ("int4", 32, True), ("int4", 16, False, True), ("fp8", 32)]
SOFTMAX = Routing(EXPERTS, 2)
ROUTINGS = {
    "Qwen3": (replace(SOFTMAX, normalized=False), "swiglu"),
    "Llama 4": (Routing(EXPERTS, 1, "sigmoid", normalized=False, scales_inputs=True), "swiglu"),
    "Nemotron": (Routing(EXPERTS, 3, "sigmoid", scale=2.5, favour=torch.arange(5) / 9), "relu2"),
    "factors": (replace(SOFTMAX, factors=torch.arange(1, 6) / 3), "geglu"),
}


class Layer:
    def __init__(self, packing=None, routing=SOFTMAX, activation="swiglu"):
        def weight(outputs, inputs):
            if packing is None:
                return Weight.of(randn(outputs, inputs, scale=inputs**-0.5))
            return random_weight(packing[0], outputs, inputs, *packing[1:])

        self.routing, self.activation = routing, activation
        wide = INNER * (1 + (activation in GATED))
        self.weights = [(weight(wide, HIDDEN), weight(HIDDEN, INNER)) for _ in range(EXPERTS)]

    def build(self, kernels, share=range(EXPERTS)):
        experts = [
            (kernels.linear(up, activation=self.activation), kernels.linear(down))
            for up, down in self.weights[share.start : share.stop]
        ]
        tensors = {
            name: part.to(kernels.device)
            for name in ("favour", "factors")
            if (part := getattr(self.routing, name)) is not None
        }
        return kernels.moe(experts, share.start, replace(self.routing, **tensors))

    def expected(self, x, logits, share=range(EXPERTS)):
        routing, out = self.routing, torch.zeros_like(x)
        for token, row in enumerate(logits):
            scores = row.softmax(0) if routing.scoring == "softmax" else row.sigmoid()
            ranks = scores if routing.favour is None else scores + routing.favour
            chosen = ranks.topk(routing.chosen).indices
            total = scores[chosen].sum() if routing.normalized else 1
            for expert in set(chosen.tolist()) & set(share):
                up, down = (weight.dense(torch.float32) for weight in self.weights[expert])
                factor = scores[expert] / total * routing.scale
                factor *= 1 if routing.factors is None else routing.factors[expert]
                before, after = (factor, 1) if routing.scales_inputs else (1, factor)
                out[token] += down @ ACTIVATIONS[self.activation](up @ x[token] * before) * after
        return out


def check(kernels, layer, tokens, share=range(EXPERTS), logits=None):
    x, residual = randn(tokens, HIDDEN), randn(tokens, HIDDEN, scale=0.1)
    logits = torch.randn(tokens, EXPERTS) if logits is None else logits
    experts = layer.build(kernels, share)
    actual = experts(place(kernels, x), logits.to(kernels.device), place(kernels, residual))
    expected = layer.expected(x, logits, share) + residual
    assert_close(actual, expected, 3 * RELATIVE_ERROR[actual.dtype])
    return experts


@pytest.mark.parametrize("tokens", [0, 1, 19, 170])
@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_every_format_runs_as_one_grouped_product(kernels, packing, tokens):
    experts = check(kernels, Layer(packing), tokens)
    assert experts.capturable == (type(kernels).moe is not Kernels.moe)


@pytest.mark.parametrize("kind", ROUTINGS)
def test_each_kind_of_routing(kernels, kind):
    check(kernels, Layer(None, *ROUTINGS[kind]), 7)


@pytest.mark.parametrize("share", [range(2), range(2, 5), range(5, 5)], ids=str)
def test_another_ranks_experts_add_nothing(kernels, share):
    assert check(kernels, Layer(), 9, share).capturable or not kernels.capturable


def test_experts_may_differ_in_format(kernels):
    layer = Layer()
    layer.weights[1] = Layer(("int8", 96)).weights[1]
    check(kernels, layer, 9)


def test_an_expert_that_nobody_chose_has_no_effect(kernels):
    layer, logits = Layer(), torch.randn(6, EXPERTS)
    logits[:, 3] = -9
    for weight in layer.weights[3]:
        weight.data.fill_(torch.nan)
    check(kernels, layer, 6, logits=logits)


@pytest.mark.parametrize("packing", [*PACKINGS, ("int16", 96)], ids=str)
def test_the_native_bits_ignore_the_batch_and_the_threads(native, set_threads, packing):
    experts = Layer(packing).build(native)
    x, logits = randn(70, HIDDEN).bfloat16(), torch.randn(70, EXPERTS)
    set_threads(1)
    whole = experts(x, logits)
    set_threads(2)
    for size in (1, 9, 70):
        parts = [experts(*part) for part in zip(x.split(size), logits.split(size), strict=True)]
        assert torch.equal(torch.cat(parts), whole)
