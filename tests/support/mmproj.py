"""Writes a tiny checkpoint's towers as the mmproj file that llama.cpp's converter would.

mmproj.json was recorded from the converter's files for these checkpoints (LLaVA's from its legacy
converter): their keys, and for each tensor the checkpoint's tensor and the change that give its
values. # is a block's number, and * any ending. A family's name stands for that family's record.
"""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from dynamo_mm.models.loading.checkpoint import short_name
from tests.support.gguf_files import write_file

RECORDS = json.loads(Path(__file__).with_suffix(".json").read_text())
_HEADS, _PATCH = 2, 4
CHANGES = {
    "": lambda x: x,
    "plus one": lambda x: x + 1,
    "softplus": lambda x: np.logaddexp(x, np.float32(0)),
    "paired": lambda x: x.reshape(_HEADS, 2, -1, x.shape[1]).swapaxes(1, 2).reshape(x.shape),
    "last axis added": lambda x: x[..., None],
    "middle axis dropped": lambda x: x.squeeze(1),
    "channels first": lambda x: x.reshape(len(x), _PATCH, _PATCH, 3).transpose(0, 3, 1, 2),
    **{f"third {n}": lambda x, n=n: np.split(x, 3)[n] for n in range(3)},
    **{f"frame {n}": lambda x, n=n: x[:, :, n] for n in range(2)},
}


def converted(family, folder):
    """The file's keys, without their prefix, and its tensors."""
    record = RECORDS[RECORDS[family]] if isinstance(RECORDS[family], str) else RECORDS[family]
    keys, tensors = record["keys"], {}
    stored = {short_name(name): x for name, x in load_file(folder / "model.safetensors").items()}
    for theirs, source in record["tensors"].items():
        ours, _, change = source.partition(" ")
        pattern = re.escape(ours).replace(r"\#", r"(?P<n>\d+)").replace(r"\*", r"(?P<end>\w+)")
        blocks = keys.get("audio.block_count" if theirs[0] == "a" else "vision.block_count")
        for found in filter(None, (re.fullmatch(pattern, name) for name in stored)):
            number, end = (found.groupdict().get(part, "") for part in ("n", "end"))
            if not number or int(number) < blocks:
                name = theirs.replace("#", number).replace("*", end)
                tensors[name] = CHANGES[change](stored[found[0]])
    return dict(keys), tensors


def write_mmproj(path, keys, tensors, kind="F32"):
    return write_file(path, "clip", {f"clip.{k}": v for k, v in keys.items()}, tensors, kind)
