import json
import socket
import subprocess
import sys
from itertools import count, groupby, pairwise

import pytest
from aiohttp import web
from PIL import Image

from dynamo_mm.errors import StartupError
from tests.bench.scripted import ROLE, finish, full_answer, run_bench, scripted_server, token, usage

ONE_REQUEST = ["--concurrency", 1, "--requests", 1, "--repeats", 1]


def trials(path):
    return json.loads(path.read_text())["trials"]


def test_servers_take_turns_on_equal_content(capsys):
    with scripted_server() as one, scripted_server() as two:
        urls = ["--url", f"P/D={one.url}/v1/", "--vs", two.url.removeprefix("http://")]
        assert run_bench("decode_16", *urls, "--repeats", 2) == 0
    first, second = ({body.pop("cache_salt") for body in each.bodies} for each in (one, two))
    assert len(first) == len(second) == 1 and first != second
    assert sorted(map(str, one.bodies)) == sorted(map(str, two.bodies))
    assert len({str(body["messages"]) for body in one.bodies}) == 3 * 16
    assert one.bodies[0]["model"] == "scripted"
    spans = sorted([(*span, 1) for span in one.spans] + [(*span, 2) for span in two.spans])
    turns = [list(turn) for _, turn in groupby(spans, key=lambda span: span[2])]
    assert [len(turn) for turn in turns] == [16, 32, 32, 16]
    assert all(max(span[1] for span in a) < b[0][0] for a, b in pairwise(turns))
    assert "above 1 means that P/D is better" in capsys.readouterr().out


def test_the_clock_runs_to_the_first_token_not_to_the_role(tmp_path):
    script = [ROLE, 0.2, token(), finish(), usage(64)]
    with scripted_server(lambda body: script) as server:
        run_bench("--url", server.url, *ONE_REQUEST, "--output", tmp_path / "r.json")
    warm_up, measured = trials(tmp_path / "r.json")
    assert warm_up["figures"] == {}
    assert measured["figures"]["first_token_p50_ms"] >= 200


@pytest.mark.parametrize(("concurrency", "requests"), [(3, 9), (128, 128)])
def test_a_closed_loop_holds_its_concurrency(concurrency, requests):
    def wait_for_the_others(body):
        while server.most_active < concurrency:
            yield 0.01
        yield from full_answer(body)

    with scripted_server(wait_for_the_others) as server:
        load = ["--concurrency", concurrency, "--requests", requests, "--output-tokens", 2]
        assert run_bench("--url", server.url, *load, "--repeats", 1, "--timeout", 30) == 0
    assert server.most_active == concurrency


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: web.Response(status=503, text="too\nbusy"), "HTTP 503: too busy"),
        (lambda: [token(), 0.01, None], "connection failed"),
        (lambda: [token(), 60], "not finished after 2 s"),
    ],
)
def test_one_failure_among_good_repeats_is_shown_and_withholds_the_ratio(fault, cause, capsys):
    calls = count()
    with (
        scripted_server(lambda body: fault() if next(calls) == 2 else full_answer(body)) as bad,
        scripted_server() as good,
    ):
        urls = ["--url", f"bad={bad.url}", "--vs", good.url]
        assert run_bench("long_prompt", *urls, "--timeout", 2) == 1
    report = capsys.readouterr().out
    assert f"long_prompt on bad: 1 FAILED: {cause}" in report
    [headline] = [line for line in report.splitlines() if "first token, ms" in line]
    assert "1 FAILED" in headline
    assert headline.endswith(" -")


def test_unequal_work_is_pointed_out(capsys):
    script = [token(), finish("stop"), usage(3, prompt_tokens=20)]
    with scripted_server(lambda body: script) as one, scripted_server() as two:
        run_bench("--url", one.url, "--vs", two.url, *ONE_REQUEST)
    report = capsys.readouterr().out
    for note in ("prompt token counts differ", "stopped early", "3.0 tokens came per chunk"):
        assert note in report


def test_saved_results_give_the_same_report_and_a_plot(tmp_path, capsys):
    saved, picture = tmp_path / "r.json", tmp_path / "r.png"
    with scripted_server() as one, scripted_server(lambda body: [token()]) as two:
        urls = ["--url", f"$\\x$={one.url}", "--vs", two.url]
        load = ["--rate", "100,50", "--requests", 4, "--repeats", 1]
        run_bench("image_again", *urls, *load, "--output", saved)
    report = capsys.readouterr().out
    assert run_bench("--results", saved, "--plot", picture) == 1
    assert capsys.readouterr().out == report
    assert report.index("rate=50") < report.index("rate=100")
    assert Image.open(picture).format == "PNG"


def test_the_api_key_is_sent_and_not_saved(tmp_path):
    saved = tmp_path / "r.json"
    with scripted_server(api_key="s3cret") as server:
        with pytest.raises(StartupError, match=r"401.*--api-key"):
            run_bench("--url", server.url)
        run_bench("--url", server.url, "--api-key", "s3cret", *ONE_REQUEST, "--output", saved)
    assert "s3cret" not in saved.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["decode_2"], "Unknown workload 'decode_2'"),
        (["--images", 1], "needs --rate or --concurrency"),
        (["--rate", 1, "--repeated-images", 0.5], "needs --images"),
        (["--concurrency", 64], "as many --requests"),
        (["--plot", "plot.doc"], "must end in"),
        (["--output", "missing/r.json"], "Cannot write"),
        (["--vs", "ftp://127.0.0.1"], "must be http or https"),
        (["--vs", "127.0.0.1:port"], "as in http://127.0.0.1:8000"),
        (["--vs", "http://me:secret@127.0.0.1"], "--api-key"),
        ([], "Cannot reach"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(StartupError, match=cause):
            run_bench(*arguments, "--url", f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "Cannot read"), ('{"version": 2}', "version 1"), ('{"version": 1}', "started")],
)
def test_a_foreign_result_file_is_refused(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(StartupError, match=cause):
        run_bench("--results", tmp_path / "r.json")


def test_measuring_imports_neither_torch_nor_the_plotting_library():
    code = (
        "import sys, dynamo_mm.cli.bench, dynamo_mm.bench.client, dynamo_mm.bench.runner;"
        "sys.exit(bool({'torch', 'matplotlib'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
