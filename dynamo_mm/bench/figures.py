"""From one run's replies to its figures."""

from collections import Counter
from statistics import fmean, median

import numpy as np

from dynamo_mm.bench.plan import TimedReply
from dynamo_mm.bench.results import Targets
from dynamo_mm.bench.stream import OUTER_TIERS

HIT_FIGURES = {tier: f"{tier}_hit_percent" for tier in ("pool", *OUTER_TIERS)}
TITLES = {
    "decode_tokens_per_s": "tokens/s after the first",
    "output_tokens_per_s": "output tokens/s",
    "requests_per_s": "requests/s",
    "goodput_per_s": "goodput, requests/s",
    "highest_rate_per_s": "highest rate with 90% on target, requests/s",
    "hit_percent": "prompt tokens from caches, %",
    **{name: f"those from the {tier}, %" for tier, name in HIT_FIGURES.items()},
    "possible_hit_percent": "the most that the trace allows, %",
    "first_token_p50_ms": "first token, ms",
    "first_token_mean_ms": "mean first token, ms",
    "first_token_p99_ms": "p99 first token, ms",
    "gap_p50_ms": "p50 gap, ms",
    "gap_p999_ms": "p99.9 gap, ms",
    "gap_max_ms": "longest gap, ms",
    "background_first_token_p50_ms": "an image's first token, ms",
    "prefill_tokens_per_s": "prompt tokens/s",
    "lines_per_s": "a batch's lines/s",
    "memory_growth_mb": "the most that memory grew, MB",
    "texts_per_s": "texts/s",
    "sound_s_per_s": "seconds of sound a second",
    "word_error_percent": "word errors, %",
    "transcript_ms": "from a turn's end to its transcript, ms",
    "first_sound_ms": "from there to the answer's first sound, ms",
    "question_ms": "a question's first token, ms",
    "earlier_question_ms": "the same twenty minutes before, ms",
    "perplexity": "perplexity",
    "storing_ms": "added by storing a response, ms",
    "storing_image_ms": "and one with an image, ms",
    "pages_per_s": "pages/s",
    "tests_right_percent": "tests passed, formulas aside, %",
    "formulas_right_percent": "formulas right, %",
    "memory_gb": "memory afterwards, GB",
    "frontend_us": "the frontend's CPU for a token, µs",
}


def measure(replies: list[TimedReply], targets: Targets) -> dict[str, float]:
    """A figure that the replies cannot give, such as the gaps of a single token, is left out."""
    answered = [reply for reply in replies if reply.error is None]
    if not answered:
        return {}
    duration = max(reply.finished for reply in replies) - min(reply.sent for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in answered)
    figures = {
        "duration_s": duration,
        "requests_per_s": len(answered) / duration,
        "output_tokens_per_s": output_tokens / duration,
        "goodput_per_s": sum(meets(reply, targets) for reply in answered) / duration,
        **_sizes(answered),
    }
    for reply in answered:
        figures |= reply.figures
    if "pages" in figures:
        figures |= _of_documents(answered, duration)
    if foreground := [reply for reply in answered if not reply.background]:
        figures |= _latencies(foreground)
    streams = (reply for reply in answered if "lines_per_s" not in reply.figures)  # and no batch
    if background := [reply for reply in streams if reply.background]:
        last_stream_end = max((reply.finished for reply in foreground), default=0)
        figures["background_overlaps"] = sum(reply.sent < last_stream_end for reply in background)
        figures["background_first_token_p50_ms"] = median(map(_first_token_ms, background))
    return figures


def latencies(replies: list[TimedReply]) -> dict[str, float]:
    """The figures that hold for a run whose idle time was skipped."""
    return _sizes(replies) | _latencies(replies) if replies else {}


def _of_documents(replies: list[TimedReply], duration: float) -> dict[str, float]:
    sums = Counter[str]()
    for reply in replies:
        sums.update(reply.figures)
    names = [name for name in ("tests", "formulas") if sums[name]]
    shares = {f"{name}_right_percent": 100 * sums[f"{name}_right"] / sums[name] for name in names}
    return {**sums, **shares, "pages_per_s": sums["pages"] / duration}


def _sizes(replies: list[TimedReply]) -> dict[str, float]:
    output_tokens = sum(reply.output_tokens for reply in replies)
    return {
        "prompt_tokens": fmean(reply.prompt_tokens for reply in replies),
        "short_answers": sum(reply.output_tokens < reply.max_tokens for reply in replies),
        "tokens_per_chunk": output_tokens / sum(len(reply.token_times) for reply in replies),
    }


def _latencies(replies: list[TimedReply]) -> dict[str, float]:
    first_tokens = [_first_token_ms(reply) for reply in replies]
    figures = {
        "first_token_mean_ms": fmean(first_tokens),
        "first_token_p50_ms": median(first_tokens),
        "first_token_p99_ms": float(np.percentile(first_tokens, 99)),
    }
    if waited := sum(first_tokens):
        figures["prefill_tokens_per_s"] = 1000 * sum(r.prompt_tokens for r in replies) / waited
    gaps = np.concatenate([_gaps_ms(reply) for reply in replies])
    if gaps.size:
        names = ["gap_p50_ms", "gap_p99_ms", "gap_p999_ms", "gap_max_ms"]
        figures |= zip(names, np.percentile(gaps, [50, 99, 99.9, 100]).tolist(), strict=True)
    # Up to the finishing chunk, because the last tokens may have no text and so no chunk.
    decoding = sum(reply.finished - reply.token_times[0] for reply in replies)
    if gaps.size and decoding:
        figures["decode_tokens_per_s"] = sum(r.output_tokens - 1 for r in replies) / decoding
    return figures


def _first_token_ms(reply: TimedReply) -> float:
    return (reply.token_times[0] - reply.sent) * 1000


def _gaps_ms(reply: TimedReply) -> np.ndarray:
    return np.diff(reply.token_times) * 1000


def meets(reply: TimedReply, targets: Targets) -> bool:
    if reply.error:
        return False
    longest_gap = float(_gaps_ms(reply).max(initial=0))
    return _first_token_ms(reply) <= targets.first_token_ms and longest_gap <= targets.gap_ms
