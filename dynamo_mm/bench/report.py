"""Results as tables for a terminal."""

from collections.abc import Iterator

from dynamo_mm.bench.figures import HIT_FIGURES, TITLES
from dynamo_mm.bench.results import Results, Series, WorkloadInfo
from dynamo_mm.client.terminal import columns

# Beyond these, a reader is told that a figure may not mean what it seems to.
MAX_PROMPT_RATIO = 1.05
MAX_TOKENS_PER_CHUNK = 1.1

_DETAILS = {
    "prompt": "prompt_tokens",
    "first p50": "first_token_p50_ms",
    "p99": "first_token_p99_ms",
    "gap p50": "gap_p50_ms",
    "p99 ": "gap_p99_ms",
    "p99.9": "gap_p999_ms",
    "max": "gap_max_ms",
    "tokens/s": "output_tokens_per_s",
    "req/s": "requests_per_s",
    "goodput": "goodput_per_s",
}


def render(results: Results) -> str:
    targets = results.targets
    legend = (
        "Medians over the repeats, but max is the longest gap of all. Times are in ms.\n"
        f"Goodput is requests/s with the first token within {targets.first_token_ms:g} ms "
        f"and no gap over {targets.gap_ms:g} ms."
    )
    if len(results.servers) > 1:
        legend += f"\nA ratio above 1 means that {results.servers[0].label} is better."
    sections = [_details(results), _headlines(results), legend, notes(results)]
    return "\n\n".join(filter(None, sections))


def notes(results: Results) -> str:
    return "\n".join(note for workload in results.workloads for note in _notes(results, workload))


def number(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"


def _details(results: Results) -> str:
    rows = [["workload", "server", *_DETAILS, "failed"]]
    for workload in results.workloads:
        for server in results.servers:
            series = results.series(workload, server)
            if series.trials:
                cells = [_detail(series, figure) for figure in _DETAILS.values()]
                failed = f"{series.failures.total()}/{series.requests}"
                rows.append([workload.name, server.label, *cells, failed])
    return columns(rows, 2)


def _detail(series: Series, figure: str) -> str:
    if figure == "gap_max_ms":
        return number(max(series.values(figure), default=None))
    return number(series.median(figure))


def _headlines(results: Results) -> str:
    first, *others = results.servers
    rows = [["workload", "figure (range)", first.label]]
    for server in others:
        rows[0] += [server.label, "ratio"]
    for workload in results.workloads:
        figure = workload.headline
        ours = results.series(workload, first)
        row = [workload.name, TITLES[figure], with_range(ours, figure)]
        for server in others:
            theirs = results.series(workload, server)
            row += [with_range(theirs, figure), number(ours.advantage_over(theirs, figure))]
        rows.append(row)
    return columns(rows, 2)


def with_range(series: Series, figure: str) -> str:
    if series.failures:
        return f"{series.failures.total()} FAILED"
    values = series.values(figure)
    spread = f" ({number(min(values))}-{number(max(values))})" if len(values) > 1 else ""
    return number(series.median(figure)) + spread


def _notes(results: Results, workload: WorkloadInfo) -> Iterator[str]:
    prompts = []
    for server in results.servers:
        series = results.series(workload, server)
        for note in _series_notes(series):
            yield f"{workload.name} on {server.label}: {note}"
        if not series.failures and (prompt := series.median("prompt_tokens")):
            prompts.append(prompt)
    if prompts and max(prompts) > min(prompts) * MAX_PROMPT_RATIO:
        yield f"{workload.name}: the prompt token counts differ, so the servers' work does too"


def _series_notes(series: Series) -> Iterator[str]:
    for reason, count in series.failures.most_common():
        yield f"{count} FAILED: {reason}"
    if short := sum(series.values("short_answers")):
        yield f"{short:g} answers stopped early, so the server does not honour ignore_eos"
    if (per_chunk := series.median("tokens_per_chunk") or 0) > MAX_TOKENS_PER_CHUNK:
        yield f"{per_chunk:.1f} tokens came per chunk, and gaps are between chunks"
    if (possible := series.median("possible_hit_percent")) is not None:
        hits = ", ".join(f"{tier} {series.median(name):.1f}%" for tier, name in HIT_FIGURES.items())
        yield (
            f"hits by tier: {hits}; the trace allows {possible:.1f}% in all. It was played at "
            f"{number(series.median('offered_per_s'))} requests/s, with "
            f"{series.median('block_words'):g} words for 512 tokens"
        )
    for name in ("tests", "formulas"):
        if asked := series.median(name):
            yield f"{series.median(f'{name}_right'):g} of {asked:g} {name} are right"
    if background := series.median("background_first_token_p50_ms"):
        yield (
            f"the background requests got their first token in {number(background)} ms, and "
            f"{series.median('background_overlaps') or 0:g} of them arrived while the others ran"
        )
