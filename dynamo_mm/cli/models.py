"""`dynamo-mm models`: list the models that `dynamo-mm serve` finds on this machine."""

import argparse

from dynamo_mm.client.terminal import columns, one_line
from dynamo_mm.serving.local_models import find_local_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "They are those in Hugging Face's cache, and in Ollama's folder."


def run(args: argparse.Namespace) -> int:
    from dynamo_mm.serving.library import examine  # it imports torch

    rows, others = [["MODEL", "TASK", "MEDIA", "WEIGHTS", "CONTEXT", "SIZE"]], []
    for local in find_local_models():
        if isinstance(found := examine(local), str):
            others.append(f"{one_line(local.name)} cannot be served: {one_line(found)}")
            continue
        facts = found.facts
        words = local.name, facts.task, ",".join(facts.modalities) or "-", facts.number_format
        rows.append([*map(one_line, words), f"{facts.context:,}", f"{facts.size / 1e9:.2f} GB"])
    none = "This machine has no model to serve. `dynamo-mm pull` fetches one."
    print(columns(rows, 4) if rows[1:] else none, *others, sep="\n")
    return 0
