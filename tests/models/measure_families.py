"""Times each kind of decoder at a published model's widths, with random weights.

python -m tests.models.measure_families [NAME...]

A large model keeps only its first layers, and the same share of its vocabulary.
"""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers as tf

from dynamo_mm.bench.gpu_check.runners import Ours
from dynamo_mm.bench.gpu_check.subject import plain_ids
from dynamo_mm.models.registry import open_model

PROMPT, STEPS, REPEATS, PAIRS = 512, 16, 3, 9


def _sizes(hidden, inner, layers, heads, kv_heads, head_dim, vocabulary, **more):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    names += "num_key_value_heads", "head_dim", "vocab_size"
    values = hidden, inner, layers, heads, kv_heads, head_dim, vocabulary
    return dict(zip(names, values, strict=True)) | more


SHAPES = {
    "Qwen3.5-0.8B": tf.Qwen3_5TextConfig(
        **_sizes(1024, 3584, 24, 8, 2, 256, 248320),
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "Qwen3.5-35B-A3B": tf.Qwen3_5MoeTextConfig(num_hidden_layers=4, vocab_size=24832),
    "Qwen3-30B-A3B": tf.Qwen3MoeConfig(**_sizes(2048, 6144, 4, 32, 4, 128, 12672)),
    "Gemma-3-1B": tf.Gemma3TextConfig(
        **_sizes(1152, 6912, 26, 4, 1, 256, 262144), sliding_window=512
    ),
    "Gemma-4-E2B": tf.Gemma4TextConfig(
        **_sizes(1536, 6144, 15, 8, 1, 256, 112384),
        vocab_size_per_layer_input=112384,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 3,
        num_kv_shared_layers=9,
        use_double_wide_mlp=True,
    ),
    "Mistral-7B": tf.MistralConfig(num_hidden_layers=4, vocab_size=4000),
}


def seconds(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def least_seconds(run):
    return min(seconds(run) for _ in range(REPEATS))


def step_bytes(model):
    """The bfloat16 weights that one token reads: no table that is only looked up in."""
    config, total = model.config, 0
    for name, weight in model.named_parameters(remove_duplicate=False):
        if ".experts." in name:
            total += weight.numel() * config.num_experts_per_tok // config.num_experts
        elif "embed_tokens" not in name:
            total += weight.numel()
    return 2 * total


def time_ours(config):
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        ours = Ours(open_model(Path(folder), random_weights=True), torch.device("cpu"), 2048)
    short, long = plain_ids(16), plain_ids(PROMPT)
    first = least_seconds(lambda: ours.seconds(short, 1, 1))
    values, steps, rates = torch.ones(2**29), [], []
    # In turns, as a shared machine's bandwidth changes from second to second.
    for _ in range(PAIRS):
        rates.append(values.nbytes / seconds(values.sum))
        steps.append((ours.seconds(short, 1, 1 + STEPS) - first) / STEPS)
    prefill = least_seconds(lambda: ours.seconds(long, 1, 1))
    return statistics.median(steps), statistics.median(rates), prefill


@torch.inference_mode()
def time_transformers(unloaded):
    """In its faster type: float32, unless the processor has BF16 instructions."""
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    model = unloaded.to(dtype).to_empty(device="cpu").eval()
    for weight in model.parameters():
        weight.copy_(torch.randn(weight.shape[-2:]) * 0.02 if weight.ndim > 1 else 1)
    for buffer in model.buffers():
        buffer.fill_(1)
    ids = torch.tensor(plain_ids(PROMPT)).long()[None]
    return least_seconds(lambda: model(ids, logits_to_keep=1))


def main(names):
    print("| Shape | Layers | Step, ms | Bandwidth, GB/s | Share | Prefill, s | transformers, s |")
    for name in names or SHAPES:
        config = SHAPES[name]
        with torch.device("meta"):
            unloaded = tf.AutoModelForCausalLM.from_config(config)
        read, (step, rate, prefill) = step_bytes(unloaded), time_ours(config)
        gc.collect()
        theirs = time_transformers(unloaded)
        print(
            f"| {name} | {config.num_hidden_layers} | {step * 1e3:.1f} | {rate / 1e9:.1f} "
            f"| {read / step / rate:.0%} | {prefill:.2f} | {theirs:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
