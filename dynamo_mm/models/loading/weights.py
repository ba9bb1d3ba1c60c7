"""Builds the kernels' layers from named tensors, one at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from dynamo_mm.kernels import Kernels, Linear, Norm, PagedAttention, RoutedExperts, Routing, Weight
from dynamo_mm.kernels.experts import Expert
from dynamo_mm.kernels.reference import SideBySide
from dynamo_mm.models.config import require
from dynamo_mm.models.loading.checkpoint import Cut, TensorSource
from dynamo_mm.models.loading.lora.bank import AdapterBank
from dynamo_mm.models.loading.lora.origins import Origin, OriginTracer
from dynamo_mm.models.loading.rounding import Rounding

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}
_TABLE_ROWS = 8192
# Up to so many values, a table's model is so quick that widening its rows would slow every step.
_SMALL_TABLE = 1 << 25


def kernel_activation(name: str) -> str:
    """The kernels' name for an activation that a config names."""
    require("activation", name, *_ACTIVATIONS)
    return _ACTIVATIONS[name]


class Weights:
    def __init__(self, source: TensorSource, kernels: Kernels, rounding: Rounding) -> None:
        self.source = source
        self.kernels = kernels
        self._rounding = rounding
        self.bytes_loaded = 0
        self.bank: AdapterBank | None = None
        # For the cache: where to note each finished matrix, and those that an earlier load noted.
        self.made: list[Weight] | None = None
        self.ready: Iterator[Weight] | None = None

    @property
    def matrix_device(self) -> torch.device:
        """To read a matrix for `layer` onto. One that is ready is only checked."""
        return torch.device("meta") if self.ready else self.kernels.device

    def take_adapters(self, bank: AdapterBank) -> OriginTracer:
        """Call it before anything is loaded."""
        self.bank = bank
        self.source = self._tracer = OriginTracer(self.source)
        return self._tracer

    def origin(self, rows: Mapping[str, int], inputs: int, cut: Cut | None = None) -> Origin | None:
        """For `layer`, of a matrix that is these layers' weights, one after another."""
        if self.bank is None or any(".experts." in name for name in rows):
            return None
        parts, columns = [], slice(None)
        for name, count in rows.items():
            own = cut or self._cut(name, (count, inputs))
            if own and own.axis:
                columns, own = slice(own.part.start, own.part.stop), None
            parts.append(
                self._tracer.trace(self.source, name, len(own.part) if own else count, own)
            )
        return Origin(tuple(parts), inputs, columns)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = torch.empty(shape, dtype=dtype or self.kernels.dtype, device=self.kernels.device)
        self.source.read(name, out)
        self.bytes_loaded += out.nbytes
        return out

    def embedding(self, name: str, rows: int, width: int) -> Callable[[torch.Tensor], torch.Tensor]:
        """From token ids to their rows."""
        if packed := self._packed(name, rows, width):
            return self.layer(name, packed).rows
        if self._rounding.quantization and rows * width > _SMALL_TABLE:
            # Rows are only looked up, so they stay in their order and out of the kernels' layout.
            plain = Kernels(self.kernels.device, self.kernels.dtype, "")
            return plain.linear(self._once(lambda: self._rounded(name, rows, width, plain))).rows
        table = self._once(lambda: Weight.of(self._stack({name: rows}, "weight", width))).data
        self.bytes_loaded += table.nbytes
        return partial(torch.index_select, table, 0)

    def attention(self, heads: int, kv_heads: int, *rest: Any, **options: Any) -> PagedAttention:
        """`Kernels.attention`, for the heads whose weights are loaded."""
        return self.kernels.attention(heads, kv_heads, *rest, **options)

    def share(self, count: int) -> range:
        """Which of `count` independent parts, such as experts, to load."""
        return range(count)

    def moe(self, experts: Sequence[Expert], first: int, routing: Routing) -> RoutedExperts:
        """From the experts of `share`, one that stands for all."""
        return self.kernels.moe(experts, first, routing)

    def norm(
        self, name: str, width: int, eps: float, kind: Literal["rms", "layer"] = "rms"
    ) -> Norm:
        weight = self.tensor(f"{name}.weight", width, dtype=torch.float32)
        bias = self.tensor(f"{name}.bias", width, dtype=torch.float32) if kind == "layer" else None
        return Norm(weight, bias, eps, kind)

    def linear(
        self,
        outputs: Mapping[str, int],
        *inputs: int,
        bias: bool | Collection[str] = True,
        activation: str | None = None,
        norm: Norm | None = None,
        scale: str | None = None,
        adaptable: bool = True,
        exact: bool = False,
    ) -> Linear:
        """One product for all `outputs`, each a layer's name and width.

        Several `inputs` are the shape of a patch convolution, which is never quantized.
        `bias` may name the layers that have one. `scale` names a tensor with a factor per output.
        """
        matrices = self._matrices(outputs, inputs)
        origin = self.origin(outputs, inputs[0]) if adaptable and len(inputs) == 1 else None
        offsets = None
        if bias:
            offsets = self._stack(outputs, "bias", only=outputs if bias is True else bias)
        if scale:
            (name,) = outputs
            factors = self.tensor(scale, matrices[name].outputs)
            if not factors.is_meta:  # arithmetic in a dry run would import torch's compiler
                if not self.ready:
                    matrices[name] = matrices[name].scaled(factors)
                offsets = None if offsets is None else offsets * factors
                origin = origin and replace(origin, factors=factors)
        if len(matrices) == 1:
            ((name, matrix),) = matrices.items()
            exact |= len(inputs) > 1
            options: Any = {"activation": activation, "norm": norm, "exact": exact}
            return self.layer(name, matrix, offsets, origin=origin, **options)
        widths = [matrix.outputs for matrix in matrices.values()]
        biases = [None] * len(widths) if offsets is None else offsets.split_with_sizes(widths)
        parts = [
            self.layer(*named, own, norm=norm, origin=origin and origin.only(number))
            for number, (named, own) in enumerate(zip(matrices.items(), biases, strict=True))
        ]
        return SideBySide(parts, activation)

    def layer(
        self,
        name: str,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        activation: str | None = None,
        norm: Norm | None = None,
        exact: bool = False,
        origin: Origin | None = None,
    ) -> Linear:
        """Where a matrix is rounded, unless `exact`, and counted. Its floats are then let go."""
        if not (exact or self.ready):
            weight = self._rounding(weight, name, norm, self.kernels)
        self.bytes_loaded += weight.nbytes + (0 if bias is None else bias.nbytes)
        weight = self._once(partial(self.kernels.arranged, weight, activation))
        if self.bank and origin:
            return self.bank.add_layer(origin, weight, bias, activation, norm)
        return self.kernels.linear(weight, bias, activation=activation, norm=norm)

    def _once(self, make: Callable[[], Weight]) -> Weight:
        weight = next(self.ready) if self.ready else make()
        if self.made is not None:
            self.made.append(weight)
        return weight

    def _rounded(self, name: str, rows: int, width: int, plain: Kernels) -> Weight:
        """A table can be as large as the rest of its model, so it is never whole in floats."""
        cut, kernels = self._cut(name, (rows, width)), self.kernels
        own = cut.part if cut else range(rows)
        parts = []
        for start in range(0, len(own), _TABLE_ROWS):
            part = own[start : start + _TABLE_ROWS]
            values = torch.empty(len(part), width, dtype=kernels.dtype, device=kernels.device)
            self.source.read(f"{name}.weight", values, Cut(0, part, rows))
            parts.append(Rounding("int8")(Weight.of(values), name, None, plain))
        self.bytes_loaded += sum(part.nbytes for part in parts)
        return Weight.join(parts)

    def _matrices(self, outputs: Mapping[str, int], inputs: tuple[int, ...]) -> dict[str, Weight]:
        """One for all `outputs`, under the first name, or one for each if they cannot be joined."""
        first = next(iter(outputs))
        found = [self._packed(*part, *inputs) for part in outputs.items() if len(inputs) == 1]
        if not any(found):
            return {first: Weight.of(self._stack(outputs, "weight", *inputs).flatten(1))}
        parts = [
            packed or Weight.of(self._stack({name: count}, "weight", *inputs))
            for (name, count), packed in zip(outputs.items(), found, strict=True)
        ]
        if all(map(parts[0].joins, parts)):
            return {first: Weight.join(parts)}
        return dict(zip(outputs, parts, strict=True))

    def _cut(self, layer: str, shape: tuple[int, ...]) -> Cut | None:
        """The part to load of a layer's weight or bias, if not all."""
        return None

    def _packed(self, layer: str, outputs: int, inputs: int) -> Weight | None:
        return self.source.packed(layer, outputs, inputs, dry=self.matrix_device.type == "meta")

    def _stack(
        self, rows: Mapping[str, int], part: str, *rest: int, only: Collection[str] | None = None
    ) -> torch.Tensor:
        """Each layer's tensor `part`, one after another. Layers outside `only` get zeros."""
        cuts = [self._cut(name, (count, *rest)) for name, count in rows.items()]
        shapes = [
            [
                len(cut.part) if cut and cut.axis == axis else n
                for axis, n in enumerate((count, *rest))
            ]
            for count, cut in zip(rows.values(), cuts, strict=True)
        ]
        counts, kernels = [shape[0] for shape in shapes], self.kernels
        device = self.matrix_device if part == "weight" else kernels.device
        out = torch.empty(sum(counts), *shapes[0][1:], dtype=kernels.dtype, device=device)
        for name, cut, own in zip(rows, cuts, out.split_with_sizes(counts), strict=True):
            if only is None or name in only:
                self.source.read(f"{name}.{part}", own, cut)
            elif not own.is_meta:
                own.zero_()
        return out
