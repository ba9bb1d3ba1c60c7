"""`dynamo-mm pull`: download a model, so that `dynamo-mm serve` finds it on this machine."""

import argparse

from dynamo_mm.models.download import fetch_model
from dynamo_mm.serving.local_models import hub_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="OWNER/REPO, or OWNER/REPO:TYPE for GGUF")


def run(args: argparse.Namespace) -> int:
    fetch_model(name := hub_name(args.model))  # the Hub's client draws the progress bars
    print(f"{name} is on this machine.")
    return 0
