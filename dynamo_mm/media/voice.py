"""Finding speech in sound, with Silero's network on its published weights.

Its package is never imported: that would set torch's threads for the whole process, and its own
model takes one chunk at a time.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

RATE, CHUNK = 16_000, 512
_OVERLAP = 64
_BLOCK = 512 * CHUNK
# The network misses faint speech, so it hears each chunk at the level of the loudest recent one.
_RECENT_CHUNKS = 32
_FAINTEST, _USUAL_PEAK = 16, 0.5
# With a longer memory it gets used to a flat voice, and takes half of its words for noise.
_MEMORY_CHUNKS = 64
_MAYBE, _LIKELY = 0.25, 0.5
_LEAST_CHUNKS, _PAUSE_CHUNKS = 4, 16
_MARGIN = RATE // 10


@dataclass(frozen=True)
class Recording:
    samples: np.ndarray  # int16, at `RATE`
    speech: list[range]  # as `find_speech` gives it

    def speech_in(self, part: range) -> list[range]:
        first = bisect_right(self.speech, part.start, key=lambda span: span.stop)
        last = bisect_left(self.speech, part.stop, key=lambda span: span.start)
        return [
            range(max(s.start, part.start), min(s.stop, part.stop)) for s in self.speech[first:last]
        ]


@cache
def _network() -> tuple[dict[str, torch.Tensor], torch.nn.LSTM]:
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    weights, memory = load_file(str(path)), torch.nn.LSTM(128, 128, device="meta")
    stored = {
        name: weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in memory.state_dict()
    }
    memory.load_state_dict(stored, assign=True)
    return weights, memory


class Detector:
    """Listens to one recording, which may come in parts of any length."""

    def __init__(self) -> None:
        self._unheard = torch.zeros(_OVERLAP)
        self._peaks = torch.zeros(_RECENT_CHUNKS - 1)
        self._state: tuple[torch.Tensor, torch.Tensor] | None = None
        self._heard = 0

    @torch.inference_mode()
    def hear(self, samples: np.ndarray) -> np.ndarray:
        """The chance of speech in each chunk that these samples, int16 at `RATE`, complete."""
        sound = torch.cat([self._unheard, torch.from_numpy(samples.astype(np.float32))])
        count = (len(sound) - _OVERLAP) // CHUNK
        self._unheard = sound[count * CHUNK :]
        if not count:
            return np.zeros(0, np.float32)
        chunks = sound.unfold(0, _OVERLAP + CHUNK, CHUNK)
        peaks = torch.cat([self._peaks, (chunks.amax(1) - chunks.amin(1)) / 2])
        self._peaks = peaks[count:]
        levels = peaks.unfold(0, _RECENT_CHUNKS, 1).amax(1, keepdim=True).clamp(min=_FAINTEST)
        return self.chances((chunks - chunks.mean(1, keepdim=True)) * (_USUAL_PEAK / levels))

    @torch.inference_mode()
    def chances(self, chunks: torch.Tensor) -> np.ndarray:
        """The network alone. Each row is a chunk within ±1, after the end of the one before."""
        weights, memory = _network()
        frames = F.pad(chunks, (0, _OVERLAP), mode="reflect").unfold(1, 256, 128).contiguous()
        x = torch.hypot(*F.linear(frames, weights["stft_conv.weight"][:, 0]).chunk(2, -1)).mT
        for name, stride in {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}.items():
            x = F.conv1d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, 1).relu()
        outputs, first = [], _MEMORY_CHUNKS - self._heard % _MEMORY_CHUNKS
        for part in x[:, :, 0].tensor_split(list(range(first, len(x), _MEMORY_CHUNKS))):
            state = self._state if self._heard % _MEMORY_CHUNKS else None
            output, self._state = memory(part, state)
            outputs.append(output)
            self._heard += len(part)
        x = torch.cat(outputs).relu() @ weights["final_conv.weight"].flatten()
        return (x + weights["final_conv.bias"]).sigmoid().numpy()


def find_speech(samples: np.ndarray, checkpoint: Callable[[], None]) -> list[range]:
    """The samples between one pause and the next, in order. `checkpoint` may raise."""
    detector, blocks = Detector(), []
    for start in range(0, len(samples), _BLOCK):
        checkpoint()
        blocks.append(detector.hear(samples[start : start + _BLOCK]))
    chances = np.concatenate(blocks)
    heard = np.flatnonzero(chances > _MAYBE)
    runs = np.split(heard, np.flatnonzero(np.diff(heard) > _PAUSE_CHUNKS) + 1)
    return [
        range(max(0, run[0] * CHUNK - _MARGIN), min((run[-1] + 1) * CHUNK + _MARGIN, len(samples)))
        for run in runs
        if (chances[run] > _LIKELY).sum() >= _LEAST_CHUNKS
    ]
