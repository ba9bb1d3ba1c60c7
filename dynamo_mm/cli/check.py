"""`dynamo-mm check`: try an installation from end to end, or the engine alone on a GPU."""

import argparse
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dynamo_mm.cli.flags import add_deployment_flags, argument_type
from dynamo_mm.config.flags import FLAGS, read_own_deployment
from dynamo_mm.config.values import positive
from dynamo_mm.errors import RequestError, StartupError

if TYPE_CHECKING:
    from dynamo_mm.client.client import Client

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # both engines serve it
_TOPOLOGIES = {
    "aggregated": {"workers": "1"},
    "P/D": {"prefill": "1", "decode": "1", "disaggregation_strategy": "prefill_first"},
}
_QUESTION, _ANSWER = "What is the capital of France?", "Paris"
_GREEDY: dict[str, Any] = {"temperature": 0, "max_tokens": 32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [the flags of serve]\n       %(prog)s gpu [flags]"
    parser.epilog = f"Without --model, it runs {_SMALL_MODEL}, aggregated and split."
    help = "check and time the engine on a GPU, with no Ray, network, weights or install"
    parts = parser.add_subparsers(dest="part", prog=parser.prog, metavar="gpu")
    add = parts.add_parser("gpu", help=help, description=help, allow_abbrev=False).add_argument
    add("--device", default="cuda", help="default: cuda")
    add("--config", type=Path, metavar="FILE", help="another Qwen2.5-VL config.json than the 7B's")
    speed: dict[str, Any] = {"type": argument_type(positive), "help": "default: an H100 SXM's"}
    add("--bandwidth", default=3350, metavar="GB/S", **speed)
    add("--peak", default=989, metavar="TFLOP/S", **speed)
    add_deployment_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any check failed."""
    given = {name: text for name in FLAGS if (text := getattr(args, name)) is not None}
    if args.part is None:
        return _check_servers(given)
    for name in given:
        raise StartupError(f"{FLAGS[name].flag} does not apply to `check gpu`")
    from dynamo_mm.bench.gpu_check.command import check_gpu

    return int(not check_gpu(args))


def _check_servers(given: dict[str, Any]) -> int:
    from dynamo_mm.client.client import Client
    from dynamo_mm.control.deployment import Deployment

    for name in given.keys() & {"workers", "prefill", "decode"}:
        raise StartupError(f"{FLAGS[name].flag} does not apply: check tries both topologies")
    if "log_level" not in given:
        logging.getLogger("dynamo_mm").setLevel(logging.WARNING)
    passed = True
    for title, topology in _TOPOLOGIES.items():
        # Pages from an earlier run would leave the tower and the transfers untried.
        usual = {"model": _SMALL_MODEL, "disk_cache_gb": "0"}
        config = read_own_deployment(usual | given | topology)
        try:
            with Deployment(config) as deployment:
                client = Client(deployment.url, api_key=config.frontend.api_key)
                faults = _ask(client, "decode" in topology, "image" in deployment.modalities)
                client.close()
        except (StartupError, RequestError) as error:
            faults = {"serving": str(error)}
        for name, fault in faults.items():
            print(f"{title}, {name}: {f'FAILED: {fault}' if fault else 'ok'}", flush=True)
            passed &= not fault
    return int(not passed)


def says(word: str, text: str) -> bool:
    """As a whole word, in any case: "colored" does not say "red"."""
    return bool(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE))


def _ask(client: "Client", is_split: bool, takes_images: bool) -> dict[str, str | None]:
    """By check, what is wrong."""
    from PIL import Image

    def lacking(word: str, text: str) -> str | None:
        return None if says(word, text) else f"{text!r} does not say {word}"

    whole = client.generate(_QUESTION, nvext={"extra_fields": ["worker_id", "timing"]}, **_GREEDY)
    faults = {
        "an answer": lacking(_ANSWER, whole.text),
        "a stream": lacking(_ANSWER, "".join(client.stream(_QUESTION, **_GREEDY))),
    }
    if is_split:
        route, timing = (whole.response["nvext"][name] for name in ("worker_id", "timing"))
        is_direct = route["prefill_worker_id"] != route["decode_worker_id"]
        faults["the hand-off"] = (
            None if is_direct and not timing["migrations"] else "it was not made"
        )
    if takes_images:
        picture = Image.new("RGB", (256, 256), "red")
        seen = client.generate(picture, "What color is this image?", **_GREEDY)
        faults["an image"] = lacking("red", seen.text)
    return faults
