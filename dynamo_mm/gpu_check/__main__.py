"""Check and time the engine on a GPU, beside transformers and the roofline."""

import argparse
import gc
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from dynamo_mm.gpu_check import roofline, subject
from dynamo_mm.gpu_check.runners import Ours, Transformers
from dynamo_mm.protocol.request import Sampling

_CHECKED_TOKENS = 32
_BATCHES = (1, 32)
_DECODE_PROMPT, _DECODE_TOKENS = 128, 64
_PREFILL_TOKENS = 2048
_REPEATS = 3
_DECODE_TARGET, _PREFILL_TARGET = 0.70, 0.55
# bfloat16 rounds differently in each program, so the error of transformers sets the scale.
_ERROR_FACTOR, _ERROR_FLOOR = 2, 0.005


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m dynamo_mm.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", type=torch.device)
    add("--config", type=Path, metavar="FILE", help="another Qwen2.5-VL config.json than the 7B's")
    add("--bandwidth", type=float, default=3350, metavar="GB/S", help="default: an H100 SXM's")
    add("--peak", type=float, default=989, metavar="TFLOP/S", help="default: an H100 SXM's")
    args = parser.parse_args(argv)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if args.config and not args.config.is_file():
        parser.error(f"{args.config} is not a file")
    config = (
        tf.Qwen2_5_VLConfig.from_pretrained(args.config) if args.config else subject.seven_billion()
    )
    with tempfile.TemporaryDirectory() as folder:
        print("Writing a checkpoint with random weights", flush=True)
        subject.write_checkpoint(config, args.device, Path(folder))
        return _compare(config, Path(folder), args)


def _compare(config: Any, folder: Path, args: argparse.Namespace) -> int:
    question = subject.ImagePrompt(config)
    _free_memory()
    ours = Ours(folder, args.device, 2 * max(_BATCHES) * (_DECODE_PROMPT + _DECODE_TOKENS))
    name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
    print(f"{name}: {ours.description}", flush=True)
    tokens = ours.answer(question.prompt, Sampling(_CHECKED_TOKENS, logprobs=0), tile=question.tile)
    inputs = question.inputs([token.token_id for token in tokens])
    our_times = _step_seconds(ours)
    del ours
    _free_memory()
    theirs = Transformers(folder, args.device, torch.bfloat16)
    their_logprobs = theirs.logprobs(inputs, len(tokens))
    _print_speeds(our_times, _step_seconds(theirs), config.text_config, args)
    del theirs
    _free_memory()

    exact = Transformers(folder, args.device, torch.float32).logprobs(inputs, len(tokens))
    error = float((torch.tensor([token.logprob for token in tokens]) - exact).abs().mean())
    their_error = float((their_logprobs - exact).abs().mean())
    is_right = error <= _ERROR_FACTOR * their_error + _ERROR_FLOOR
    print(
        f"\nThe answer about an image is {'right' if is_right else 'WRONG'}: logprobs differ from "
        f"float32's by {error:.4f} on average, and those of transformers by {their_error:.4f}."
    )
    return 0 if is_right else 1


def _step_seconds(runner: Ours | Transformers) -> list[float]:
    """A decode step at each batch size, and then a prefill."""

    def median(prompt: int, batch: int, tokens: int) -> float:
        ids = subject.plain_ids(prompt)
        runs = [runner.seconds(ids, batch, tokens) for _ in range(1 + _REPEATS)]
        return statistics.median(runs[1:])

    steps = [
        (median(_DECODE_PROMPT, batch, 1 + _DECODE_TOKENS) - median(_DECODE_PROMPT, batch, 1))
        / _DECODE_TOKENS
        for batch in _BATCHES
    ]
    return [*steps, median(_PREFILL_TOKENS, 1, 1)]


def _print_speeds(
    ours: list[float], theirs: list[float], text: Any, args: argparse.Namespace
) -> None:
    context = _DECODE_PROMPT + _DECODE_TOKENS // 2
    rows = [
        (f"decode, batch {n}", roofline.decode_bytes(text, n, context) / args.bandwidth / 1e9)
        for n in _BATCHES
    ]
    operations = roofline.prefill_operations(text, _PREFILL_TOKENS)
    rows.append((f"prefill, {_PREFILL_TOKENS} tokens", operations / args.peak / 1e12))
    print(f"\n{'ms':22}{'ours':>10}{'transformers':>14}{'roofline':>10}{'reached':>9}{'target':>8}")
    for (name, least), own, other in zip(rows, ours, theirs, strict=True):
        target = _DECODE_TARGET if name.startswith("decode") else _PREFILL_TARGET
        times = f"{own * 1e3:10.2f}{other * 1e3:14.2f}{least * 1e3:10.2f}"
        print(f"{name:22}{times}{least / own:9.0%}{target:8.0%}", flush=True)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    sys.exit(main())
