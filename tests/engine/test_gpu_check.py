import re

import pytest
import torch
import transformers as tf

from dynamo_mm.gpu_check import __main__ as command
from dynamo_mm.gpu_check import roofline, subject
from dynamo_mm.models.families.qwen_towers import Qwen25Tower


@pytest.fixture
def check(checkpoint, tmp_path, monkeypatch, capsys):
    for name, value in {"_REPEATS": 1, "_DECODE_TOKENS": 4, "_PREFILL_TOKENS": 64}.items():
        monkeypatch.setattr(command, name, value)
    config = tf.AutoConfig.from_pretrained(checkpoint("qwen2_5_vl"))
    config.text_config.initializer_range = config.vision_config.initializer_range = 0.1
    config.save_pretrained(tmp_path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flags = ["--device", device, "--config", str(tmp_path / "config.json")]
    return lambda: (command.main(flags), capsys.readouterr().out)


def test_it_times_both_and_accepts_a_right_answer(check):
    status, output = check()
    assert (status, "is right" in output) == (0, True), output
    assert len(re.findall(r"^(decode|prefill), .*%$", output, re.M)) == 3


def test_it_notices_a_broken_tower(check, monkeypatch):
    encode = Qwen25Tower.__call__
    monkeypatch.setattr(Qwen25Tower, "__call__", lambda s, tiles: encode(s, [~t for t in tiles]))
    status, output = check()
    assert (status, "is WRONG" in output) == (1, True), output


def test_the_model_has_the_published_size_and_the_roofline_counts_its_weights():
    config = subject.seven_billion()
    with torch.device("meta"):
        model = tf.AutoModelForImageTextToText.from_config(config)
    assert model.num_parameters() == 8_292_166_656
    read = [*model.model.language_model.layers.parameters(), model.lm_head.weight]
    weights = sum(matrix.numel() for matrix in read if matrix.ndim == 2)
    assert roofline.decode_bytes(config.text_config, 1, 0) == 2 * weights
