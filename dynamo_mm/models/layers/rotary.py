"""Rotary position tables, in the form that the kernels take: cosines and then sines."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dynamo_mm.models.config import Json, require

# "dynamic" changes nothing below max_position_embeddings, which is as far as we serve.
_PLAIN = ("default", "dynamic")
_SCALED = ("linear", "proportional", "llama3", "yarn")


def frequencies(theta: float, width: int) -> torch.Tensor:
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def rotary_table(angles: torch.Tensor) -> torch.Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass(frozen=True)
class Rope:
    """How a layer turns its queries and keys. Layers whose ropes are equal share one table."""

    theta: float
    width: int  # the first so many channels of a head turn
    kind: str = "default"
    factor: float | tuple[float, ...] = 1.0  # that divides the frequencies, or each of them
    share: float = 1.0  # of the frequencies; the slower ones are zero
    sections: tuple[int, ...] = ()  # frequencies for time, height and width; empty for one axis
    interleaved: bool = False
    # For llama3 and yarn, whose frequencies transformers computes from the config in that folder.
    directory: Path | None = None
    layer_type: str | None = None

    @classmethod
    def read(
        cls, given: Json, head_dim: int, directory: Path, layer_type: str | None = None
    ) -> "Rope":
        """`given` is as `rope_parameters`. `layer_type` is its key, if the config has several."""
        kind = (given.get("rope_type") or given.get("type") or "default").replace(
            "mrope", "default"
        )
        theta, part = given["rope_theta"], given.get("partial_rotary_factor") or 1.0
        divisors, scale = given.get("long_factor"), given.get("attention_factor")
        if kind == "longrope" and divisors == given.get("short_factor") and scale == 1:
            return cls(theta, int(head_dim * part), "linear", tuple(divisors or ()))
        require("rope_type", kind, *_PLAIN, *_SCALED)
        factor = 1.0 if kind in _PLAIN else given.get("factor") or 1.0
        if kind == "proportional":
            return cls(theta, head_dim, kind, factor, part)
        width = int(head_dim * part)
        require("count of rotated channels, modulo 2,", width % 2, 0)
        if kind in (*_PLAIN, "linear"):
            return cls(theta, width, kind, factor)
        return cls(theta, width, kind, directory=directory, layer_type=layer_type)

    def rates(self) -> tuple[torch.Tensor, float]:
        """The frequencies, and a factor for the whole table."""
        if self.directory is None:
            rates = frequencies(self.theta, self.width) / torch.tensor(self.factor)
            rates[int(self.share * self.width // 2) :] = 0
            return rates, 1.0
        from transformers import ROPE_INIT_FUNCTIONS, AutoConfig

        config = AutoConfig.from_pretrained(self.directory, trust_remote_code=False)
        return ROPE_INIT_FUNCTIONS[self.kind](config.get_text_config(), layer_type=self.layer_type)


class TextRotary:
    """Computed per step, since a clip's time positions can lie beyond the context length."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        rates, self._scale = rope.rates()
        self._rates = rates.to(device)
        self._axes = _frequency_axes(rope).to(device) if rope.sections else None

    def __call__(self, positions: torch.Tensor) -> torch.Tensor:
        """`positions` is [tokens, position axes]."""
        steps = positions[:, :1] if self._axes is None else positions.index_select(1, self._axes)
        if steps.is_cpu:  # torch would wake its threads, which then spin beside the kernels'
            angles = steps.numpy().astype(np.float32) * self._rates.numpy()
            table = torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))
        else:
            table = rotary_table(steps * self._rates)
        return table if self._scale == 1 else table.mul_(self._scale)


def _frequency_axes(rope: Rope) -> torch.Tensor:
    """Which of time, height and width turns each frequency."""
    if not rope.interleaved:
        return torch.arange(3).repeat_interleave(torch.tensor(rope.sections))
    axes = torch.zeros(rope.width // 2, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * rope.sections[axis] : 3] = axis
    return axes
