"""`dynamo-mm convert`: turn documents, scans and pictures into Markdown, blocks or chunks."""

import argparse
import asyncio
import sys
from pathlib import Path

from dynamo_mm.cli.flags import add_deployment_flags
from dynamo_mm.cli.long_run import Server, add_server_flags, interruptible
from dynamo_mm.config.values import positive, read_value, whole
from dynamo_mm.media.documents.chunks import CHUNK_CHARACTERS, LEAST_CHUNK_CHARACTERS
from dynamo_mm.serving.documents.recipes import DEFAULT_MODEL

# No page comes twice, so large caches would only fill.
_OWN_SERVER = {"model": DEFAULT_MODEL, "mm_processor_cache_gb": "0", "embedding_cache_gb": "0.25"}
_ROUNDED = {"quantization": "int8"}  # the default model makes no more errors so, and is faster
_FALLBACKS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... -o OUTPUT [--url URL | the flags of serve]"
    parser.epilog = f"Without --url or --model, a page that needs a model goes to {DEFAULT_MODEL}."
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="documents, images or folders")
    add("-o", "--output", required=True, type=Path, help="a file for one input, or a folder")
    add(
        "--format",
        choices=("markdown", "json", "chunks"),
        help="json has blocks with their places, and chunks are for retrieval "
        "(default: by the output's suffix, .json or .jsonl, or else markdown)",
    )
    add(
        "--ocr",
        choices=("auto", "always", "never"),
        help="when a model reads (default: auto, where the text layer will not do)",
    )
    add("--chunk-size", metavar="N", help=f"in characters (default: {CHUNK_CHARACTERS})")
    add("--prompt", metavar="TEXT", help="for any vision model, whose answers are kept as they are")
    add("--pages", metavar="1-3,7", help="of each file (default: all)")
    add("--dpi", metavar="N", help="of drawn pages (default: what the model wants)")
    add_server_flags(parser, 64)
    add_deployment_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any page failed."""
    from dynamo_mm.client.convert.job import ConvertJob
    from dynamo_mm.client.convert.outputs import ConvertOptions, say
    from dynamo_mm.media.page_choice import PageChoice

    server = Server(args, **_OWN_SERVER, **({} if args.model else _ROUNDED))
    dpi = args.dpi and read_value("--dpi", positive, args.dpi)
    size = args.chunk_size and read_value(
        "--chunk-size", whole(LEAST_CHUNK_CHARACTERS), args.chunk_size
    )
    choice = PageChoice.read(args.pages, dpi, "--")
    options = ConvertOptions.read(args.output, args.format, args.ocr, size, args.prompt, choice)
    with interruptible(), ConvertJob(args.inputs, args.output, options) as job:
        if asyncio.run(job.begin()):
            server.run(lambda connection, most: job.finish(connection, most, server.asked_model))
        done = job.result()
    for file, page, cause in done.fallbacks[:_FALLBACKS_SHOWN]:
        say(f"{file}, page {page} has its text layer: {cause}")
    summary = f"{done.pages - len(done.failures)} of {done.pages} pages are in {args.output}."
    if done.fallbacks:
        summary += f" Pages that fell back to their text layer: {len(done.fallbacks)}."
    if done.skipped:
        summary += f" Files passed over: {len(done.skipped)}."
    if done.failures:
        summary += " The same command tries the others again."
    print(summary, file=sys.stderr)
    return int(bool(done.failures))
