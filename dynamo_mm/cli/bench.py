"""`dynamo-mm bench`: measure and compare OpenAI-compatible servers."""

import argparse
import os
import platform
import re
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from dynamo_mm.bench.client import HttpServer
from dynamo_mm.bench.goodput import LEAST_REQUESTS
from dynamo_mm.bench.plan import Contender
from dynamo_mm.bench.replay import USUAL_REQUESTS, TraceReplay
from dynamo_mm.bench.report import render
from dynamo_mm.bench.results import Results, SweepPoint, Targets
from dynamo_mm.bench.runner import run_workload
from dynamo_mm.bench.suite.file import read_suite
from dynamo_mm.bench.suite.run import SuiteRun
from dynamo_mm.bench.workloads import (
    NAMED,
    OF_A_DOCUMENT,
    OF_A_RECORDING,
    STANDARD,
    CustomLoad,
    Workload,
    mixed_queries,
    of_document,
    of_folder,
    of_goodput,
    of_recording,
    of_trace,
)
from dynamo_mm.cli.flags import argument_type
from dynamo_mm.client.connection import base_url
from dynamo_mm.config.extras import require_extra
from dynamo_mm.config.values import number, positive, whole
from dynamo_mm.errors import StartupError

_BASELINE = "transformers:"
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_KNOWN = ", ".join([*NAMED, *OF_A_DOCUMENT, "documents", *OF_A_RECORDING, "goodput", "replay"])


def _several(parse: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda text: sorted({parse(item) for item in text.split(",")})


_count = argument_type(whole(1))
_whole = argument_type(whole(0))
_positive = argument_type(positive)
_share = argument_type(number("a share from 0 to 1", lambda value: 0 <= value <= 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"{_KNOWN} (default: the first seven)")
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--url", metavar="[LABEL=]URL", help="the server to measure")
    source("--results", type=Path, metavar="FILE", help="show saved results instead of measuring")
    source("--suite", type=Path, metavar="FILE", help="start its servers; WORKLOAD names a section")
    add(
        "--vs",
        action="append",
        default=[],
        metavar="[LABEL=]URL",
        help=f"a server to compare with, or {_BASELINE}MODEL; may be given several times",
    )
    add("--model", help="the model to ask for (default: the first that each server lists)")
    add("--api-key", metavar="KEY", help="sent to every server")
    add(
        "--repeats",
        type=_count,
        metavar="N",
        help="after the warm-up (default 3, or 1 search or replay)",
    )
    add("--seed", type=_whole, metavar="N", help="of the content (default: new, to miss caches)")
    add("--timeout", type=_positive, default=600, metavar="S", help="per request (default 600)")
    add("--output", type=Path, metavar="FILE", help="for the results; a folder with --suite")
    add("--plot", type=Path, metavar="FILE", help="draw the results as .png, .svg or .pdf")
    add("--recording", type=Path, metavar="FILE", help="the WAV file of the workload speech")

    add = parser.add_argument_group("pages").add_argument
    add(
        "--documents",
        type=Path,
        metavar="FOLDER",
        help="its PDFs are converted, and its tests scored",
    )
    add("--document", type=Path, metavar="FILE", help="the PDF or TIFF whose pages are read")
    add(
        "--page-prompt", default="Convert this page to docling.", metavar="TEXT", help="%(default)s"
    )

    add = parser.add_argument_group("replay").add_argument
    add("--trace", type=Path, metavar="FILE", help="in Mooncake's format (default: a made-up one)")
    add("--trace-rate", type=_positive, metavar="R", help="requests a second (default: measured)")

    add = parser.add_argument_group("goodput targets").add_argument
    add("--first-token-ms", type=_positive, default=2000, metavar="MS", help="default 2000")
    add("--gap-ms", type=_positive, default=250, metavar="MS", help="longest gap (default 250)")

    custom = parser.add_argument_group("custom load", "Several rates or concurrencies are a sweep.")
    load = custom.add_mutually_exclusive_group().add_argument
    load("--rate", type=_several(_positive), metavar="R,...", help="Poisson arrivals per second")
    load("--concurrency", type=_several(_count), metavar="N,...", help="requests at a time")
    add = custom.add_argument
    add("--requests", type=_count, metavar="N", help="per run (default 32)")
    add("--prompt-words", type=_count, metavar="N", help="about one token each (default 110)")
    add("--output-tokens", type=_count, metavar="N", help="default 64")
    add("--images", type=_whole, metavar="N", help="per request (default 0)")
    add("--repeated-images", type=_share, metavar="SHARE", help="from 0 to 1 (default 0)")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any request failed."""
    if args.suite:
        if args.vs or args.plot or args.rate or args.concurrency or args.trace:
            raise StartupError("--suite names its own servers and loads, and draws no plot")
        run = SuiteRun(_no_results(args), args.repeats, args.timeout, args.output)
        return run.measure(read_suite(args.suite, args.workloads), args.suite.resolve().parent)
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise StartupError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if args.plot:
        require_extra("plots", "--plot")
    for path in (args.output, args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise StartupError(f"Cannot write {path}: it must be a file in a folder that exists")
    if args.results and (args.workloads or args.vs or args.output or args.rate or args.concurrency):
        raise StartupError("--results shows a saved run as it is, and goes only with --plot")
    results = Results.load(args.results) if args.results else _measure(args)
    print(render(results))
    if args.plot:
        from dynamo_mm.bench.plots import plot

        plot(results, args.plot)
    return int(any(trial.failures for trial in results.trials))


def _no_results(args: argparse.Namespace) -> Results:
    return Results(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        client=f"{platform.platform()}, {os.cpu_count()} cores",
        seed=secrets.randbits(32) if args.seed is None else args.seed,
        targets=Targets(first_token_ms=args.first_token_ms, gap_ms=args.gap_ms),
        servers=[],
    )


def _measure(args: argparse.Namespace) -> Results:
    workloads, results = _choose_workloads(args), _no_results(args)
    servers = _connect(args, workloads)
    results.servers = [server.info for server in servers]
    for workload in workloads:
        try:
            run_workload(
                workload, servers, args.repeats or (1 if workload.dialogue else 3), results
            )
        finally:
            # An interrupted run keeps what it has measured.
            if args.output:
                results.save(args.output)
    return results


def _choose_workloads(args: argparse.Namespace) -> list[Workload]:
    named = []
    given = {name: vars(args)[name] for name in vars(CustomLoad()) if vars(args)[name] is not None}
    load, unused = CustomLoad(**given), dict(given)
    if (args.trace or args.trace_rate) and "replay" not in args.workloads:
        raise StartupError("--trace and --trace-rate are for the workload replay")
    for name in dict.fromkeys(args.workloads):
        if name in NAMED:
            named.append(NAMED[name])
        elif name == "goodput":
            queries = load.queries if given.keys() - {"requests"} else mixed_queries
            named.append(of_goodput(queries, args.requests or LEAST_REQUESTS))
            unused.clear()
        elif name == "replay":
            replay = TraceReplay(args.trace, args.requests or USUAL_REQUESTS, args.trace_rate)
            named.append(of_trace(replay))
            unused.pop("requests", None)
        elif name == "documents":
            if not args.documents:
                raise StartupError("The workload documents needs --documents")
            named.append(of_folder(name, args.documents))
        elif name in OF_A_RECORDING:
            if not args.recording:
                raise StartupError(f"The workload {name} needs --recording")
            named.append(of_recording(name, args.recording))
        elif name not in OF_A_DOCUMENT:
            raise StartupError(f"Unknown workload {name!r}. Choose from {_KNOWN}")
        elif args.document:
            named.append(of_document(name, args.document, args.page_prompt))
        else:
            raise StartupError(f"The workload {name} needs --document")
    points = [SweepPoint(axis="rate", value=rate) for rate in args.rate or ()]
    points += [SweepPoint(axis="concurrency", value=count) for count in args.concurrency or ()]
    if unused and not points:
        flag = "--" + next(iter(unused)).replace("_", "-")
        raise StartupError(f"{flag} shapes a custom load, so it needs --rate or --concurrency")
    if load.repeated_images and not load.images:
        raise StartupError("--repeated-images needs --images")
    if args.concurrency and args.concurrency[-1] > load.requests:
        raise StartupError(
            f"--concurrency {args.concurrency[-1]} needs at least as many --requests"
        )
    return named + [load.at(point) for point in points] or STANDARD


def _connect(args: argparse.Namespace, workloads: list[Workload]) -> list[Contender]:
    labelled = [_split_label(text) for text in [args.url, *args.vs]]
    if len(dict(labelled)) < len(labelled):
        raise StartupError("Two servers have the same label. Name them, as in --vs other=URL")
    servers: list[Contender] = []
    for label, address in labelled:
        if address.startswith(_BASELINE):
            if not any(workload.suits_baseline for workload in workloads):
                raise StartupError(
                    "transformers runs only decode_1, long_prompt, image_1 and image_again"
                )
            from dynamo_mm.bench.baseline import TransformersBaseline

            model = Path(address.removeprefix(_BASELINE)).expanduser()
            servers.append(TransformersBaseline(label, str(model)))
        else:
            servers.append(
                HttpServer(
                    label, address, model=args.model, api_key=args.api_key, timeout_s=args.timeout
                )
            )
    return servers


def _split_label(text: str) -> tuple[str, str]:
    """A label may hold a slash, as P/D does, but no colon."""
    match = re.fullmatch(r"([^:=]+)=(.*)", text)
    label, address = match.groups() if match else ("", text)
    if address.startswith(_BASELINE):
        return label or "transformers", address
    if re.match(r"(\w+://)?[^/]*@", address):
        raise StartupError("Give credentials with --api-key: addresses are saved in the results")
    url = base_url(address)
    return label or url.split("/")[2], url
