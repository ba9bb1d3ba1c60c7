"""`dynamo-mm serve`: run a deployment until it is told to stop."""

import argparse
import json
import logging
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from dynamo_mm.cli.flags import add_deployment_flags
from dynamo_mm.cli.vllm_line import CONFIG, read_line
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.frontend import FrontendConfig, api_key_variable
from dynamo_mm.config.models import read_files, read_server
from dynamo_mm.control.deployment import Deployment
from dynamo_mm.control.pinning import is_trtllm
from dynamo_mm.control.server_file import ServerFiles
from dynamo_mm.errors import StartupError
from dynamo_mm.serving.local_models import find_local_models

logger = logging.getLogger(__name__)

# Without these, the server has the models of this machine, each with the settings that are given.
_OF_ONE_MODEL = {
    *("model", "lists_of_models", "ray_address", "served_model_name", "model_aliases", "revision"),
    *("task", "mmproj", "draft_model", "lora_modules", "allowed_lora_path", "chat_template"),
    *("default_chat_template_kwargs", "mm_processor_kwargs"),
}
# With these it starts workers at once, for the default model.
_OF_WORKERS = {"workers", "prefill", "decode", "encode", "max_workers", "extra_engine_args"}
_RED_DISC = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAADAAAAAwAQMAAABtzGvEAAAABlBMVEX////cAADRUR8qAAAAcUlEQVR42pXPsQ3CQABD"
    "0XeGgoowApsQNmKEjJYRGIERUlBQoBxFFBCpEjeWvmxZZoOagXA7Qqm1E6FFU+sgThzEmb1MpWiJoqLMsED3jUwWaBdw"
    "hY3Q/8PFno4qesZf/cFbDLzEk7sY6e1wuc6n1+sDuX4YfKRwPRYAAAAASUVORK5CYII="
)
_POOLING_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "embed": ("embeddings", {"input": "A red circle"}),
    "rerank": (
        "rerank",
        {"query": "The capital of France", "documents": ["Oslo is cold.", "It is Paris."]},
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [flags]"
    help = "YAML of these flags, which override it, or of several models"
    parser.add_argument(CONFIG, metavar="FILE", help=help)
    add_deployment_flags(parser)


def parse(words: Sequence[str]) -> argparse.Namespace:
    """In place of argparse, which cannot read vLLM's lines."""
    line = read_line(words)
    files = [Path(each.values[0]) for each in line if each.flag == CONFIG]
    texts, lists = read_files(files, [each for each in line if each.flag != CONFIG])
    if "model" not in texts and any(e.flag == "--served-model-name" and e.values[1:] for e in line):
        raise StartupError("name the model before --served-model-name, which takes all after it")
    more = {"lists_of_models": lists, "files": files, "words": words}
    return argparse.Namespace(**dict.fromkeys(FLAGS) | texts | more)


def _read_again(first: argparse.Namespace) -> DeploymentConfig:
    args = parse(first.words)
    if (first.model or first.lists_of_models) and not (args.model or args.lists_of_models):
        raise StartupError("it names no model")
    config = read_server(vars(args), args.lists_of_models)
    if choose_models(first)[0] and not is_trtllm(config):
        raise StartupError("a server that loads models on demand needs a restart")
    return config


def choose_models(args: argparse.Namespace) -> tuple[bool, bool]:
    """Whether it serves this machine's models, and whether it then starts without one."""
    given = {name for name, text in vars(args).items() if text}
    on_demand = not given & _OF_ONE_MODEL
    return on_demand, on_demand and not given & _OF_WORKERS and bool(find_local_models())


def run(args: argparse.Namespace) -> int:
    config = read_server(vars(args), args.lists_of_models)
    files, started = ServerFiles(args.files, partial(_read_again, args)), time.monotonic()
    # SIGINT too, which a shell's background jobs are born ignoring.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    on_demand, starts_empty = (False, False) if is_trtllm(config) else choose_models(args)
    served = [] if starts_empty else [each.model for each in config.models]
    logger.info("Serving %s", ", ".join(served + ["this machine's models on demand"] * on_demand))
    deployment = Deployment(config, on_demand=on_demand, starts_empty=starts_empty, is_lasting=True)
    with deployment:
        with suppress(KeyboardInterrupt):
            if args.files:
                deployment.follow(files, config)
            ready = f"Ready in {time.monotonic() - started:.0f} s at {deployment.url}"
            if config.log_format == "json":
                logger.info("%s", ready)
            else:
                example = _example(deployment, config.frontend)
                print(
                    f"\n{ready}\nOpen that in a browser, or paste this:\n\n{example}\n", flush=True
                )
            while True:
                time.sleep(3600)
        logger.info("Finishing the running requests. Interrupt again to stop at once.")
    return 0


def _example(deployment: Deployment, config: FrontendConfig) -> str:
    key = f' -H "Authorization: Bearer ${api_key_variable()}"' if config.needs_key else ""
    if not deployment.model_names:
        return f"curl {deployment.url}/v1/models{key}"
    if deployment.task == "transcribe":
        return f"curl {deployment.url}/v1/audio/transcriptions{key} -F file=@YOUR_RECORDING"
    if deployment.task == "speak":
        said = shlex.quote(json.dumps({"input": "The kettle has boiled."}))
        return f"curl {deployment.url}/v1/audio/speech{key} -d {said} -o kettle.mp3"
    content: object = "What is the capital of France?"
    if "image" in deployment.modalities:
        content = [
            {"type": "image_url", "image_url": {"url": _RED_DISC, "detail": "low"}},
            {"type": "text", "text": "What colour is the circle?"},
        ]
    route = "chat/completions"
    body: dict[str, object] = {
        "model": deployment.model_names[0],
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 32,
        "temperature": 0,
    }
    if deployment.task in _POOLING_EXAMPLES:
        route, body = _POOLING_EXAMPLES[deployment.task]
    return (
        f"curl {deployment.url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n"
        f"  -d {shlex.quote(json.dumps(body))}"
    )
