"""`dynamo-mm transcribe`: write the words of recordings as text, subtitles or JSON."""

import argparse
import sys
from pathlib import Path

from dynamo_mm.cli.flags import add_deployment_flags
from dynamo_mm.cli.long_run import Server, add_server_flags, interruptible

_DEFAULT_MODEL = "openai/whisper-small"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... -o OUTPUT [--url URL | the flags of serve]"
    parser.epilog = f"Without --url or --model, it starts {_DEFAULT_MODEL}."
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="audio, video or folders")
    add("-o", "--output", required=True, type=Path, help="a file for one input, or a folder")
    add(
        "--format",
        choices=("text", "srt", "vtt", "json"),
        help="(default: by the output's suffix, or else text)",
    )
    add("--language", default="", metavar="CODE", help="(default: detected every ten minutes)")
    add("--prompt", default="", metavar="TEXT", help="names and terms, as they are to be spelt")
    add_server_flags(parser, 4)
    add_deployment_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any file failed."""
    from dynamo_mm.client.transcripts import FORMATS, TranscriptJob, find_recordings

    server = Server(args, model=_DEFAULT_MODEL)
    by_suffix = {suffix: kind for kind, suffix in FORMATS.items()}
    kind = args.format or by_suffix.get(args.output.suffix.lower(), "text")
    files = find_recordings(args.inputs, args.output, FORMATS[kind])
    job = TranscriptJob(files, kind, {"language": args.language, "prompt": args.prompt})
    with interruptible():
        server.run(lambda connection, most: job.run(connection, most, server.asked_model))
    done = f"{len(files) - job.failed} of {len(files)} recordings are in {args.output}."
    print(done + " The same command tries the others again." * bool(job.failed), file=sys.stderr)
    return int(bool(job.failed))
