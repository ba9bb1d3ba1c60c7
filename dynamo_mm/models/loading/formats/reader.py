"""What the readers share: one layer's tensors, and the checks of them against config.json.

A config's `targets` and ignore lists name modules as the version of transformers that wrote it
nested them, so they are not matched. A layer is packed if its tensors are, and their shapes say
which of the config's schemes it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels.weight import MIDDLE, Format, Weight, pack_nibbles, unpack_nibbles
from dynamo_mm.models.loading.checkpoint import Checkpoint

INTEGER_FORMATS: dict[int, Format] = {4: "int4", 8: "int8"}


def count_of(length: int, step: int) -> int:
    return -(-length // step)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields of each row's int32 words, lowest first, as uint8."""
    data = as_bytes(words)
    return unpack_nibbles(data) if bits == 4 else data


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    # Through one axis, because a transposed single row counts as contiguous with any strides.
    return words.flatten().view(torch.uint8).unflatten(0, (len(words), -1))


@dataclass(frozen=True)
class StoredLayer:
    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    dry: bool  # check everything, and give a weight on the meta device

    def __contains__(self, part: str) -> bool:
        return part in self.checkpoint.parts(self.name)

    def refusal(self, cause: str) -> StartupError:
        return StartupError(f"cannot read the quantized layer {self.name}: {cause}")

    def dtype(self, part: str) -> str:
        return self.checkpoint.describe(f"{self.name}.{part}").dtype

    def shape(self, part: str) -> tuple[int, ...]:
        return self.checkpoint.describe(f"{self.name}.{part}").shape

    def load(self, part: str) -> torch.Tensor:
        return self.checkpoint.load(f"{self.name}.{part}")

    def check(self, part: str, dtypes: Collection[str], *shape: int) -> None:
        if (dtype := self.dtype(part)) not in dtypes:
            raise self.refusal(f"its {part} is {dtype}; supported: {', '.join(dtypes)}")
        if self.shape(part) != shape:
            raise self.refusal(
                f"its {part} has shape {self.shape(part)}, but config.json needs {shape}"
            )

    def bits(self, part: str, axis: int, declared: Collection[int]) -> int:
        """Of a matrix whose inputs are packed into words along `axis`."""
        words = self.shape(part)[axis : axis + 1]
        fitting = [bits for bits in declared if words == (count_of(self.inputs * bits, 32),)]
        return fitting[0] if fitting else min(declared)  # which `check` then refuses

    def span(self, length: int, scales: int, declared: Collection[int]) -> int:
        """How many of `length` rows or columns share each of `scales`."""
        if scales == 1:
            return length
        fitting = {size for size in declared if size > 0 and count_of(length, size) == scales}
        if len(fitting) != 1:
            raise self.refusal(
                f"config.json does not say how {scales} scales cover {length} values"
            )
        return fitting.pop()

    def order(self, part: str, group: int) -> torch.Tensor | None:
        """The inputs sorted by group, where `part` names each one's group and they are not."""
        if part not in self:
            return None
        self.check(part, ("I32", "I64"), self.inputs)
        groups, plain = self.load(part).long(), torch.arange(self.inputs) // group
        if torch.equal(groups, plain) or bool((groups == -1).all()):  # -1: never filled in
            return None
        groups, order = groups.sort(stable=True)
        if not torch.equal(groups, plain):
            raise self.refusal(f"its {part} does not make groups of {group}")
        return order

    def empty(
        self, format: Format, group: int, order: torch.Tensor | None = None, *, has_zeros: bool
    ) -> Weight:
        """The order is real, because it decides whether layers can be joined or divided."""
        weight = Weight.empty(format, self.outputs, self.inputs, group, has_zeros=has_zeros)
        return replace(weight, order=order)

    def weight(
        self,
        format: Format,
        data: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        group: int,
        order: torch.Tensor | None = None,
    ) -> Weight:
        """`data` has its columns in the inputs' order, and may be padded to whole words."""
        if zeros is not None:
            zeros = None if bool((zeros == MIDDLE[format]).all()) else zeros.contiguous()
        if order is not None:
            is_int4 = format == "int4"
            data = pack_nibbles(unpack_nibbles(data)[:, order]) if is_int4 else data[:, order]
        data = data[:, : count_of(self.inputs, 2) if format == "int4" else self.inputs].contiguous()
        return Weight(format, data, self.inputs, scales.float().contiguous(), zeros, group, order)


@dataclass(frozen=True)
class StackedExpert(StoredLayer):
    """One of the matrices in the tensor `name`. Its `weight_scale` is in `name` + `_scale`."""

    number: int
    inputs_first: bool

    def __contains__(self, part: str) -> bool:
        return self._tensor(part) in self.checkpoint

    def dtype(self, part: str) -> str:
        return self.checkpoint.describe(self._tensor(part)).dtype

    def shape(self, part: str) -> tuple[int, ...]:
        shape = self.checkpoint.describe(self._tensor(part)).shape
        if shape[:1] != self.checkpoint.describe(self.name).shape[:1] or shape[0] <= self.number:
            raise self.refusal(f"its {part} is not given for each expert")
        return shape[:0:-1] if self.inputs_first else shape[1:]

    def load(self, part: str) -> torch.Tensor:
        values = self.checkpoint.load(self._tensor(part), self.number)
        return values.t() if self.inputs_first else values

    def _tensor(self, part: str) -> str:
        return self.name + part.removeprefix("weight")


class Reader(ABC):
    """Made from a `quantization_config`, which it refuses if it cannot read all that it says."""

    #: The tensors of a layer that it takes account of. Any of them but `weight` marks it as packed.
    parts: frozenset[str]

    @abstractmethod
    def read(self, layer: StoredLayer) -> Weight: ...
