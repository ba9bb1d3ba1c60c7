import re

from dynamo_mm.cli.main import main
from tests.control.scaling.load import busy
from tests.support.asking import ask, question
from tests.support.server import running, serve_command
from tests.support.waiting import wait_until


def test_a_load_step_adds_a_worker_which_goes_again_when_it_ends(checkpoint, capsys):
    # Four clients for one place in a batch make a queue, however fast the machine is.
    flags = "--max-batch-size 1 --max-workers 2 --planner-first-token-ms 20 --planner-interval 1"
    with running(serve_command(checkpoint("smolvlm"), *flags.split(), "--threads", 1)) as server:

        def request(_):
            return ask(server.client, question("What is this?", 0), 64)

        expected = request(0)
        assert main(["scale", "--workers", "2", "--url", server.url]) == 1
        assert "The planner sizes this deployment" in capsys.readouterr().err
        assert list(server.by_id()) == ["aggregated-0"]

        with busy(4, request) as answers:
            wait_until(
                lambda: any(each.route["decode_worker_id"] == "aggregated-1" for each in answers),
                180,
            )
        wait_until(lambda: list(server.by_id()) == ["aggregated-0"])

        for answer in answers:
            answer.assert_same(expected)
        decisions = re.findall(r"Planner:.*", server.output)
        assert [line.partition(" (")[0] for line in decisions] == [
            "Planner: aggregated from 1 to 2",
            "Planner: aggregated from 2 to 1",
        ]
