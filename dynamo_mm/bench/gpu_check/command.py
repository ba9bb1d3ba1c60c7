"""Check and time the engine on a GPU, beside transformers and the roofline."""

import argparse
import gc
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf

from dynamo_mm.bench.gpu_check import draws, packing, roofline, subject
from dynamo_mm.bench.gpu_check.runners import Ours, Transformers
from dynamo_mm.errors import StartupError
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.request import Sampling, Token

_CHECKED_TOKENS = 32
_BATCHES = (1, 32)
_DECODE_PROMPT, _DECODE_TOKENS = 128, 64
_PREFILL_TOKENS = 2048
_REPEATS = 3
_DECODE_TARGET, _PREFILL_TARGET = 0.70, 0.55
# bfloat16 rounds differently in each program, so the error of transformers sets the scale.
_ERROR_FACTOR, _ERROR_FLOOR = 2, 0.005
# A CPU's integer products round the activations to 8 bits too.
_CPU_PACKED_FACTOR = 6

# The seconds for a prompt, its copies, and the tokens of each.
Timer = Callable[[np.ndarray, int, int], float]


def check_gpu(args: argparse.Namespace) -> bool:
    """Whether all was right. `args` has the flags of `dynamo-mm check gpu`."""
    try:
        args.device = torch.device(args.device)
    except RuntimeError:
        raise StartupError(f"--device must be as in cuda:0 or cpu, not {args.device!r}") from None
    if args.device.type == "cuda" and not torch.cuda.is_available():
        raise StartupError("torch finds no GPU")
    if args.config and not args.config.is_file():
        raise StartupError(f"{args.config} is not a file")
    config = (
        tf.Qwen2_5_VLConfig.from_pretrained(args.config) if args.config else subject.seven_billion()
    )
    with tempfile.TemporaryDirectory() as folder:
        print("Writing a checkpoint with random weights", flush=True)
        subject.write_checkpoint(config, args.device, Path(folder))
        return _Check(config, Path(folder), args).run()


class _Check:
    """One model is on the device at a time. Each check prints its findings."""

    def __init__(self, config: Any, folder: Path, args: argparse.Namespace) -> None:
        self._text = config.text_config
        self._question = subject.ImagePrompt(config)
        self._folder = folder
        self._args = args
        self._device: torch.device = args.device

    def run(self) -> bool:
        """Whether all was right. A wrong answer does not stop the other checks."""
        verdicts = [self._bfloat16(), self._sampled(), *map(self._packed, packing.PACKINGS)]
        self._rounded_at_load()
        return all(verdicts)

    def _bfloat16(self) -> bool:
        ours = self._ours(self._folder)
        is_gpu = self._device.type == "cuda"
        name = torch.cuda.get_device_name(self._device) if is_gpu else self._device
        print(f"{name}: {ours.description}", flush=True)
        tokens, our_times = self._answer(ours), _step_seconds(ours.seconds)
        del ours
        their_times = _step_seconds(self._theirs(torch.bfloat16).seconds)
        self._print_speeds("", our_times, their_times, roofline.BFLOAT16_BYTES)
        return self._judge("The answer about an image", tokens, None)

    def _sampled(self) -> bool:
        ours, batch = self._ours(self._folder), max(_BATCHES)
        faults = draws.faults(ours, self._device, self._text.vocab_size)
        sampled = _decode_seconds(partial(ours.seconds, sampling=draws.USUAL), batch)
        verdict = f"WRONG: {'; '.join(faults)}" if faults else "right"
        print(
            f"\nA sampled batch is {verdict}. A step of {batch} takes {sampled * 1e3:.2f} ms with "
            f"top-k and top-p, and {_decode_seconds(ours.seconds, batch) * 1e3:.2f} ms if greedy.",
            flush=True,
        )
        return not faults

    def _packed(self, name: str) -> bool:
        form = packing.PACKINGS[name]
        with tempfile.TemporaryDirectory() as copy:
            packing.write_checkpoint(
                self._theirs(torch.bfloat16).model, form, self._folder, Path(copy)
            )
            ours = self._ours(Path(copy))
            tokens = self._answer(ours)
            self._print_speeds(f"{name} ", _step_seconds(ours.seconds), None, form.weight_bytes)
            del ours
        return self._judge(f"The {name} answer", tokens, form)

    def _rounded_at_load(self) -> None:
        """Its products are those of a packed checkpoint, so this shows only that rounding runs."""
        ours = self._ours(self._folder, "int4")
        self._answer(ours)
        seconds = _decode_seconds(ours.seconds, 1)
        print(f"\n--quantization int4 answers, and a decode step takes {seconds * 1e3:.2f} ms.")

    def _ours(self, folder: Path, quantization: str | None = None) -> Ours:
        _free_memory()
        kv_tokens = 2 * max(_BATCHES) * (_DECODE_PROMPT + _DECODE_TOKENS)
        return Ours(open_model(folder), self._device, kv_tokens, quantization)

    def _theirs(self, dtype: torch.dtype, form: packing.Packing | None = None) -> Transformers:
        _free_memory()
        theirs = Transformers(self._folder, self._device, dtype)
        if form:
            packing.round_in_place(theirs.model, form)
        return theirs

    def _answer(self, ours: Ours) -> list[Token]:
        sampling = Sampling(_CHECKED_TOKENS, logprobs=0)
        tile = self._question.tile
        return ours.answer(self._question.prompt, sampling, tiles={tile.key: tile})

    def _judge(self, what: str, tokens: list[Token], form: packing.Packing | None) -> bool:
        inputs = self._question.inputs([token.token_id for token in tokens])
        theirs, exact = (
            self._theirs(dtype, form).logprobs(inputs, len(tokens))
            for dtype in (torch.bfloat16, torch.float32)
        )
        error = float((torch.tensor([token.logprob for token in tokens]) - exact).abs().mean())
        their_error = float((theirs - exact).abs().mean())
        factor = _CPU_PACKED_FACTOR if form and self._device.type == "cpu" else _ERROR_FACTOR
        is_right = error <= factor * their_error + _ERROR_FLOOR
        print(
            f"\n{what} is {'right' if is_right else 'WRONG'}: logprobs differ from float32's by "
            f"{error:.4f} on average, and those of transformers by {their_error:.4f}.",
            flush=True,
        )
        return is_right

    def _print_speeds(
        self, prefix: str, ours: list[float], theirs: list[float] | None, weight_bytes: float
    ) -> None:
        context, bandwidth = _DECODE_PROMPT + _DECODE_TOKENS // 2, self._args.bandwidth * 1e9
        read = {n: roofline.decode_bytes(self._text, n, context, weight_bytes) for n in _BATCHES}
        rows = [(f"decode, batch {n}", read[n] / bandwidth, _DECODE_TARGET) for n in _BATCHES]
        prefill = roofline.prefill_operations(self._text, _PREFILL_TOKENS) / self._args.peak / 1e12
        rows.append((f"prefill, {_PREFILL_TOKENS} tokens", prefill, _PREFILL_TARGET))
        head = f"{'ours':>10}{'transformers':>14}{'roofline':>10}{'reached':>9}{'target':>8}"
        print(f"\n{'ms':26}{head}")
        for row, (name, least, target) in enumerate(rows):
            other = f"{theirs[row] * 1e3:.2f}" if theirs else "-"
            times = f"{ours[row] * 1e3:10.2f}{other:>14}{least * 1e3:10.2f}"
            print(f"{prefix + name:26}{times}{least / ours[row]:9.0%}{target:8.0%}", flush=True)


def _step_seconds(timer: Timer) -> list[float]:
    """A decode step at each batch size, and then a prefill."""
    steps = [_decode_seconds(timer, batch) for batch in _BATCHES]
    return [*steps, _median(timer, _PREFILL_TOKENS, 1, 1)]


def _decode_seconds(timer: Timer, batch: int) -> float:
    whole, start = (_median(timer, _DECODE_PROMPT, batch, n) for n in (1 + _DECODE_TOKENS, 1))
    return (whole - start) / _DECODE_TOKENS


def _median(timer: Timer, prompt: int, batch: int, tokens: int) -> float:
    ids = subject.plain_ids(prompt)
    runs = [timer(ids, batch, tokens) for _ in range(1 + _REPEATS)]
    return statistics.median(runs[1:])


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
