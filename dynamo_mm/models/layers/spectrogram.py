"""The log-mel features that Whisper's encoder takes, from a window of 16-bit samples."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.config import Json, ModelConfig, read_json, require

_TOP_HERTZ = 8000
_DECADES_KEPT = 8  # below the loudest value
# Slaney's mel scale is linear up to this point, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS = 1000, 15
_LOG_STEP = math.log(6.4) / 27


@dataclass(frozen=True)
class Framing:
    """All but `rate` count samples."""

    rate: int
    window: int
    hop: int
    fft: int


def read_audio_settings(config: ModelConfig) -> Json:
    nested = read_json(config.directory / "processor_config.json").get("feature_extractor")
    return nested or read_json(config.directory / "preprocessor_config.json")


def read_framing(config: ModelConfig, positions: int) -> Framing:
    """`positions` is the encoder's length, at two frames each."""
    settings = read_audio_settings(config)
    for name in ("dither", "padding_value"):
        require(f"audio setting {name}", settings.get(name, 0), 0)
    rate, hop = settings.get("sampling_rate", 16000), settings.get("hop_length", 160)
    window = 2 * positions * hop
    require("audio setting chunk_length", settings.get("chunk_length", 30), window / rate)
    return Framing(rate, window, hop, settings.get("n_fft", 400))


class Spectrogram:
    def __init__(self, framing: Framing, bins: int, device: torch.device) -> None:
        self._framing = framing
        taper = np.hanning(framing.fft + 1)[:-1]
        self._taper = torch.tensor(taper, dtype=torch.float32, device=device)
        self._filters = torch.tensor(_filters(framing, bins), dtype=torch.float32, device=device)

    def __call__(self, samples: np.ndarray) -> torch.Tensor:
        """float32 [frames, bins] of a whole window, which silence fills up."""
        framing = self._framing
        wave = to_device(samples, self._taper.device).float() / 2**15
        wave = F.pad(wave, (0, framing.window - len(wave)))
        spectrum = torch.stft(
            wave, framing.fft, framing.hop, window=self._taper, return_complex=True
        ).T[:-1]
        power = spectrum.real.square() + spectrum.imag.square()
        levels = (power @ self._filters).clamp_(min=1e-10).log10_()
        return levels.clamp(min=levels.max() - _DECADES_KEPT).add_(4).div_(4)


def _filters(framing: Framing, bins: int) -> np.ndarray:
    """[frequencies, bins]: triangles of equal area, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + math.log(_TOP_HERTZ / _KNEE_HERTZ) / _LOG_STEP, bins + 2)
    above_knee = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    return triangles(corners, framing.fft, framing.rate) * 2 / (corners[2:] - corners[:-2])


def triangles(corners: np.ndarray, fft: int, rate: int) -> np.ndarray:
    """[frequencies, bins], each of height 1 and over three neighbouring `corners`, in hertz."""
    hertz = np.fft.rfftfreq(fft, 1 / rate)
    threes = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.stack([np.interp(hertz, three, (0, 1, 0)) for three in threes], axis=1)
