"""`dynamo-mm verify`: compare a model's prompt tokens and logits with those of transformers."""

import argparse
from functools import partial
from pathlib import Path

from dynamo_mm.cli.flags import add_flags, argument_type, read_flags
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.values import positive, whole
from dynamo_mm.errors import StartupError

_AS_FOR_SERVE = [FLAGS[name] for name in ("model", "revision", "mmproj", "dtype")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _AS_FOR_SERVE)
    add = parser.add_argument
    add("--image", type=Path, metavar="FILE", help="a picture, to check the vision tower too")
    add(
        "--text-tokens",
        type=argument_type(whole(1)),
        metavar="N",
        help="the text's length (default: past a chunk, and past a window of up to 4096)",
    )
    add(
        "--tolerance",
        type=argument_type(positive),
        metavar="ERROR",
        help="the largest error that passes (default: by dtype)",
    )


def run(args: argparse.Namespace) -> int:
    given = {s.name: s.default for s in _AS_FOR_SERVE} | read_flags(args, _AS_FOR_SERVE)

    import transformers

    from dynamo_mm.bench.verify.comparison import verify
    from dynamo_mm.models.download import fetch_model
    from dynamo_mm.models.registry import open_model

    model = open_model(fetch_model(given["model"], given["revision"], given["mmproj"]))
    if model.pooling:
        raise StartupError(f"verify compares logits, and this model is to {model.pooling.task}")
    transformers.logging.disable_progress_bar()
    agrees = verify(
        model,
        partial(print, flush=True),
        dtype=given["dtype"],
        image=args.image,
        text_tokens=args.text_tokens,
        tolerance=args.tolerance,
    )
    if "image" in model.modalities and not args.image:
        print("The vision tower is checked only with --image FILE.")
    print(f"{given['model']} {'agrees' if agrees else 'DOES NOT agree'} with transformers.")
    return 0 if agrees else 1
