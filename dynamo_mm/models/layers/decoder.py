"""The one decoder, which runs whatever list of layers a family describes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import CacheView
from dynamo_mm.kernels.operations import Attend, Operation, Values
from dynamo_mm.kernels.reference import normalize
from dynamo_mm.models.caches import CacheGroup, group_layers
from dynamo_mm.models.interface import Step
from dynamo_mm.models.layers.attention import Attention
from dynamo_mm.models.layers.rotary import TextRotary
from dynamo_mm.models.layers.specs import POSITIONS, STREAM, LayerSpec, NormSpec, Part, PartSite
from dynamo_mm.models.loading.checkpoint import TensorSource
from dynamo_mm.models.loading.sharding import LLAMA_SPLITS, Split
from dynamo_mm.models.loading.weights import Weights

# Gives the values that the first layer starts from, STREAM among them, and the step that the
# layers see. In a decode step it must not wait for the device.
DecoderEntry = Callable[[Step], tuple[Step, Values]]


@runtime_checkable
class CrossEntry(Protocol):
    """The entry of a decoder that has cross-attention."""

    def keys(self, layer: int, source: torch.Tensor) -> torch.Tensor:
        """[len(source), heads * head_dim]"""


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden: int
    layers: Sequence[LayerSpec]
    final_norm: NormSpec
    tied: bool = False  # a checkpoint's own head wins over this, as in transformers
    embedding: str = "embed_tokens"
    head: str = "lm_head"
    embedding_scale: float = 1.0  # of text tokens only
    logit_cap: float = 0.0
    headless: bool = False  # its `logits` are then the states after the final norm
    # A media row has so many more parts, which are added after each of the first layers.
    deep_inputs: int = 0
    # Placeholders whose unbroken runs see each other, in layers whose reach is two-way.
    two_way_tokens: tuple[int, ...] = ()
    splits: Mapping[str, Split] | None = field(default_factory=lambda: LLAMA_SPLITS)
    wrap_source: Callable[[TensorSource], TensorSource] | None = None
    wrap_entry: Callable[[Weights, DecoderEntry], DecoderEntry] | None = None

    @property
    def embedding_width(self) -> int:
        return self.hidden * (1 + self.deep_inputs)

    @property
    def position_axes(self) -> int:
        return 3 if any(layer.rope and layer.rope.sections for layer in self.layers) else 1

    @property
    def caches(self) -> tuple[CacheGroup, ...]:
        return self._grouped[0]

    def cache_of(self, part: Part) -> tuple[int, int]:
        """Its group, and its layer there."""
        need = part.remembers
        return (
            (-1, -1)
            if need is None
            else self._grouped[1][need if isinstance(need, str) else part.name]
        )

    def load(self, weights: Weights) -> "LayeredDecoder":
        return LayeredDecoder(self, weights)

    @cached_property
    def _grouped(self) -> tuple[tuple[CacheGroup, ...], dict[str, tuple[int, int]]]:
        needs: dict[str, CacheGroup] = {}
        for part in (part for layer in self.layers for part, _, _ in layer.parts()):
            need = part.remembers
            if isinstance(need, CacheGroup):
                needs[part.name] = need
            elif isinstance(part, Attention) and replace(part, kv_of=None).remembers != needs.get(
                need or ""
            ):
                raise StartupError(f"{part.name} cannot read the KV of {need}: they are not alike")
        groups, places = group_layers(list(needs.values()))
        return groups, dict(zip(needs, places, strict=True))


class LayeredDecoder:
    def __init__(self, spec: DecoderSpec, weights: Weights) -> None:
        self._spec = spec
        self._bank = weights.bank
        if spec.wrap_source:
            weights.source = spec.wrap_source(weights.source)
        tied = spec.tied and f"{spec.head}.weight" not in weights.source and not spec.headless
        norm = spec.final_norm.load(weights, spec.hidden)
        self._look_up: Callable[[torch.Tensor], torch.Tensor]
        self._head: Callable[[torch.Tensor], torch.Tensor]
        if spec.headless:
            self._head = lambda hidden: normalize(hidden.float(), norm)
        else:
            outputs = {spec.embedding if tied else spec.head: spec.vocab_size}
            head = weights.linear(outputs, spec.hidden, bias=False, norm=norm, adaptable=False)
            self._head, self._look_up = head.logits, head.rows
        if not tied:
            self._look_up = weights.embedding(spec.embedding, spec.vocab_size, spec.hidden)
        self._enter = spec.wrap_entry(weights, self._embed) if spec.wrap_entry else self._embed

        ropes = dict.fromkeys(layer.rope for layer in spec.layers if layer.rope)
        names = {rope: f"rotary {number}" for number, rope in enumerate(ropes)}
        self._rotaries = {names[rope]: TextRotary(rope, weights.kernels.device) for rope in ropes}
        operations: list[Operation] = []
        for index, layer in enumerate(spec.layers):
            site = PartSite(weights, spec.hidden, rotary=names[layer.rope] if layer.rope else None)
            for part, before, after in layer.parts():
                operations += _load(part, before, after, replace(site, cache=spec.cache_of(part)))
            if index < spec.deep_inputs:
                operations.append(_AddDeepInput(_deep_input(index)))
        self.capturable = all(operation.capturable for operation in operations)
        # Once every cache is written, only the tokens that are wanted go on.
        cut = max(at for at, operation in enumerate(operations, 1) if _needs_every_token(operation))
        self._reads_late = any(operation.uses_cache for operation in operations[cut:])
        self._operations = operations
        self._for_all = weights.kernels.fuse(operations[:cut])
        self._for_wanted = weights.kernels.fuse(operations[cut:])

    def forward(self, step: Step) -> torch.Tensor:
        if self._bank:
            self._bank.choose(step.adapters)
        step, values = self._enter(step)
        if not len(step.token_ids):
            return values[STREAM]
        positions = values[POSITIONS] = step.positions.T
        for name, rotary in self._rotaries.items():
            values[name] = rotary(positions)
        caches, is_narrowed = step.caches, len(step.wanted) < len(positions)
        if self._reads_late and is_narrowed:  # now, while the device has the least left to do
            wanted = step.wanted.cpu().numpy()
            caches = [CacheView(pool, batch.narrowed(wanted)) for pool, batch in caches]
        for operation in self._for_all:
            operation.run(values, step.caches)
        if not len(step.wanted):
            return values[STREAM][:0]
        if is_narrowed:
            values = {name: value.index_select(0, step.wanted) for name, value in values.items()}
            if self._bank:
                self._bank.choose(step.adapters, step.wanted)
        for operation in self._for_wanted:
            operation.run(values, caches)
        return values[STREAM]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self._spec.vocab_size, dtype=torch.float32)
        logits, cap = self._head(hidden), self._spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def cross_scores(
        self, step: Step, source: torch.Tensor, heads: Sequence[tuple[int, int]]
    ) -> torch.Tensor:
        """Float32 [heads, tokens, len(source)], before the softmax. The source's KV must exist."""
        entry, scores = self._enter, list[torch.Tensor]()
        step, values = entry(step)
        assert isinstance(entry, CrossEntry) and not self._rotaries
        for operation in self._operations:
            if isinstance(operation, Attend) and operation.attention.reach.stop:
                attention, layer = operation.attention, operation.layer
                if own := [head for at, head in heads if at == layer]:
                    pair = values[operation.source], entry.keys(layer, source)
                    q, k = (x.unflatten(1, (attention.heads, -1))[:, own].float() for x in pair)
                    scores.append(torch.einsum("thd,shd->hts", q, k) * attention.scale)
            operation.run(values, step.caches)
        return torch.cat(scores)

    def _embed(self, step: Step) -> tuple[Step, Values]:
        x = self._look_up(step.token_ids)
        if self._spec.embedding_scale != 1:
            x *= rounded_factor(self._spec.embedding_scale, x.dtype)
        values = {STREAM: x}
        if step.media is not None:
            tokens, rows = step.media
            x[tokens], *deeper = rows.to(x).split(self._spec.hidden, dim=1)
            for index, part in enumerate(deeper):
                values[_deep_input(index)] = torch.zeros_like(x).index_copy_(0, tokens, part)
        return step, values


def rounded_factor(factor: float, dtype: torch.dtype) -> float:
    """An embedding's factor is rounded to the dtype first, as it was in training."""
    return torch.tensor(factor, dtype=dtype).item()


def _needs_every_token(operation: Operation) -> bool:
    if isinstance(operation, Attend):
        return operation.attention.writes or operation.attention.reach.two_way
    return operation.uses_cache


def _load(
    part: Part, before: NormSpec | None, after: NormSpec | None, site: PartSite
) -> list[Operation]:
    weights, hidden = site.weights, site.hidden
    site = replace(site, norm=before.load(weights, hidden) if before else None)
    if after is None:
        return part.load(site)
    operations = part.load(replace(site, target="branch", adds=False))
    norm = after.load(weights, hidden)
    return [*operations, weights.kernels.normalizing(norm, "branch", STREAM, adds=True)]


def _deep_input(layer: int) -> str:
    return f"media for layer {layer}"


@dataclass(eq=False)
class _AddDeepInput(Operation):
    source: str

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        if self.source in values:
            values[STREAM] += values.pop(self.source)
