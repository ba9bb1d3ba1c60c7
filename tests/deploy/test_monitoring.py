"""The dashboard and the alerts, on real Prometheus where it is installed."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from itertools import count
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.conftest import free_port, listening
from tests.support.asking import ask, question
from tests.support.waiting import wait_until

FOLDER = Path(__file__).parents[2] / "deploy/monitoring"
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
GRAPHED = [target["expr"] for panel in PANELS for target in panel["targets"]]
ALERTS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())
RULES = [rule for group in ALERTS["groups"] for rule in group["rules"]]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def test_every_metric_and_label_that_a_query_names_is_exported(server):
    ask(server.client, question("Hi", 1))
    text = urllib.request.urlopen(f"{server.url}/metrics").read().decode()
    families = text_string_to_metric_families(text)
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    for query in [*GRAPHED, *(rule["expr"] for rule in RULES)]:
        names = set(re.findall(r"dynamo_\w+", query))
        assert names and names <= labels.keys(), query
        grouped = ", ".join(re.findall(r"by \((.*?)\)", query))
        used = {*re.findall(r"\w+", grouped), *re.findall(r'(\w+)=~?"', query)}
        assert used <= {"job"}.union(*(labels[name] for name in names)), query


@needs("prometheus")
def test_every_panel_has_data_from_a_loaded_server(server, tmp_path):
    job = {"job_name": "ours", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "config").write_text(yaml.dump(config))
    port, numbers = free_port(), count()

    def has_data(query):
        for name, text in {"$__rate_interval": "1m", "$job": "ours", "$model": ".*"}.items():
            query = query.replace(name, text)
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(query)}"
        with urllib.request.urlopen(url) as reply:
            return any(each["value"][1] != "NaN" for each in json.load(reply)["data"]["result"])

    def is_full():
        ask(server.client, question("Hi", 10 + next(numbers)), 32)
        return all(map(has_data, GRAPHED))

    flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
    with listening(port, "prometheus", f"--web.listen-address=127.0.0.1:{port}", *flags):
        wait_until(lambda: is_ready(port))
        wait_until(is_full)


def is_ready(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/-/ready").status == 200
    except OSError:
        return False


@needs("promtool")
def test_each_alert_fires_when_it_should_and_only_then():
    tests = Path(__file__).with_name("alert_cases.yaml")
    subprocess.run(["promtool", "test", "rules", tests], check=True)
    checks = [
        c for case in yaml.safe_load(tests.read_text())["tests"] for c in case["alert_rule_test"]
    ]
    for fires in (True, False):
        tested = {check["alertname"] for check in checks if ("exp_alerts" in check) == fires}
        assert tested == {rule["alert"] for rule in RULES}


def test_the_operators_rules_are_the_same():
    text = (FOLDER.parent / "kubernetes/components/monitoring/rules.yaml").read_text()
    assert yaml.safe_load(text)["spec"] == ALERTS
