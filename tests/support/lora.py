"""Adapters that `peft` writes, and the oracle that applies them."""

import re

import peft
import torch

from dynamo_mm.control.adapter_files import read_listed
from tests.support.oracle import Oracle

DECODER = r"(?!.*(visual|vision|audio|connector|projector)).*\.(q|k|v|o|gate|up|down)_proj"


def write_adapter(model_dir, folder, seed=0, targets=DECODER, **settings):
    """A random one, strong enough to change the answer."""
    model = Oracle(model_dir).model
    if targets == "every linear layer":
        targets = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and not re.search("lm_head|router", name)
        ]
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets} | settings)
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = 0.4 * noise / parameter.shape[-1] ** 0.5
    model.save_pretrained(folder)
    return folder


def oracle_with(model_dir, adapter):
    oracle = Oracle(model_dir)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, adapter).eval()
    return oracle


def give_adapter(deployment, name, folder):
    """To a local deployment's frontend, as the supervisor would."""
    (service,), files = deployment.frontend.site.catalog.serving, read_listed(name, str(folder))
    service.adapters[name] = service.open_adapter(name, files.config, files.weights)
