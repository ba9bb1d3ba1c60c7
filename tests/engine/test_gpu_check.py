import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers as tf

from dynamo_mm.bench.gpu_check import command, draws, packing, roofline, subject
from dynamo_mm.bench.gpu_check.runners import Ours
from dynamo_mm.cli.main import main
from dynamo_mm.engine.noise import RowNoise
from dynamo_mm.models.families.qwen_towers import Qwen25Tower
from dynamo_mm.models.registry import open_model


@pytest.fixture
def check(checkpoint, tmp_path, monkeypatch, capsys):
    sizes = {"_REPEATS": 1, "_DECODE_PROMPT": 16, "_DECODE_TOKENS": 4, "_PREFILL_TOKENS": 64}
    for name, value in sizes.items():
        monkeypatch.setattr(command, name, value)
    config = tf.AutoConfig.from_pretrained(checkpoint("qwen2_5_vl"))
    config.text_config.initializer_range = config.vision_config.initializer_range = 0.1
    config.save_pretrained(tmp_path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flags = ["--device", device, "--config", str(tmp_path / "config.json")]
    return lambda: (main(["check", "gpu", *flags]), capsys.readouterr().out)


def test_it_times_both_and_accepts_a_right_answer(check):
    status, output = check()
    assert (status, output.count("is right")) == (0, 4), output
    assert len(re.findall(r"^(int4|FP8) (decode|prefill), .*%$", output, re.M)) == 6
    assert "--quantization int4 answers" in output
    assert len(re.findall(r"^(decode|prefill), .*%$", output, re.M)) == 3


def test_the_command_starts_without_an_install_or_a_servers_packages():
    code = """if True:
        import importlib.metadata as metadata, runpy, sys
        sys.modules |= dict.fromkeys("aiohttp av nixl pillow_heif psutil ray uvloop".split())
        version = metadata.version
        metadata.version = lambda name: version("not-installed" if name == "dynamo-mm" else name)
        runpy.run_module("dynamo_mm", run_name="__main__")"""
    words = [sys.executable, "-c", code, "check", "gpu", "--device", "cpu", "--config", "none"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (1, "dynamo-mm: none is not a file\n")


def test_it_notices_a_broken_tower(check, monkeypatch):
    encode = Qwen25Tower.__call__
    monkeypatch.setattr(Qwen25Tower, "__call__", lambda s, tiles: encode(s, [~t for t in tiles]))
    status, output = check()
    assert (status, "image is WRONG" in output) == (1, True), output


def test_it_notices_wrong_packed_values(check, monkeypatch):
    def reverse(weight, group):
        return int4.round(weight.flip(1), group)[0], int4.round(weight, group)[1]

    int4 = packing.PACKINGS["int4"]
    monkeypatch.setitem(packing.PACKINGS, "int4", int4._replace(round=reverse))
    status, output = check()
    assert (status, re.findall(r"(\w+) answer is WRONG", output)) == (1, ["int4"]), output


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda sampling, row: replace(sampling, seed=sampling.seed + row), "on its batch"),
        (lambda sampling, row: replace(sampling, top_p=1.0), "keep other tokens"),
        (lambda sampling, row: replace(sampling, temperature=1.0), "do not follow the softmax"),
        (lambda sampling, row: replace(sampling, seed=0), "the same draws"),
        (lambda sampling, row: replace(sampling, top_k=0), "outside its top-k"),
        (lambda sampling, row: replace(sampling, top_k=1), "only the likeliest"),
    ],
)
def test_it_names_a_samplers_fault(checkpoint, monkeypatch, spoil, fault):
    def spoiled(self, logits, given):
        return perturb(self, logits, [(spoil(s, row), at) for row, (s, at) in enumerate(given)])

    perturb, cpu = RowNoise.__call__, torch.device("cpu")
    monkeypatch.setattr(RowNoise, "__call__", spoiled)
    ours = Ours(open_model(checkpoint("llama")), cpu, 2048)
    assert fault in " ".join(draws.faults(ours, cpu, 1000))


def test_the_model_has_the_published_size_and_the_roofline_counts_its_weights():
    config = subject.seven_billion()
    with torch.device("meta"):
        model = tf.AutoModelForImageTextToText.from_config(config)
    assert model.num_parameters() == 8_292_166_656
    read = [*model.model.language_model.layers.parameters(), model.lm_head.weight]
    weights = sum(matrix.numel() for matrix in read if matrix.ndim == 2)
    assert roofline.decode_bytes(config.text_config, 1, 0) == 2 * weights
