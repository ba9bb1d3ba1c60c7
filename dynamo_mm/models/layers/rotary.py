"""Rotary position tables, in the form that the kernels take: cosines and then sines."""

import torch

from dynamo_mm.models.config import ModelConfig, TextConfig


def frequencies(theta: float, width: int) -> torch.Tensor:
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def rotary_table(angles: torch.Tensor) -> torch.Tensor:
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class TextRotary:
    """Computed per step, since a clip's time positions can lie beyond the context length."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        text = config.text
        if text.rope_type in ("default", "dynamic"):
            rates, self._scale = frequencies(text.rope_theta, text.head_dim), 1.0
        else:
            from transformers import ROPE_INIT_FUNCTIONS, AutoConfig

            full_config = AutoConfig.from_pretrained(config.directory).get_text_config()
            rates, self._scale = ROPE_INIT_FUNCTIONS[text.rope_type](full_config)
        self._rates = rates.to(device)
        self._axes = _frequency_axes(text).to(device) if text.mrope_section else None

    def __call__(self, positions: torch.Tensor) -> torch.Tensor:
        steps = positions.T if self._axes is None else positions.T.index_select(1, self._axes)
        table = rotary_table(steps * self._rates)
        return table if self._scale == 1 else table.mul_(self._scale)


def _frequency_axes(text: TextConfig) -> torch.Tensor:
    """Which of time, height and width turns each frequency."""
    if not text.mrope_interleaved:
        return torch.arange(3).repeat_interleave(torch.tensor(text.mrope_section))
    axes = torch.zeros(text.head_dim // 2, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * text.mrope_section[axis] : 3] = axis
    return axes
