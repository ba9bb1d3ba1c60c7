import subprocess
import sys

PROGRAM = """
import sys
from pathlib import Path

from dynamo_mm.api.deferred_imports import import_processors

import_processors()

from dynamo_mm.models.registry import open_model
import dynamo_mm.api.app

model = open_model(Path(sys.argv[1]), settings_only=True)
model.load_adapter(model.load_tokenizer())
unused = {"torch._dynamo", "transformers.modeling_utils", "sympy", "torchvision.ops"}
assert not unused & sys.modules.keys()

# What was put off still works.
import torch
import transformers
from transformers import processing_utils
from transformers.utils import type_validators

assert "gelu" in type_validators.ACT2FN and "jelly" not in type_validators.ACT2FN
assert not isinstance(0, processing_utils.PreTrainedAudioTokenizerBase)
assert sys.modules["transformers.modeling_utils"].PreTrainedModel
assert transformers.image_utils.InterpolationMode.__module__.startswith("dynamo_mm")
from torchvision.ops import nms  # which the stand-in lacks
assert nms.__module__ == "torchvision.ops.boxes"
assert torch.compiler.disable.__module__ == "torch.compiler"
"""


def test_a_frontend_imports_no_compiler_and_no_model_until_they_are_used(checkpoint):
    subprocess.run([sys.executable, "-c", PROGRAM, checkpoint("smolvlm")], check=True, timeout=240)
