import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dynamo_mm.cli.main import main
from tests.client.batch.lines import request, rows, write
from tests.support.local import local_deployment
from tests.support.media import image_url, picture
from tests.support.waiting import wait_until

PROGRAM = Path(sys.executable).with_name("dynamo-mm")


@pytest.fixture(scope="module")
def server(checkpoint):
    with local_deployment(checkpoint("smolvlm"), frontend={"api_key": "key"}) as deployment:
        yield deployment


@pytest.fixture
def command(server, tmp_path):
    files = [str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    return ["batch", *files, "--url", server.url, "--api-key", "key"]


def about(url):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]


def test_each_line_gets_its_own_answer_or_error(server, command, tmp_path, capsys):
    greedy = {"temperature": 0, "logprobs": True}
    good = [request(f"{n}", about(image_url(seed=n)), **greedy) for n in range(3)]
    others = [
        {"custom_id": "plain", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 2}},
        {
            "custom_id": "new",
            "url": "/v1/responses",
            "body": {"input": "a", "max_output_tokens": 16, "background": True},
        },
    ]
    bad = ["{oops", request("refused", top_p=7), good[0], request("1", "again")]
    lines = [*good, "", *bad, *map(json.dumps, others), request("whole", stream=True)]
    write(tmp_path / "in", lines)
    assert main(command) == 1

    results = rows(tmp_path / "out")
    answers = {r["custom_id"]: r["response"]["body"] for r in results if not r["error"]}
    assert len(results) == 10
    assert answers.keys() == {"0", "1", "2", "plain", "new", "whole"}
    kinds = [answers[name]["object"] for name in ("plain", "new", "whole")]
    assert kinds == ["text_completion", "response", "chat.completion"]
    assert answers["new"]["output"]
    for line in map(json.loads, good):
        direct = server.client.chat.completions.create(model="test", **line["body"]).choices[0]
        tokens = answers[line["custom_id"]]["choices"][0]["logprobs"]["content"]
        expected = [token.logprob for token in direct.logprobs.content]
        assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=1e-4)
    failures = {r["error"]["line"]: r for r in results if r["error"]}
    assert failures.keys() == {5, 6, 7, 8}
    assert failures[6]["response"]["status_code"] == 400
    report = capsys.readouterr().err
    for words in ("line 5: not valid JSON", "line 6: top_p", "line 8: another line", "6 of 10"):
        assert words in report

    lines[4:8] = [request("mended"), request("refused")]
    write(tmp_path / "in", lines)
    assert main(command) == 0
    mended = rows(tmp_path / "out")
    assert mended[:6] == [row for row in results if not row["error"]]
    assert sorted(row["custom_id"] for row in mended[6:]) == ["mended", "refused"]


def test_interrupts_and_kills_lose_and_repeat_nothing(command, tmp_path):
    count = 120
    write(tmp_path / "in", [request(n, max_tokens=12, ignore_eos=True) for n in range(count)])
    output, written = tmp_path / "out", b""
    output.touch()
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, 130)):
        slowly = [PROGRAM, *command, "--concurrency", "2"]
        with subprocess.Popen(slowly, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda before=written: output.stat().st_size > len(before))
            process.send_signal(number)
            assert "Traceback" not in process.communicate(timeout=30)[1]
        assert process.returncode == status
        assert output.read_bytes().startswith(written)
        written = output.read_bytes()
    assert main(command) == 0
    assert output.read_bytes().startswith(written)
    assert sorted(row["custom_id"] for row in rows(output)) == list(range(count))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", "wrong"], "needs its API key"),
        (["--prefill", "1"], "--prefill is for starting a server"),
        (["--url", "ftp://127.0.0.1"], "must be http or https"),
        (["--concurrency", "0"], "--concurrency must be"),
        (["-o", "/no/such/folder/out"], "cannot write"),
    ],
)
def test_a_mistake_in_the_command_is_one_line(command, tmp_path, capsys, flags, message):
    write(tmp_path / "in", [request("a")])
    assert main([*command, *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_without_a_url_it_starts_a_deployment_whose_precision_counts(checkpoint, tmp_path):
    picture().save(tmp_path / "photo.png")
    write(tmp_path / "in", [request("photo", about("photo.png"), model="mine")])
    command = [PROGRAM, "batch", "in", "-o", "out", "--served-model-name", "mine"]
    flags = ["--model", checkpoint("smolvlm"), "--allowed-local-media-path", "."]
    run = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, timeout=200)
    assert run.returncode == 0, run.stderr.decode()
    assert b"status=200" not in run.stderr
    (row,) = rows(tmp_path / "out")
    assert row["response"]["body"]["usage"]["completion_tokens"] > 0
    flags += ["--quantization", "int8"]
    run = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, timeout=200)
    assert run.returncode == 0 and b"the model or its settings changed" in run.stderr
    assert rows(tmp_path / ".out.replaced") == [row] != rows(tmp_path / "out")
