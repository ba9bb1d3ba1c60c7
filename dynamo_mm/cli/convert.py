"""`dynamo-mm convert`: turn PDFs, scans and pictures into Markdown."""

import argparse
import sys
from pathlib import Path

from dynamo_mm.cli.flags import add_deployment_flags
from dynamo_mm.cli.long_run import Server, add_server_flags, interruptible
from dynamo_mm.client.convert.recipes import DEFAULT_MODEL
from dynamo_mm.config.values import positive, read_value

# No page comes twice, so large caches would only fill.
_OWN_SERVER = {"model": DEFAULT_MODEL, "mm_processor_cache_gb": "0", "embedding_cache_gb": "0.25"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... -o OUTPUT [--url URL | the flags of serve]"
    parser.epilog = f"Without --url or --model, it reads with {DEFAULT_MODEL}."
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="PDFs, TIFFs, images or folders")
    add("-o", "--output", required=True, type=Path, help="a file for one input, or a folder")
    add("--prompt", metavar="TEXT", help="for any vision model, whose answers are kept as they are")
    add("--pages", metavar="1-3,7", help="of each file (default: all)")
    add("--dpi", metavar="N", help="of drawn pages (default: what the model wants)")
    add_server_flags(parser, 64)
    add_deployment_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any page failed."""
    from dynamo_mm.client.convert.job import ConvertJob
    from dynamo_mm.media.page_choice import PageChoice

    server = Server(args, **_OWN_SERVER)
    dpi = args.dpi and read_value("--dpi", positive, args.dpi)
    job = ConvertJob(args.inputs, args.output, args.prompt, PageChoice.read(args.pages, dpi, "--"))
    with interruptible():
        done = server.run(lambda connection, most: job.run(connection, most, server.asked_model))
    summary = f"{done.pages - len(done.failures)} of {done.pages} pages are in {args.output}."
    if done.skipped:
        summary += f" Files passed over: {len(done.skipped)}."
    if done.failures:
        summary += " The same command tries the others again."
    print(summary, file=sys.stderr)
    return int(bool(done.failures))
