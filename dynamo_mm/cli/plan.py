"""`dynamo-mm plan`: how many workers a load needs, from a profile and a simulation."""

import argparse
import asyncio
import re
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dynamo_mm.cli.flags import add_flags, argument_type, read_flags
from dynamo_mm.client.terminal import columns
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.flags import FLAGS
from dynamo_mm.config.setting import pick
from dynamo_mm.config.values import not_negative, positive, refuse, whole
from dynamo_mm.errors import StartupError

if TYPE_CHECKING:
    from dynamo_mm.bench.capacity.simulation import Fleet, FleetRun, Simulator
    from dynamo_mm.bench.capacity.traffic import Traffic

# They change what a step costs, or how much a worker holds.
_PROFILED = (
    *("dtype", "quantization", "kv_cache_dtype", "kv_max_bytes", "max_seq_len"),
    *("max_batch_size", "max_num_tokens", "image_budget"),
)
_AS_FOR_SERVE = [
    FLAGS[name] for name in ("model", "revision", "mmproj", "token_gap_target_ms", *_PROFILED)
]
_HEADINGS = ["ON TARGET", "FIRST TOKEN p50", "p90", "GAP p50", "p99", "BUSY"]


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text)):
        refuse(text, "a width and a height, such as 1024x768")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, amount = argument_type(whole(1)), argument_type(positive)
    counts = argument_type(lambda text: sorted(set(map(whole(1, 4096), text.split(",")))))
    question = parser.add_mutually_exclusive_group(required=True).add_argument
    question("--rate", type=amount, metavar="R", help="requests a second, to find the workers for")
    question("--workers", type=counts, metavar="N,...", help="to find the highest rate for")
    add = parser.add_argument
    add("named", nargs="?", metavar="MODEL", help="as for serve")
    add(
        "--topology",
        action="append",
        choices=("aggregated", "pd", "epd"),
        help="may be given several times (default: all that suit the load)",
    )
    add("--profile", type=Path, metavar="FILE", help="is read if it exists, and else written")
    add("--check", dest="url", metavar="URL", help="compare this server with its simulation")
    add("--api-key", metavar="KEY", help="of that server")

    add = parser.add_argument_group("the load (default: the benchmark's mixed)").add_argument
    add("--prompt-words", type=count, metavar="N", help="about one token each")
    add("--output-tokens", type=count, metavar="N", help="default 64")
    add("--images", type=argument_type(not_negative), metavar="MEAN", help="for each request")
    add("--image-size", type=argument_type(_size), metavar="WxH", help="default 512x512")

    add = parser.add_argument_group("targets, which 90% of requests must meet").add_argument
    add("--first-token-ms", type=amount, default=2000, metavar="MS", help="default 2000")
    add("--gap-ms", type=amount, default=250, metavar="MS", help="longest gap (default 250)")

    worker = parser.add_argument_group("a worker")
    add = worker.add_argument
    add("--threads", type=count, metavar="N", help="its cores (default: a GPU, or else all cores)")
    add("--network-gbps", type=amount, default=10, metavar="N", help="for KV (default 10)")
    add_flags(worker, _AS_FOR_SERVE)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if no number of workers meets the targets."""
    if args.named and args.model:
        raise StartupError("name the model once, with or without --model")
    args.model = args.model or args.named
    if args.url and not args.rate:
        raise StartupError("--check needs --rate, and takes the workers from the server")
    if args.profile and (args.profile.is_dir() or not args.profile.parent.is_dir()):
        raise StartupError(f"{args.profile} must be a file in a folder that exists")
    if args.url:
        _workers(args)
    simulator, traffic = _prepare(args)
    print(_describe(simulator, traffic), flush=True)
    if args.url:
        print(_check(args, simulator, traffic))
        return 0
    rows, notes = [["SERVE WITH", "WORKERS", "REQUESTS/S", *_HEADINGS]], []
    for answer in _answers(args, simulator, traffic):
        if isinstance(answer, str):
            notes.append(answer)
        else:
            rows.append(answer)
            print(f"  {answer[0]} takes {answer[2]} requests/s", file=sys.stderr, flush=True)
    if found := len(rows) > 1:
        print(f"Simulated, with times in ms:\n\n{columns(rows, 1)}\n")
    print("".join(f"{note}\n" for note in notes), end="")
    return int(not found)


def _prepare(args: argparse.Namespace) -> tuple["Simulator", "Traffic"]:
    given = {s.name: s.default for s in _AS_FOR_SERVE} | read_flags(args, _AS_FOR_SERVE)

    import torch

    from dynamo_mm.bench.capacity.profile import StepProfile, measure_profile
    from dynamo_mm.bench.capacity.simulation import Simulator
    from dynamo_mm.bench.capacity.traffic import Traffic
    from dynamo_mm.bench.results import Targets
    from dynamo_mm.engine.loading import Needs, load
    from dynamo_mm.hosting import usable_cores
    from dynamo_mm.models.download import fetch_model
    from dynamo_mm.models.registry import open_model

    threads, on_gpu = args.threads or usable_cores(), torch.cuda.is_available() and not args.threads
    model = open_model(fetch_model(given["model"], given["revision"], given["mmproj"]))
    stated = {f.name: vars(args)[f.name] for f in fields(Traffic) if vars(args)[f.name] is not None}
    if args.prompt_words or "image" not in model.modalities:
        stated.setdefault("images", 0)
    traffic, config = Traffic(**stated), EngineConfig(**pick(EngineConfig, given))
    specimens = asyncio.run(traffic.specimens(model, given["image_budget"], on_gpu=on_gpu))
    subject = {"weights": model.identity, "--threads": str(args.threads)}
    subject |= {f"--{name.replace('_', '-')}": str(value) for name, value in vars(traffic).items()}
    subject |= {FLAGS[name].flag: str(given[name]) for name in _PROFILED}
    if args.profile and args.profile.exists():
        profile = StepProfile.load(args.profile, subject)
    else:
        if threads > usable_cores():
            raise StartupError(f"--threads is {threads}, but this host has {usable_cores()} cores")
        print("Profiling. Keep the machine quiet.", file=sys.stderr, flush=True)
        torch.set_num_threads(threads)
        device = torch.device("cuda:0" if on_gpu else "cpu")
        loaded = load(model, config, Needs(tower=bool(traffic.images)), device)
        profile = measure_profile(loaded, specimens, traffic.output_tokens, subject)
        if args.profile:
            profile.save(args.profile)
    targets = Targets(first_token_ms=args.first_token_ms, gap_ms=args.gap_ms)
    asked = specimens, traffic.output_tokens, targets, args.network_gbps
    return Simulator(model, config, profile, *asked), traffic


def _describe(simulator: "Simulator", traffic: "Traffic") -> str:
    profile, specimens = simulator.profile, simulator.specimens
    tokens = sum(each.prompt.length for each in specimens) / len(specimens)
    speed = max(count / seconds for count, seconds in profile.prefill.items())
    steps = ", ".join(f"{1000 * s:.3g} ms for {n}" for n, s in profile.decode.items())
    lines = [
        f"A request has {tokens:,.0f} tokens in, with {traffic.images_per_request:g} images, and "
        f"{traffic.output_tokens:,} tokens out, on average.",
        f"A worker was measured with {profile.hardware}:",
        f"  prompts       {speed:,.0f} tokens/s",
        f"  decode steps  {steps} streams",
    ]
    if traffic.images:
        seconds = simulator.tower_seconds / traffic.images_per_request
        lines.append(f"  an image      {1000 * seconds:,.0f} ms")
    return "\n".join(lines) + "\n"


def _answers(
    args: argparse.Namespace, simulator: "Simulator", traffic: "Traffic"
) -> Iterator[list[str] | str]:
    """Rows of the table, and notes on those that it lacks."""
    from dynamo_mm.bench.capacity.sizing import TOPOLOGIES, Sizer
    from dynamo_mm.bench.report import number

    for name in dict.fromkeys(args.topology or list(TOPOLOGIES)[: 2 + bool(traffic.images)]):
        roles = TOPOLOGIES[name]
        if "encode" in roles and not traffic.images:
            yield f"{name}: this load has nothing to encode."
            continue
        sizer = Sizer(simulator, roles)
        if not sizer.is_possible:
            yield f"{name}: {_too_slow(sizer.alone)}"
            continue
        for workers in args.workers or [None]:
            print(f"Simulating {name}", *[workers] * bool(workers), file=sys.stderr, flush=True)
            if workers and workers < len(roles):
                yield f"{name}: it takes at least {len(roles)} workers."
            elif (
                sized := sizer.highest_rate(workers) if workers else sizer.fewest_workers(args.rate)
            ):
                size = [_flags(sized.fleet), f"{sum(sized.fleet.values()):,}", number(sized.rate)]
                yield size + _cells(sized.run, simulator)
            else:
                yield f"{name}: requests that overlap miss the targets, whatever the workers."


def _too_slow(alone: "FleetRun") -> str:
    from dynamo_mm.bench.figures import latencies

    if error := next((reply.error for reply in alone.replies if reply.error), None):
        return error
    figures = latencies(alone.replies)
    return (
        f"even alone, a first token takes up to {figures['first_token_p99_ms']:,.0f} ms and a gap "
        f"{figures.get('gap_max_ms', 0):,.0f} ms. These targets need faster workers, not more."
    )


def _check(args: argparse.Namespace, simulator: "Simulator", traffic: "Traffic") -> str:
    from dynamo_mm.bench.capacity.rehearsal import rehearse
    from dynamo_mm.bench.client import HttpServer
    from dynamo_mm.client.connection import base_url
    from dynamo_mm.config.frontend import find_api_key

    key = find_api_key(args.api_key)
    server = HttpServer("real", base_url(args.url), model=None, api_key=key, timeout_s=600)
    fleet, *runs = rehearse(simulator, traffic, args.rate, server, lambda: _workers(args))
    rows = [
        [name, *_cells(run, simulator)]
        for name, run in zip(("real", "simulated"), runs, strict=True)
    ]
    title = f"{len(runs[0].replies)} requests at {args.rate:g}/s with {_flags(fleet)}, in ms:"
    return f"{title}\n\n{columns([['', *_HEADINGS], *rows], 1)}"


def _workers(args: argparse.Namespace) -> list[Any]:
    from dynamo_mm.cli.remote import ask_workers

    workers = ask_workers(args)
    if len({worker.get("model") for worker in workers}) != 1:
        raise StartupError("--check needs a server with one model")
    return workers


def _flags(fleet: "Fleet") -> str:
    return " ".join(f"--{role.replace('aggregated', 'workers')} {fleet[role]}" for role in fleet)


def _cells(run: "FleetRun", simulator: "Simulator") -> list[str]:
    import numpy as np

    from dynamo_mm.bench.figures import meets

    answered = [reply for reply in run.replies if not reply.error]
    firsts = [reply.token_times[0] - reply.sent for reply in answered] or [0]
    gaps = np.concatenate([[], *(np.diff(reply.token_times) for reply in answered)])
    times = [*np.percentile(firsts, [50, 90]), *np.percentile(gaps if gaps.size else 0, [50, 99])]
    share = sum(meets(reply, simulator.targets) for reply in run.replies) / len(run.replies)
    busy = " ".join(f"{each:.0%}" for each in run.busy.values())
    return [f"{share:.0%}", *(f"{1000 * seconds:,.0f}" for seconds in times), busy]
